"""The trunk of a decoder: its embeddings and blocks, which turn tokens into hidden states.

Shapes: N rows, R tokens of all the responses end to end, d hidden size.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.micro_batches import Pass
from rlhf_core.errors import InputError
from rlhf_core.kernels.attention import IMPLEMENTATION
from rlhf_core.kernels.kv_cache import FixedCache, KVCache
from rlhf_core.kernels.norms import fuse_norms
from rlhf_core.kernels.packed_layout import PackedLayout
from rlhf_core.kernels.packing import Cost, costs, pack
from rlhf_core.models.adapters import adapters_off
from rlhf_core.models.encoding import Tokens

# The tests hold these model types to the plain forward, in values and gradients. Others are checked as they load.
VERIFIED = frozenset({"gpt2", "llama", "qwen2", "qwen3", "gemma2"})


@dataclass(frozen=True)
class Episode:
    """A prompt and its response, which has at least one token: an empty answer is its stop token."""

    prompt: Tokens
    response: Tokens

    @property
    def inputs(self) -> Tokens:
        """The tokens that the model reads: all but the last, which is only predicted."""
        return self.prompt + self.response[:-1]


# Computes some output of a model for a few episodes, on whichever path the trunk is on.
Probe = Callable[[Sequence[Episode]], Tensor]


class Trunk:
    """Runs a decoder's layers.

    It starts on the model's plain forward, one sequence at a time. `speed_up` switches it to the fast path, where
    sequences are packed into one row without padding.
    """

    def __init__(self, model: Any, hardware: Hardware) -> None:
        self.layers = model.base_model
        # Nothing here is padded: a pad token in the input is a real one, such as an EOS that doubles as it.
        self.layers.warn_if_padding_and_no_attention_mask = lambda *inputs: None
        self.hardware = hardware
        self.without_adapters = False
        self._windows_seen: set[int | None] = set()  # the sliding windows that the layers have asked for

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context for a forward pass: the hardware's, and with the adapters off if `without_adapters` is set."""
        adapters = adapters_off(self.layers) if self.without_adapters else nullcontext()
        with self.hardware.running(self.layers), adapters:
            yield

    @property
    def fast(self) -> bool:
        """Whether the model is on the fast path."""
        return self.layers.config._attn_implementation == IMPLEMENTATION

    @property
    def capturable(self) -> bool:
        """Whether a decoding step is known never to branch on a tensor's value, as a CUDA graph requires."""
        rope = str(getattr(self.layers.config, "rope_parameters", ""))
        rope_branches_on_position = "dynamic" in rope or "longrope" in rope
        return self.layers.config.model_type in VERIFIED and not rope_branches_on_position

    def require_shardable(self) -> None:
        """Raise InputError if the settings ask for sharding and the model is not on the fast path.

        Sharding needs every process to run the layers equally often, and only packed passes do.
        """
        settings = self.hardware.settings
        if settings.strategy == "fsdp" and settings.world_size > 1 and not self.fast:
            model_type = self.layers.config.model_type
            raise InputError(f"A {model_type} model cannot be sharded. Set `hardware.strategy` to ddp.")

    def costs(self, items: Sequence[Sequence[Tokens]]) -> list[Cost]:
        """The work, in tokens, of each item. An item is some sequences that must stay in one micro-batch."""
        return costs(items, share=self.fast and self.hardware.shares_prompts)

    def parts(self, sequences: Sequence[Tokens]) -> Iterator[slice]:
        """Divide all the sequences into micro-batches that fit the token budget."""
        return self.hardware.micro_batches(self.costs([[sequence] for sequence in sequences]))

    def passes(self, episodes: Sequence[Episode]) -> list[Pass]:
        """The training passes that this process makes over its share of the episodes."""
        return self.hardware.passes(self.costs([[episode.inputs] for episode in episodes]))

    def response_hidden(self, episodes: Sequence[Episode]) -> Tensor:
        """The hidden states [R, d] from which the response tokens were chosen."""
        inputs = [episode.inputs for episode in episodes]
        wanted: list[int] = []
        end = 0
        for episode, sequence in zip(episodes, inputs, strict=True):
            end += len(sequence)
            wanted += range(end - len(episode.response), end)
        return self.hidden(inputs, wanted)

    def hidden(
        self, sequences: Sequence[Tokens], wanted: Sequence[int], cache: KVCache | None = None, first_prompt: int = 0
    ) -> Tensor:
        """The last hidden states [wanted, d] of some tokens. `wanted` counts through the sequences, end to end.

        With a `cache`, the sequences are its prompts from number `first_prompt` on, and are stored in it.
        """
        if not self.fast:
            states = [self._run(self.tensor(sequence)[None])[0] for sequence in sequences]
            return torch.cat(states)[self.tensor(wanted)]
        packed = pack(sequences, share=self.hardware.shares_prompts)
        wanted_in_pack = packed.token_indices[wanted]
        layout = PackedLayout(packed, cache, first_prompt, self._windows_seen)
        with self._last_mlp_only_at(np.unique(wanted_in_pack), len(packed.tokens)):
            tokens = self.tensor(packed.tokens)[None]
            positions = self.tensor(packed.positions)[None]
            hidden = self._run(tokens, position_ids=positions, layout=layout)
        return hidden[0].index_select(0, self.tensor(wanted_in_pack))

    @contextmanager
    def _last_mlp_only_at(self, indices: np.ndarray, token_count: int) -> Iterator[None]:
        """Run the last block's MLP only for the tokens at `indices`. Nothing attends to its output at the others."""
        if self.layers.config.model_type not in VERIFIED:
            yield
            return
        blocks = self.layers.h if hasattr(self.layers, "h") else self.layers.layers
        mlp = blocks[-1].mlp
        wanted = self.tensor(indices)

        def select_wanted(module: nn.Module, inputs: Any) -> Tensor:
            return inputs[0].index_select(1, wanted)

        def fill_others_with_zeros(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            return output.new_zeros(1, token_count, output.shape[2]).index_copy(1, wanted, output)

        with mlp.register_forward_pre_hook(select_wanted), mlp.register_forward_hook(fill_others_with_zeros):
            yield

    def step(self, tokens: Tensor, cache: KVCache | FixedCache) -> Tensor:
        """Read one more token in each of the cache's live rows, and return the hidden states [N, d]."""
        hidden = self._run(tokens[:, None], position_ids=cache.positions[:, None], layout=cache)[:, 0]
        cache.advance()
        return hidden

    def tensor(self, values: Sequence[int] | np.ndarray) -> Tensor:
        """The integers as a tensor on the device."""
        # Through NumPy a long list converts several times as fast, and the copy need not wait for the device.
        return torch.from_numpy(np.array(values, dtype=np.int64)).to(self.hardware.device, non_blocking=True)

    def _run(self, tokens: Tensor, **options: Any) -> Tensor:
        with self.running():
            return self.layers(input_ids=tokens, use_cache=False, **options).last_hidden_state

    def speed_up(self, probe: Probe) -> None:
        """Take the fast path if this architecture is verified, or if `probe` gives the same on both paths."""
        config = self.layers.config
        if config.model_type in VERIFIED:
            config._attn_implementation = IMPLEMENTATION
            self._fuse_kernels()
        elif self._paths_agree(probe) and not self._has_unprobed_limits():
            config._attn_implementation = IMPLEMENTATION

    def _fuse_kernels(self) -> None:
        """Replace layers that transformers writes as several operations by the same function in one."""
        if getattr(self.layers.config, "activation_function", None) == "gelu_new":
            for block in self.layers.h:
                block.mlp.act = nn.GELU("tanh").eval()
        if self.hardware.device.type == "cpu":
            fuse_norms(self.layers, self.hardware.dtype)

    def _paths_agree(self, probe: Probe) -> bool:
        """Whether `probe` gives the same on the fast path as on the present one, for two short made-up episodes."""
        config = self.layers.config
        present_implementation = config._attn_implementation
        vocabulary_size = self.layers.get_input_embeddings().num_embeddings
        tokens = tuple((7 + 37 * index) % vocabulary_size for index in range(19))
        episodes = [Episode(tokens[:3], tokens[3:7]), Episode(tokens[7:15], tokens[15:])]
        tolerance = 1e-4 if self.hardware.dtype == torch.float32 else 3e-2
        with torch.no_grad():
            expected = probe(episodes).float()
            try:
                config._attn_implementation = IMPLEMENTATION
                gap = (probe(episodes).float() - expected).norm()
                return bool(gap <= tolerance * expected.norm())
            except Exception:  # an architecture that cannot be packed may fail in any way
                return False
            finally:
                config._attn_implementation = present_implementation

    def _has_unprobed_limits(self) -> bool:
        """Whether the model limits attention in a way that only texts longer than the probe's would reveal."""
        config = self.layers.config
        layer_types = set(getattr(config, "layer_types", None) or ())
        if layer_types - {"full_attention", "sliding_attention"}:
            return True
        if getattr(config, "sliding_window", None) and not any(self._windows_seen):
            return True  # its layers do not tell the attention function of their window
        return bool(getattr(config, "attention_chunk_size", None))
