"""The state of a batch of responses while they are written a token at a time.

Shapes: N rows, V vocabulary, d hidden size.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from rlhf_core.kernels.delta_rule import in_place_delta_rule
from rlhf_core.kernels.head import Head
from rlhf_core.kernels.joined_cache import CachePart, JoinedLayout, join, parts_of
from rlhf_core.kernels.kv_cache import Cache, FixedCache, KVCache, StepLayout
from rlhf_core.kernels.packing import Tokens
from rlhf_core.kernels.shared_cache import SharedCache, is_worth_sharing
from rlhf_core.models.padding import pad_left
from rlhf_core.models.trunk import Trunk

# What different architectures call their cache, both in their output and as an argument.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Decoding(Protocol):
    """N rows partway through their responses."""

    hidden: Tensor  # [N, d]: after each row's last token

    def logits(self) -> Tensor:
        """The logits [N, V] of each row's next token."""

    def advance(self, rows: Tensor, tokens: Tensor) -> None:
        """Go on with only these rows, in this order, and append to each its token."""


class CachedDecoding:
    """Decoding on the fast path: all rows in one pass. A prompt is read once, however many rows answer it."""

    def __init__(self, trunk: Trunk, head: Head, prompts: Sequence[Tokens], new_tokens: int) -> None:
        self._trunk = trunk
        self._head = head
        self._new_tokens = new_tokens
        self._cache, self.hidden = self._read(prompts)

    def _read(self, prompts: Sequence[Tokens]) -> tuple[Cache, Tensor]:
        """A cache that holds the prompts, and the hidden state after each."""
        trunk = self._trunk
        rows_of_prompt: dict[Tokens, list[int]] = {}
        for row, prompt in enumerate(prompts):
            rows_of_prompt.setdefault(prompt, []).append(row)
        distinct = list(rows_of_prompt)
        number_of = {prompt: number for number, prompt in enumerate(distinct)}
        prompt_of_row = trunk.tensor([number_of[prompt] for prompt in prompts])
        lengths = trunk.tensor([len(prompt) for prompt in distinct])

        cache: Cache
        groups = list(rows_of_prompt.values())
        if trunk.hardware.shares_prompts and not trunk.hardware.fixed_shapes and is_worth_sharing(groups):
            cache = SharedCache(lengths, prompt_of_row, self._new_tokens)
            to_fill = cache.prompts
        else:
            cache = to_fill = KVCache(groups, lengths[prompt_of_row], self._new_tokens)

        hidden = []
        for part in trunk.parts(distinct):
            last_tokens = [end - 1 for end in accumulate(map(len, distinct[part]))]
            hidden.append(trunk.hidden(distinct[part], last_tokens, to_fill, first_prompt=part.start))
        return cache, torch.cat(hidden)[prompt_of_row]

    def logits(self) -> Tensor:
        return self._head.logits(self.hidden)

    def advance(self, rows: Tensor, tokens: Tensor) -> None:
        self._cache.keep(rows)
        self.hidden = self._trunk.step(tokens, self._cache)

    def add(self, prompts: Sequence[Tokens]) -> None:
        """Read further prompts. Their rows come after the live ones."""
        self._cache.trim()
        cache, hidden = self._read(prompts)
        self._cache = join(self._cache, cache)
        self.hidden = torch.cat([self.hidden, hidden])

    @property
    def capturable(self) -> bool:
        """Whether a step with `fixed_shapes` can be recorded as a CUDA graph."""
        return self._trunk.capturable

    @contextmanager
    def fixed_shapes(self) -> Iterator[Callable[[Tensor], None]]:
        """Gives a function that appends a token to every row, finished or not, with the same shapes each time.

        It needs `Hardware.fixed_shapes`, under which no prompt is shared. Call `advance` only outside this context.
        """
        parts = [CachePart(FixedCache(cast(KVCache, part.cache)), part.places) for part in parts_of(self._cache)]
        layout: StepLayout = parts[0].cache if isinstance(self._cache, KVCache) else JoinedLayout(parts)

        def advance_all(tokens: Tensor) -> None:
            self.hidden = self._trunk.step(tokens, layout)

        yield advance_all
        for part in parts:
            part.cache.hand_back()


