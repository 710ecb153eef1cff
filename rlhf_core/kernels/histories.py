"""Histories: the keys and values of conversations so far, kept from one turn to the next.

With them a turn reads only what was said since the last one, so an episode's cost grows with its tokens.
"""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rlhf_core.kernels.attention import KeysAndValues
from rlhf_core.kernels.openings import Opening
from rlhf_core.kernels.packing import Tokens, shared_prefix_length


@dataclass(frozen=True)
class History:
    """A conversation that has been read. Its first `start` tokens are an opening, which is not held for each."""

    tokens: Tokens
    start: int
    layers: dict[int, KeysAndValues]  # each [1, heads, tokens after the opening, head size]

    def cut_to(self, length: int) -> "History":
        layers = {
            layer: KeysAndValues(*(part[:, :, : length - self.start] for part in heads))
            for layer, heads in self.layers.items()
        }
        return History(self.tokens[:length], self.start, layers)


class Histories:
    """Those of one batch of episodes. They hold only while the weights stay as they are."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._earlier: dict[Tokens, History] = {}
        self._kept: dict[Tokens, History] = {}

    def keep(self, history: History) -> None:
        """Hold a conversation for the next turn, if there is room."""
        if len(self._kept) < self._capacity:
            self._kept[history.tokens] = history

    def next_turn(self) -> None:
        """Offer what was kept in the turn that has ended, and let go of anything older."""
        self._earlier, self._kept = self._kept, {}

    def take(self, prompts: Sequence[Tokens]) -> dict[Tokens, History]:
        """For each prompt, as much of a history as it begins with. A template may have rewritten the rest."""
        known = sorted(self._earlier)
        found = {}
        used = set()
        for prompt in prompts if known else ():
            place = bisect(known, prompt)  # whichever shares most with it is a neighbour
            neighbours = known[max(0, place - 1) : place + 1]
            length, tokens = max((shared_prefix_length(one, prompt), one) for one in neighbours)
            if length > self._earlier[tokens].start:
                found[prompt] = self._earlier[tokens].cut_to(length)
                used.add(tokens)
        for tokens in used:
            del self._earlier[tokens]
        return found


def joined(opening: Opening | None, histories: Sequence[History]) -> Opening:
    """An opening and the histories that follow it, end to end, as all that a pack may leave out."""
    parts: list[Opening | History] = [*([opening] if opening else []), *histories]
    tokens = sum((history.tokens[history.start :] for history in histories), opening.tokens if opening else ())
    return Opening(tokens, end_to_end([part.layers for part in parts]))


def end_to_end(runs: Sequence[dict[int, KeysAndValues]]) -> dict[int, KeysAndValues]:
    """A copy of several runs of tokens as one, in every layer."""
    return {
        layer: KeysAndValues(*(torch.cat([run[layer][side] for run in runs], 2) for side in range(2)))
        for layer in runs[0]
    }
