"""A key/value cache that holds a prompt once, however many rows answer it.

Decoding is bound by reading the cache, and with several answers to a prompt most of that is the prompt. Here the rows
of a prompt attend to it together, and each attends to its own answer apart. Weighting the two outputs by their
softmaxes' denominators gives exactly the attention over both.

Shapes: N rows, P prompts, R the most rows of any prompt, H query heads, G key/value heads, Q = H / G, D head size.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf_core.kernels.attention import Attention
from rlhf_core.kernels.kv_cache import KVCache, LayerCache, compact

HIDDEN = -1e30  # added to a score that is not seen. It is finite, since a sliding window may hide a whole prompt


class SharedCache:
    """The cache of rows that share prompts. Fill `prompts`, and then decode as with a `KVCache`."""

    def __init__(self, prompt_lengths: Tensor, prompt_of_row: Tensor, new_tokens: int) -> None:
        one_row_each = [[prompt] for prompt in range(len(prompt_lengths))]
        self.prompts = KVCache(one_row_each, prompt_lengths, new_tokens=0)
        self._answers: dict[int, LayerCache] = {}  # by layer
        self._new_tokens = new_tokens
        self._column = 0  # where the answers' next token goes
        self._biases: dict[int | None, Tensor] = {}  # this step's for each sliding window
        self._group_rows(prompt_of_row)

    def _group_rows(self, prompt_of_row: Tensor) -> None:
        """Lay the rows out in a grid [P, R], with a line for each prompt. Row 0 fills its empty cells."""
        prompt_count = len(self.prompts.starts)
        rows = torch.arange(len(prompt_of_row), device=prompt_of_row.device)
        rows_so_far = torch.nn.functional.one_hot(prompt_of_row, prompt_count).cumsum(0)
        self._prompt_of_row = prompt_of_row
        self._cell_of_row = rows_so_far[rows, prompt_of_row] - 1
        self._grid = rows.new_zeros(prompt_count, int(rows_so_far.max()))
        self._grid[prompt_of_row, self._cell_of_row] = rows

    @property
    def positions(self) -> Tensor:
        """[N]: the position of each live row's next token within its sequence."""
        return self.prompts.positions[self._prompt_of_row] + self._column

    def advance(self) -> None:
        """Move on to the next column, once every layer has attended."""
        self._column += 1
        self._biases.clear()

    def keep(self, rows: Tensor) -> None:
        """Make `rows` the live rows, in this order, and drop the prompts that none of them answers."""
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        if len(moved):
            for layer_cache in self._answers.values():
                for cached in layer_cache:
                    cached[moved, :, : self._column] = cached[rows[moved], :, : self._column]
        prompt_of_row = self._prompt_of_row[rows]
        is_answered = prompt_of_row.bincount(minlength=len(self._grid)) > 0
        kept = compact(is_answered)
        self.prompts.keep(kept)
        new_number = rows.new_zeros(len(is_answered))
        new_number[kept] = torch.arange(len(kept), device=rows.device)
        self._group_rows(new_number[prompt_of_row])

    def trim(self) -> None:
        """Free the memory of the rows and prompts that were dropped."""
        self.prompts.trim()
        for layer, layer_cache in self._answers.items():
            self._answers[layer] = layer_cache.first_rows(len(self._prompt_of_row))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """Store each live row's new key and value, and return its attention output [N, 1, H, D]."""
        rows, query_heads, _, head_size = query.shape
        grouped = query.reshape(rows, key.shape[1], -1, head_size).to(value.dtype)
        from_prompt, prompt_log_sum = self._attend_to_prompts(layer, grouped, attention)
        from_answer, answer_log_sum = self._attend_to_answers(layer, grouped, key, value, attention)
        share_of_prompt = torch.sigmoid(prompt_log_sum - answer_log_sum)[..., None]
        output = torch.lerp(from_answer.float(), from_prompt.float(), share_of_prompt)
        return output.to(value.dtype).reshape(rows, 1, query_heads, -1)

    def _attend_to_prompts(self, layer: int, query: Tensor, attention: Attention) -> tuple[Tensor, Tensor]:
        """Each row's output [N, G, Q, D] and log-denominator [N, G, Q] over its prompt alone."""
        prompt_count, cells = self._grid.shape
        keys, values = (cached[:prompt_count, :, : self.prompts.column] for cached in self.prompts.layers[layer])
        if attention.window not in self._biases:
            self._biases[attention.window] = self._prompt_bias(attention.window).to(query.dtype)
        by_prompt = query[self._grid].transpose(1, 2).flatten(2, 3)  # [P, G, R * Q, D]
        output, log_sum = _attend(by_prompt, keys, values, self._biases[attention.window], attention)
        of_each_row = (self._prompt_of_row, slice(None), self._cell_of_row)
        return output.unflatten(2, (cells, -1))[of_each_row], log_sum.unflatten(2, (cells, -1))[of_each_row]

    def _prompt_bias(self, window: int | None) -> Tensor:
        """[P, 1, 1, columns]: hides what comes before each prompt, and what the window has left behind."""
        first = self.prompts.starts
        if window is not None:
            first = first.clamp(min=self.prompts.column + self._column + 1 - window)
        columns = torch.arange(self.prompts.column, device=first.device)
        return torch.where(columns >= first[:, None, None, None], 0.0, HIDDEN)

    def _attend_to_answers(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, attention: Attention
    ) -> tuple[Tensor, Tensor]:
        """Store the new key and value. Returns each row's output and log-denominator over its answer alone."""
        if layer not in self._answers:
            self._answers[layer] = LayerCache.zeros(len(query), self._new_tokens, key, value)
        end = self._column + 1
        start = 0 if attention.window is None else max(0, end - attention.window)
        keys, values = (cached[: len(query), :, start:end] for cached in self._answers[layer])
        keys[:, :, -1] = key[:, :, 0]
        values[:, :, -1] = value[:, :, 0]
        return _attend(query, keys, values, None, attention)


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, attention: Attention
) -> tuple[Tensor, Tensor]:
    """Attention, with `bias` added to the scores. Returns its output, and the log of its softmax's denominator."""
    if query.is_cpu and attention.softcap is None and keys.shape[3] == values.shape[3]:
        # The kernel behind `scaled_dot_product_attention`, which does not pass the denominator on.
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, keys, values, attn_mask=bias, scale=attention.scale)
    scores = (query @ keys.mT).float() * attention.scale
    if attention.softcap is not None:
        scores = torch.tanh(scores / attention.softcap) * attention.softcap
    if bias is not None:
        scores += bias
    return scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1)


def is_worth_sharing(rows_of_prompt: Sequence[Sequence[int]]) -> bool:
    """Whether prompts have two rows or more on average, and are answered evenly enough to fill half the grid."""
    sizes = [len(rows) for rows in rows_of_prompt]
    return sum(sizes) >= 2 * len(sizes) and 2 * sum(sizes) >= len(sizes) * max(sizes)
