"""The state of a batch of responses while they are written a token at a time.

Shapes: N rows, V vocabulary, d hidden size.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rlhf_core.distributed.cuda_graphs import can_be_recorded
from rlhf_core.kernels.batch_cache import ROOM, BatchCache
from rlhf_core.kernels.delta_rule import in_place_delta_rule
from rlhf_core.kernels.experts import expert_layers
from rlhf_core.kernels.head import Head
from rlhf_core.kernels.histories import Histories
from rlhf_core.kernels.packing import Tokens
from rlhf_core.models.padding import pad_left
from rlhf_core.models.prompt_reading import read_prompts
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

    def __init__(
        self, trunk: Trunk, head: Head, prompts: Sequence[Tokens], new_tokens: int, histories: Histories | None = None
    ) -> None:
        self._trunk = trunk
        self._histories = histories
        self._head = head
        self._room = min(new_tokens, ROOM)
        cohort, self.hidden = read_prompts(trunk, prompts, self._room, histories)
        self.cache = BatchCache([cohort])

    def logits(self) -> Tensor:
        return self._head.logits(self.hidden)

    def advance(self, rows: Tensor, tokens: Tensor) -> None:
        self.cache.keep(rows.cpu().numpy())
        self.cache.make_room()
        self.hidden = self._trunk.step(tokens, self.cache)

    def add(self, prompts: Sequence[Tokens]) -> None:
        """Read further prompts. Their rows come after the live ones, and `advance` must leave them there."""
        self.cache.trim()
        cohort, hidden = read_prompts(self._trunk, prompts, self._room, self._histories)
        self.cache.cohorts.append(cohort)
        self.hidden = torch.cat([self.hidden, hidden])

    @property
    def capturable(self) -> bool:
        """Whether a step with `fixed_shapes` can be recorded as a CUDA graph, going by a trial step."""
        trunk = self._trunk
        # While a graph is recorded, a mixture may copy an expert for each token, which a trial would not show.
        if not trunk.hardware.samples_whole or expert_layers(trunk.layers):
            return False
        if trunk.capturable is None:
            token = trunk.tensor([0])
            with CachedDecoding(trunk, self._head, [(0,)], new_tokens=1).fixed_shapes(steps=1) as advance_all:
                trunk.capturable = can_be_recorded(lambda: advance_all(token))
        return trunk.capturable

    @contextmanager
    def fixed_shapes(self, steps: int) -> Iterator[Callable[[Tensor], None]]:
        """Gives a function that appends a token to every row, finished or not, with the same shapes each time.

        It may run up to `steps` times. Call `advance` only outside this context.
        """
        caches = [cohort.own for cohort in self.cache.cohorts]
        for cache in caches:
            cache.resize(room=steps)
            cache.fix_shapes()

        def advance_all(tokens: Tensor) -> None:
            self.hidden = self._trunk.step(tokens, self.cache)

        yield advance_all
        for cache in caches:
            cache.free_shapes()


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
