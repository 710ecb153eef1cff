"""Attention without padding, plugged into any transformers decoder.

The model's own layers run unchanged. They hand queries, keys and values to the `layout` of the call, which
knows where each sequence starts and, when decoding, holds the KV cache.

Shapes: N rows, H query heads, G key/value heads, T tokens, D head size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

IMPLEMENTATION = "rlhf_layout"


@dataclass(frozen=True)
class Rule:
    scale: float
    window: int | None
    softcap: float | None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
        """`visible` is True where a query may see a key; None means causal."""
        if self.softcap is None:
            return functional.scaled_dot_product_attention(
                query, key, value, visible, is_causal=visible is None, scale=self.scale
            )
        scores = torch.tanh(query @ key.mT * (self.scale / self.softcap)) * self.softcap
        if visible is None:
            visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        return scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


@dataclass
class Packed:
    """Whole sequences end to end in one row, each attending to itself alone."""

    lengths: Sequence[int]
    cache: "KVCache | None" = None  # filled as the layers run
    first: int = 0  # which of the cache's prompts the first sequence is
    windows: set[int | None] = field(default_factory=set)  # those that the layers asked for

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        self.windows.add(rule.window)
        if self.cache is not None:
            self.cache.store_prompts(layer, self.first, self.lengths, key, value)
        if (groups := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        outputs = []
        for q, k, v in zip(*(x.split(list(self.lengths), 2) for x in (query, key, value)), strict=True):
            visible = None
            if rule.window is not None and (length := q.shape[2]) > rule.window:
                visible = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - rule.window)
            outputs.append(rule.attend(q, k, v, visible).transpose(1, 2))
        return torch.cat(outputs, 1)


class KVCache:
    """One new token for each live row. Allocated once; prompts are aligned to end at the same column."""

    def __init__(self, rows_of_prompt: Sequence[Sequence[int]], lengths: Tensor, new_tokens: int) -> None:
        self.rows_of_prompt = rows_of_prompt
        self.column = int(lengths.max())
        self.starts = self.column - lengths  # [N]
        self.width = self.column + new_tokens
        self.layers: dict[int, list[Tensor]] = {}  # keys and values, [N, G, width, D]

    @property
    def positions(self) -> Tensor:
        return self.column - self.starts

    def store_prompts(self, layer: int, first: int, lengths: Sequence[int], key: Tensor, value: Tensor) -> None:
        if layer not in self.layers:
            self.layers[layer] = [
                value.new_zeros(len(self.starts), x.shape[1], self.width, x.shape[3]) for x in (key, value)
            ]
        for store, packed in zip(self.layers[layer], (key, value), strict=True):
            for rows, prompt in zip(self.rows_of_prompt[first:], packed.split(list(lengths), 2), strict=False):
                store[list(rows), :, self.column - prompt.shape[2] : self.column] = prompt.to(store.dtype)

    def keep(self, rows: Tensor) -> None:
        """Make `rows` the live rows, in this order. Only those that change place are copied."""
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        if len(moved):
            for stores in self.layers.values():
                for store in stores:
                    store[moved] = store[rows[moved]]
        self.starts = self.starts[rows]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        rows, end = len(self.starts), self.column + 1
        start = 0 if rule.window is None else max(0, end - rule.window)
        keys, values = (store[:rows, :, start:end] for store in self.layers[layer])
        keys[:, :, -1], values[:, :, -1] = key[:, :, 0], value[:, :, 0]
        visible = torch.arange(start, end, device=query.device) >= self.starts[:, None, None, None]
        # The heads that share a key are passed as that key's queries, so the cache is never repeated.
        grouped = query.reshape(rows, key.shape[1], -1, query.shape[3]).to(keys.dtype)
        return rule.attend(grouped, keys, values, visible).reshape(rows, 1, query.shape[1], -1)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None or not getattr(module, "is_causal", True):
        raise NotImplementedError("only causal attention with no mask of the model's own can be packed")
    rule = Rule(options.get("scaling") or query.shape[3] ** -0.5, options.get("sliding_window"), options.get("softcap"))
    return options["layout"].attend(module.layer_idx, query, key, value, rule), None


AttentionInterface.register(IMPLEMENTATION, _attention)