class PaddedDecoding:
    """Decoding on the plain path: all rows in one pass, with the model's own cache and prompts padded on the left."""

    hidden: Tensor

    def __init__(self, trunk: Trunk, head: Head, prompts: Sequence[Tokens]) -> None:
        self._trunk = trunk
        self._head = head
        self._takes_positions = "position_ids" in inspect.signature(trunk.layers.forward).parameters
        self._cache: dict[str, Any] = {}  # the model's cache, as a keyword argument

        # A prompt is read once, and its cache is then repeated for the rows that answer it.
        index_of = {prompt: index for index, prompt in enumerate(dict.fromkeys(prompts))}
        self._mask = trunk.tensor(np.array(pad_left([[1] * len(prompt) for prompt in index_of], 0)))
        self._read(trunk.tensor(np.array(pad_left(list(index_of), 0))))
        rows = trunk.tensor([index_of[prompt] for prompt in prompts])
        self._keep(rows)
        self.hidden = self.hidden[rows]

    def logits(self) -> Tensor:
        return self._head.logits(self.hidden)

    def advance(self, rows: Tensor, tokens: Tensor) -> None:
        self._keep(rows)
        self._mask = torch.cat([self._mask, self._mask.new_ones(len(rows), 1)], 1)
        self._read(tokens[:, None])

    def _keep(self, rows: Tensor) -> None:
        if torch.equal(rows, torch.arange(len(self._mask), device=rows.device)):
            return
        self._mask = self._mask[rows]
        for cache in self._cache.values():
            cache.reorder_cache(rows)

    def _read(self, tokens: Tensor) -> None:
        """Run the layers on the tokens [N, T] that the mask covers and the cache lacks."""
        options = dict(self._cache)
        if self._takes_positions:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)
            options["position_ids"] = positions[:, -tokens.shape[1] :]
        with self._trunk.running(), in_place_delta_rule(self._trunk.layers):
            output = self._trunk.layers(input_ids=tokens, attention_mask=self._mask, use_cache=True, **options)
        self._cache = _cache_in(output)
        self.hidden = output.last_hidden_state[:, -1]


def _cache_in(output: Any) -> dict[str, Any]:
    """The cache in a model's output, as the keyword argument that passes it back. Empty if there is none."""
    name = next((name for name in output if name in CACHE_NAMES), None)
    return {name: output[name]} if name else {}


@dataclass(frozen=True)
class _PlainRow:
    tokens: Tensor  # the prompt and the response so far
    cache: dict[str, Any]  # the model's cache as a keyword argument; empty if there is none


class PlainDecoding:
    """Decoding of each row alone, with the model's own cache: slow, but right for any architecture."""

    def __init__(self, model: Any, trunk: Trunk, temperature: float, prompts: Sequence[Tokens]) -> None:
        self._model = model
        self._trunk = trunk
        self._temperature = temperature
        self._read([_PlainRow(trunk.tensor(prompt), cache={}) for prompt in prompts])

    def logits(self) -> Tensor:
        return self._logits / self._temperature

    def advance(self, rows: Tensor, tokens: Tensor) -> None:
        extended = []
        for index, token in zip(rows.tolist(), tokens[:, None], strict=True):
            row = self._rows[index]
            extended.append(_PlainRow(torch.cat([row.tokens, token]), row.cache))
        self._read(extended)

    def _read(self, rows: Sequence[_PlainRow]) -> None:
        """Run the model on the tokens of each row that its cache lacks, and make these the live rows."""
        self._rows: list[_PlainRow] = []
        logits = []
        hidden = []
        for row in rows:
            unread = row.tokens[-1:] if row.cache else row.tokens
            with self._trunk.running():
                output = self._model(input_ids=unread[None], output_hidden_states=True, use_cache=True, **row.cache)
            self._rows.append(_PlainRow(row.tokens, _cache_in(output)))
            logits.append(output.logits[0, -1].to(torch.float32, copy=True))
            hidden.append(output.hidden_states[-1][0, -1])
        self._logits = torch.stack(logits)
        self.hidden = torch.stack(hidden)
