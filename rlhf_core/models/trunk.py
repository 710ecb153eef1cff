"""The trunk of a decoder: its embeddings and blocks, which turn tokens into hidden states.

Shapes: N rows, R tokens of all the responses end to end, d hidden size.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.micro_batches import Pass
from rlhf_core.distributed.placement import place_deferred
from rlhf_core.errors import InputError
from rlhf_core.kernels.attention import IMPLEMENTATION, KeysAndValues
from rlhf_core.kernels.batch_cache import BatchCache
from rlhf_core.kernels.blocks import recomputing, text_layers
from rlhf_core.kernels.fused_trunk import LLAMA_LIKE, FusedTrunk
from rlhf_core.kernels.gated_mlp import fuse_mlps
from rlhf_core.kernels.norms import fuse_norms
from rlhf_core.kernels.openings import Opening, common_opening
from rlhf_core.kernels.packed_layout import PackedLayout, Store
from rlhf_core.kernels.packing import Cost, Pack, Tokens, costs, pack, to_device
from rlhf_core.kernels.products import converted_weights
from rlhf_core.models.adapters import adapters_off
from rlhf_core.models.encoding import Exchange
from rlhf_core.models.padding import batches_of_similar_length, pad_right

# On the fast path, these model types also get fused kernels and a shortened last block.
TUNED = frozenset({"gpt2", "llama", "qwen2", "qwen3", "gemma2"})
# For these, the tests check that the fast path gives the plain forward's values and gradients.
VERIFIED = TUNED | {"qwen3_moe", "gemma3_text", "gemma4_text", "mistral", "ministral3", "granite"}
# These cannot be packed, and the tests check the same of padded batches. Any other type is checked as it loads.
VERIFIED_PADDED = frozenset({"qwen3_5_text", "lfm2", "gpt_oss"})


# Computes some output of a model for a few exchanges. `speed_up` calls it on both paths and compares the results.
Computation = Callable[[Sequence[Exchange]], Tensor]


def sequences_of(exchanges: Sequence[Exchange]) -> list[Tokens]:
    """All that a model must read to score these exchanges."""
    return [sequence for exchange in exchanges for sequence, _ in exchange.sequences]


class Trunk:
    """Runs a decoder's layers.

    It starts on the plain path: the model's own layers, on padded batches. `speed_up` switches it to the fast path,
    where sequences are packed into one row without padding.
    """

    def __init__(self, model: Any, hardware: Hardware) -> None:
        self.layers = text_layers(model)
        # Padding needs no mask here: it comes last, where no real token of a causal model can see it.
        self.layers.warn_if_padding_and_no_attention_mask = lambda *inputs: None
        self.hardware = hardware
        self.without_adapters = False
        # The sliding-window sizes that the layers have passed to the fast attention. None is full attention.
        self._windows_seen: set[int | None] = set()
        self._opening: Opening | None = None  # of the batch whose passes are being made
        self._fused: FusedTrunk | None = None  # while sampling
        self.capturable: bool | None = None  # whether a decoding step can be a CUDA graph, once that has been tried

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context for a forward pass: `Hardware.running`, with LoRA switched off if `without_adapters` is set."""
        adapters = adapters_off(self.layers) if self.without_adapters else nullcontext()
        with self.hardware.running(self.layers), adapters:
            yield

    @property
    def fast(self) -> bool:
        """Whether the model is on the fast path."""
        return self.layers.config._attn_implementation == IMPLEMENTATION

    @contextmanager
    def sampling(self, rows: int) -> Iterator[None]:
        """Have the layers in the form that decodes about that many rows fastest. No weight may change meanwhile."""
        hardware = self.hardware
        # Sharded blocks are gathered in the compute type, and a second copy would double what sampling holds.
        may_copy = not hardware.sharded
        if not (self.fast and hardware.samples_whole and self.layers.config.model_type in LLAMA_LIKE):
            with converted_weights(self.layers, hardware.precision, rows) if may_copy else nullcontext():
                yield
            return
        with self.running():
            self._fused = FusedTrunk(self.layers, hardware.precision, rows, may_copy=may_copy)
        try:
            yield
        finally:
            self._fused = None

    def require_shardable(self) -> None:
        """Raise InputError if the settings ask for sharding and the model is not on the fast path.

        Sharding needs every process to run the layers equally often, and only packed passes do.
        """
        if self.hardware.settings.shards and not self.fast:
            model_type = self.layers.config.model_type
            raise InputError(f"A {model_type} model cannot be sharded. Set `hardware.strategy` to ddp.")

    def costs(self, items: Sequence[Sequence[Tokens]]) -> list[Cost]:
        """The work, in tokens, of each item: a group of sequences that must stay in one micro-batch, such as a pair.

        On the fast path, neighbouring sequences may share the work on a common prefix, and then cost less.
        """
        return costs(items, share=self.fast and self.hardware.shares_prompts)

    def parts(self, sequences: Sequence[Tokens]) -> Iterator[slice]:
        """Slice the sequences into micro-batches that fit the token budget. Unlike `passes`, it covers them all."""
        return self.hardware.micro_batches(self.costs([[sequence] for sequence in sequences]))

    def passes(self, exchanges: Sequence[Exchange]) -> Iterator[Pass]:
        """`passes_over`, for exchanges that need not stay together."""
        return self.passes_over([[exchange] for exchange in exchanges])

    def passes_over(self, items: Sequence[Sequence[Exchange]]) -> Iterator[Pass]:
        """Divide the items among the processes for training, and yield this process's micro-batches.

        Multiply each one's loss by its `weight`, which is 0 for a filler that only keeps the processes in step.
        The gradient is whole only once the loop has ended, since that of a shared opening is added last.
        """
        passes = self.hardware.passes(self.costs([sequences_of(item) for item in items]))
        prompts = [exchange.prompt for part in passes for item in items[part.rows] for exchange in item]
        with self.opening_read_once(prompts if len(passes) > 1 else []):
            yield from passes

    @contextmanager
    def opening_read_once(self, prompts: Sequence[Tokens]) -> Iterator[None]:
        """If the prompts have a common opening, read it now, and leave it out of the block's passes over them."""
        hardware = self.hardware
        # Under sharding, every process must run the layers equally often.
        tokens = common_opening(prompts) if self.fast and hardware.shares_prompts and not hardware.sharded else ()
        if not tokens:
            yield
            return
        layers: dict[int, KeysAndValues] = {}
        # In bf16 its graph would hold a rounded copy of every weight, beside the copy that each pass makes.
        recompute = torch.is_grad_enabled() and hardware.dtype != torch.float32
        recompute &= not hardware.settings.gradient_checkpointing  # which does so already
        with recomputing(self.layers, hardware.autocast) if recompute else nullcontext():
            self.read(pack([tokens], share=False), [0], store=layers.__setitem__)
        opening = Opening(tokens, dict(layers), torch.is_grad_enabled())  # recomputing stores each layer again
        self._opening = detached = opening.detached()
        try:
            yield
        finally:
            self._opening = None
        opening.backward(detached)

    def response_hidden(self, exchanges: Sequence[Exchange]) -> Tensor:
        """The hidden states [R, d] from which the response tokens were chosen."""
        inputs = []
        wanted: list[int] = []
        start = 0
        for exchange in exchanges:
            for sequence, places in exchange.sequences:
                inputs.append(sequence)
                wanted += [start + place for place in places]
                start += len(sequence)
        return self.hidden(inputs, wanted)

    def hidden(self, sequences: Sequence[Tokens], wanted: Sequence[int]) -> Tensor:
        """The last layer's hidden states [len(wanted), d] at some tokens.

        `wanted` holds indices into the sequences laid end to end: with lengths 3 and 2, index 3 is the second's first
        token.
        """
        if not self.fast:
            return self._padded_hidden(sequences)[self.tensor(wanted)]
        opening = self._opening
        if opening and all(map(opening.can_begin, sequences)):
            packed = pack(sequences, share=True, after=opening.tokens)
            if packed.token_indices[wanted].min() >= len(opening.tokens):
                return self.read(packed, wanted, opening)
        return self.read(pack(sequences, share=self.hardware.shares_prompts), wanted)

    def read(
        self, packed: Pack, wanted: Sequence[int], opening: Opening | None = None, store: Store | None = None
    ) -> Tensor:
        """`hidden` on the fast path, of a pack that may leave an `opening` out. `store` gets its keys and values."""
        layout = PackedLayout(packed, opening, store, self._windows_seen)
        wanted_in_pack = packed.token_indices[wanted] - (len(opening.tokens) if opening else 0)
        tokens = self.tensor(packed.tokens)[None]
        positions = self.tensor(packed.positions)[None]
        if self._fused:
            with self.hardware.autocast():
                return self._fused(tokens, positions, layout, self.tensor(wanted_in_pack))[0]
        with self._last_mlp_only_at(np.unique(wanted_in_pack), len(packed.tokens)):
            hidden = self._run(tokens, position_ids=positions, layout=layout)
        return hidden.squeeze(0).index_select(0, self.tensor(wanted_in_pack))

    def _padded_hidden(self, sequences: Sequence[Tokens]) -> Tensor:
        """The hidden states of all the sequences' tokens, end to end, from batches that are padded on the right."""
        states = {}
        for batch in batches_of_similar_length(sequences, self.hardware.settings.micro_batch_tokens):
            padded = self._run(self.tensor(np.array(pad_right([sequences[index] for index in batch], 0))))
            for index, row in zip(batch, padded.unbind(), strict=True):
                states[index] = row[: len(sequences[index])]
        return torch.cat([states[index] for index in range(len(sequences))])

    @contextmanager
    def _last_mlp_only_at(self, indices: np.ndarray, token_count: int) -> Iterator[None]:
        """Run the last block's MLP only for the tokens at `indices`. Nothing attends to its output at the others."""
        if self.layers.config.model_type not in TUNED:
            yield
            return
        blocks = self.layers.h if hasattr(self.layers, "h") else self.layers.layers  # GPT-2 calls them `h`
        mlp = blocks[-1].mlp
        wanted = self.tensor(indices)

        def select_wanted(module: nn.Module, inputs: Any) -> Tensor:
            return inputs[0].index_select(1, wanted)

        def fill_others_with_zeros(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            return output.new_zeros(1, token_count, output.shape[2]).index_copy(1, wanted, output)

        with mlp.register_forward_pre_hook(select_wanted), mlp.register_forward_hook(fill_others_with_zeros):
            yield

    def step(self, tokens: Tensor, cache: BatchCache) -> Tensor:
        """Decode one step: read one token [N] for each row that is still in the cache. Returns hidden states [N, d]."""
        if self._fused:
            with self.hardware.autocast():
                hidden = self._fused(tokens[:, None], cache.positions[:, None], cache)
        else:
            hidden = self._run(tokens[:, None], position_ids=cache.positions[:, None], layout=cache)
        cache.advance()
        return hidden[:, 0]

    def tensor(self, values: Sequence[int] | np.ndarray) -> Tensor:
        """The integers as a tensor on the device."""
        return to_device(values, self.hardware.device)

    def _run(self, tokens: Tensor, **options: Any) -> Tensor:
        with self.running():
            return self.layers(input_ids=tokens, use_cache=False, **options).last_hidden_state

    def speed_up(self, probe: Computation) -> None:
        """Take the fast path if this architecture is verified, or if `probe` gives the same on both paths."""
        config = self.layers.config
        if config.model_type in VERIFIED:
            config._attn_implementation = IMPLEMENTATION
            self._fuse_kernels()
        elif config.model_type not in VERIFIED_PADDED and self._paths_agree(probe) and not self._has_unprobed_limits():
            config._attn_implementation = IMPLEMENTATION

    def _fuse_kernels(self) -> None:
        """Replace layers that transformers writes as several operations by the same function in one."""
        if getattr(self.layers.config, "activation_function", None) == "gelu_new":
            for block in self.layers.h:
                block.mlp.act = nn.GELU("tanh").eval()
        if self.hardware.device.type == "cpu":
            fuse_norms(self.layers, self.hardware.dtype)
            fuse_mlps(self.layers)

    def _paths_agree(self, probe: Computation) -> bool:
        """Whether `probe` gives the same on the fast path as on the present one."""
        config = self.layers.config
        present_implementation = config._attn_implementation

        def probe_fast_path(exchanges: Sequence[Exchange]) -> Tensor:
            config._attn_implementation = IMPLEMENTATION
            try:
                return probe(exchanges)
            finally:
                config._attn_implementation = present_implementation

        return self.probes_agree(probe, probe_fast_path)

    @torch.no_grad()
    def probes_agree(self, trusted: Computation, other: Computation) -> bool:
        """Whether `other` runs, and gives what `trusted` does, on two short made-up exchanges."""
        place_deferred(self.layers, self.hardware.device)
        vocabulary_size = self.layers.get_input_embeddings().num_embeddings
        tokens = tuple((7 + 37 * index) % vocabulary_size for index in range(19))  # arbitrary, but always the same
        exchanges = [Exchange(tokens[:3], tokens[3:7]), Exchange(tokens[7:15], tokens[15:])]
        tolerance = 1e-4 if self.hardware.dtype == torch.float32 else 3e-2
        expected = trusted(exchanges).float()
        try:
            gap = (other(exchanges).float() - expected).norm()
        except Exception:  # an architecture that does not suit a path may fail on it in any way
            return False
        return bool(gap <= tolerance * expected.norm())

    def _has_unprobed_limits(self) -> bool:
        """Whether the model limits attention in a way that only texts longer than the probe's would reveal."""
        config = self.layers.config
        layer_types = set(getattr(config, "layer_types", None) or ())
        if layer_types - {"full_attention", "sliding_attention"}:
            return True
        has_sliding_window = bool(getattr(config, "sliding_window", None))
        if has_sliding_window and not any(self._windows_seen):
            return True  # no layer passed its window on during the probe, so the fast attention would ignore it
        return bool(getattr(config, "attention_chunk_size", None))
