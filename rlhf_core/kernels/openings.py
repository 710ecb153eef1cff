"""Openings: long runs of tokens with which many prompts begin, such as a system message.

An opening passes through the layers once for a whole batch. The passes over the rest attend to its keys and values.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from os.path import commonprefix

import torch
from torch import Tensor

from rlhf_core.kernels.attention import KeysAndValues
from rlhf_core.kernels.packing import Tokens

SHORTEST_OPENING = 64  # a shorter one saves less than its own pass and its own attention cost
DEEPEST_NESTING = 16  # of openings within openings, among which the best are looked for
RAREST_OPENING = 1 / 8  # of the rows of the most common. Attention to each takes as long as to that one


@dataclass(frozen=True)
class Opening:
    """An opening that has been read."""

    tokens: Tokens
    layers: dict[int, KeysAndValues]  # each [1, heads, tokens, head size]
    has_gradient: bool = False

    def can_begin(self, sequence: Tokens) -> bool:
        """Whether a pass over the sequence may leave it out. One with gradient needs an opening that has one."""
        if torch.is_grad_enabled() and not self.has_gradient:
            return False
        return len(sequence) > len(self.tokens) and sequence[: len(self.tokens)] == self.tokens

    def detached(self) -> "Opening":
        """A copy at which backward passes stop. Their gradients add up there, in fp32, for `backward` to take on."""

        def detach(heads: Tensor) -> Tensor:
            return heads.detach().float().requires_grad_() if heads.requires_grad else heads

        layers = {layer: KeysAndValues(*map(detach, heads)) for layer, heads in self.layers.items()}
        return Opening(self.tokens, layers, self.has_gradient)

    def backward(self, detached: "Opening") -> None:
        """Pass the gradients that the `detached` copy has gathered on to the weights."""
        outputs = []
        gradients = []
        for layer, heads in self.layers.items():
            for output, copy in zip(heads, detached.layers[layer], strict=True):
                if copy.grad is not None:
                    outputs.append(output)
                    gradients.append(copy.grad.to(output.dtype))
        if outputs:
            torch.autograd.backward(outputs, gradients)


def common_opening(prompts: Sequence[Tokens]) -> Tokens:
    """The opening of all these prompts, if they have one. It leaves each its last token."""
    opening = tuple(commonprefix([prompt[:-1] for prompt in prompts]))  # noqa: RUF071 - they are no paths
    return opening if len(opening) >= SHORTEST_OPENING else ()


def find_openings(prompts: Sequence[Tokens]) -> dict[Tokens, Tokens]:
    """The opening of each prompt, which is empty where it has none that is worth caching apart."""
    distinct = sorted(set(prompts))
    in_common = [len(common_opening(neighbours)) for neighbours in pairwise(distinct)]
    opening_of = dict(zip(distinct, _best_openings(distinct, in_common), strict=True))
    rows = Counter(opening_of[prompt] for prompt in prompts)
    fewest_rows = RAREST_OPENING * max(rows.values())
    return {prompt: opening if rows[opening] >= fewest_rows else () for prompt, opening in opening_of.items()}


def _best_openings(prompts: Sequence[Tokens], in_common: Sequence[int], depth: int = 0) -> list[Tokens]:
    """An opening for each of the sorted prompts. `in_common` has the length of the one that each has with the next.

    They all get the same one, unless more tokens are saved by parting them where neighbours have least in common.
    """
    if len(prompts) == 1:
        return [()]
    least = min(in_common)
    if depth == DEEPEST_NESTING:
        return [prompts[0][:least]] * len(prompts)
    cuts = [index + 1 for index, length in enumerate(in_common) if length == least]
    parted: list[Tokens] = []
    for start, stop in pairwise([0, *cuts, len(prompts)]):
        parted += _best_openings(prompts[start:stop], in_common[start : stop - 1], depth + 1)
    return max([prompts[0][:least]] * len(prompts), parted, key=_tokens_saved)


def _tokens_saved(openings: Sequence[Tokens]) -> int:
    """What sharing saves, less a charge for each opening, so that a few more tokens do not part one in two."""
    distinct = set(openings) - {()}
    return sum(map(len, openings)) - sum(map(len, distinct)) - SHORTEST_OPENING * len(distinct)
