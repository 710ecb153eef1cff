"""The state of a batch of responses while they are written a token at a time.

Shapes: N rows, V vocabulary, d hidden size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor

from rlhf_core.kernels.head import Head
from rlhf_core.kernels.kv_cache import FixedCache, KVCache
from rlhf_core.models.encoding import Tokens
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
        rows_of_prompt: dict[Tokens, list[int]] = {}
        for row, prompt in enumerate(prompts):
            rows_of_prompt.setdefault(prompt, []).append(row)
        lengths = trunk.tensor([len(prompt) for prompt in prompts])
        self._cache = KVCache(list(rows_of_prompt.values()), lengths, new_tokens)

        distinct = list(rows_of_prompt)
        last_hidden: dict[Tokens, Tensor] = {}
        for part in trunk.parts(distinct):
            last_tokens = [end - 1 for end in accumulate(map(len, distinct[part]))]
            hidden = trunk.hidden(distinct[part], last_tokens, self._cache, first_prompt=part.start)
            last_hidden.update(zip(distinct[part], hidden, strict=True))
        self.hidden = torch.stack([last_hidden[prompt] for prompt in prompts])

    def logits(self) -> Tensor:
        return self._head.logits(self.hidden)

    def advance(self, rows: Tensor, tokens: Tensor) -> None:
        self._cache.keep(rows)
        self.hidden = self._trunk.step(tokens, self._cache)

    @property
    def capturable(self) -> bool:
        """Whether `advance_all` can be recorded as a CUDA graph."""
        return self._trunk.capturable

    def fix_shapes(self) -> None:
        """Switch to steps of one fixed shape. From here on, call `advance_all` and not `advance`."""
        self._fixed_cache = FixedCache(self._cache)

    def advance_all(self, tokens: Tensor) -> None:
        """Append a token to every row, finished or not."""
        self.hidden = self._trunk.step(tokens, self._fixed_cache)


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
            cache_name = next((name for name in output if name in CACHE_NAMES), None)
            cache = {cache_name: output[cache_name]} if cache_name else {}
            self._rows.append(_PlainRow(row.tokens, cache))
            logits.append(output.logits[0, -1].to(torch.float32, copy=True))
            hidden.append(output.hidden_states[-1][0, -1])
        self._logits = torch.stack(logits)
        self.hidden = torch.stack(hidden)
