"""A decoder's layers, from tokens to hidden states."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlhf_core.distributed.hardware import Hardware, Pass
from rlhf_core.errors import InputError
from rlhf_core.kernels.attention import IMPLEMENTATION, FixedCache, KVCache, Packed
from rlhf_core.kernels.norms import fuse_norms
from rlhf_core.kernels.packing import Cost, costs, pack
from rlhf_core.models.adapters import adapters_off
from rlhf_core.models.encoding import Tokens

# The tests hold these to the plain forward, in values and gradients. Others are checked as they load.
VERIFIED = frozenset({"gpt2", "llama", "qwen2", "qwen3", "gemma2"})


@dataclass(frozen=True)
class Episode:
    """A prompt and its response, which has at least one token: an empty answer is its stop token."""

    prompt: Tokens
    response: Tokens

    @property
    def inputs(self) -> Tokens:
        """The last token is predicted but never read."""
        return self.prompt + self.response[:-1]


class Trunk:
    """Starts on the model's plain forward, one sequence at a time; `speed_up` switches to packed sequences."""

    def __init__(self, model: Any, hardware: Hardware) -> None:
        self.layers = model.base_model
        # Nothing here is padded: a pad token in the input is a real one, such as an EOS that doubles as it.
        self.layers.warn_if_padding_and_no_attention_mask = lambda *inputs: None
        self.hardware = hardware
        self._windows: set[int | None] = set()
        self.without_adapters = False

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.hardware.running(self.layers), adapters_off(self.layers) if self.without_adapters else nullcontext():
            yield

    @property
    def fast(self) -> bool:
        return self.layers.config._attn_implementation == IMPLEMENTATION

    @property
    def never_asks_the_host(self) -> bool:
        """Whether a step is known to have no branch on a tensor's value. Two kinds of RoPE have one, on position."""
        rope = str(getattr(self.layers.config, "rope_parameters", ""))
        return self.layers.config.model_type in VERIFIED and "dynamic" not in rope and "longrope" not in rope

    def require_shardable(self) -> None:
        """Only packed passes are the same in number on every process."""
        if (own := self.hardware.settings).strategy == "fsdp" and own.world_size > 1 and not self.fast:
            kind = self.layers.config.model_type
            raise InputError(f"A {kind} model cannot be sharded. Set `hardware.strategy` to ddp.")

    def costs(self, items: Sequence[Sequence[Tokens]]) -> list[Cost]:
        return costs(items, share=self.fast and self.hardware.shares_prompts)

    def parts(self, sequences: Sequence[Tokens]) -> Iterator[slice]:
        """As many at a time as fit the token budget."""
        return self.hardware.micro_batches(self.costs([[sequence] for sequence in sequences]))

    def passes(self, episodes: Sequence[Episode]) -> list[Pass]:
        return self.hardware.passes(self.costs([[episode.inputs] for episode in episodes]))

    def response_hidden(self, episodes: Sequence[Episode]) -> Tensor:
        """[R, d]: for each response token, the state from which it was chosen."""
        inputs = [episode.inputs for episode in episodes]
        ends = accumulate(map(len, inputs))
        wanted = [index for e, end in zip(episodes, ends, strict=True) for index in range(end - len(e.response), end)]
        return self.hidden(inputs, wanted)

    def hidden(
        self, sequences: Sequence[Tokens], wanted: Sequence[int], cache: KVCache | None = None, first: int = 0
    ) -> Tensor:
        """[wanted, d], where `wanted` counts through the sequences' tokens, end to end."""
        if not self.fast:
            return torch.cat([self._run(self.tensor(sequence)[None])[0] for sequence in sequences])[self.tensor(wanted)]
        own = pack(sequences, share=self.hardware.shares_prompts)
        places, layout = own.places[wanted], Packed(own, cache, first, self._windows)
        with self._last_mlp_only_at(np.unique(places), len(own.tokens)):
            hidden = self._run(
                self.tensor(own.tokens)[None], position_ids=self.tensor(own.positions)[None], layout=layout
            )
        return hidden[0].index_select(0, self.tensor(places))

    @contextmanager
    def _last_mlp_only_at(self, places: np.ndarray, count: int) -> Iterator[None]:
        """Nothing attends to its output, so it can skip the other tokens."""
        if self.layers.config.model_type not in VERIFIED:
            yield
            return
        mlp, wanted = (self.layers.h if hasattr(self.layers, "h") else self.layers.layers)[-1].mlp, self.tensor(places)

        def restore(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            return output.new_zeros(1, count, output.shape[2]).index_copy(1, wanted, output)

        narrow = mlp.register_forward_pre_hook(lambda _, inputs: inputs[0].index_select(1, wanted))
        with narrow, mlp.register_forward_hook(restore):
            yield

    def step(self, tokens: Tensor, cache: KVCache | FixedCache) -> Tensor:
        """[N, d] after one more token in each live row."""
        hidden = self._run(tokens[:, None], position_ids=cache.positions[:, None], layout=cache)[:, 0]
        cache.advance()
        return hidden

    def tensor(self, values: Sequence[int] | np.ndarray) -> Tensor:
        # Through NumPy a long list converts several times as fast, and the copy need not wait for the device.
        return torch.from_numpy(np.array(values, dtype=np.int64)).to(self.hardware.device, non_blocking=True)

    def _run(self, tokens: Tensor, **options: Any) -> Tensor:
        with self.running():
            return self.layers(input_ids=tokens, use_cache=False, **options).last_hidden_state

    def speed_up(self, probe: Callable[[Sequence[Episode]], Tensor]) -> None:
        """Take the fast path if this architecture is verified, or if `probe` gives the same on both paths."""
        config = self.layers.config
        if config.model_type in VERIFIED:
            config._attn_implementation = IMPLEMENTATION
            if getattr(config, "activation_function", None) == "gelu_new":
                for block in self.layers.h:
                    block.mlp.act = nn.GELU("tanh").eval()  # the same function in one kernel
            if self.hardware.device.type == "cpu":
                fuse_norms(self.layers, self.hardware.dtype)
            return
        plain = config._attn_implementation
        size = self.layers.get_input_embeddings().num_embeddings
        tokens = tuple((7 + 37 * index) % size for index in range(19))
        episodes = [Episode(tokens[:3], tokens[3:7]), Episode(tokens[7:15], tokens[15:])]
        tolerance = 1e-4 if self.hardware.dtype == torch.float32 else 3e-2
        with torch.no_grad():
            expected = probe(episodes).float()
            try:
                config._attn_implementation = IMPLEMENTATION
                same = bool((probe(episodes).float() - expected).norm() <= tolerance * expected.norm())
            except Exception:  # an architecture that cannot be packed may fail in any way
                same = False
        if not same or self._has_unseen_limits(config):
            config._attn_implementation = plain

    def _has_unseen_limits(self, config: Any) -> bool:
        """Limits on attention that only texts longer than the probe would reveal."""
        kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        window_withheld = getattr(config, "sliding_window", None) and not any(self._windows)
        return bool(kinds or window_withheld or getattr(config, "attention_chunk_size", None))
