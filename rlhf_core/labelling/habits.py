"""How one person labels: their counts, pace and agreement, and the patterns that a lead should look into."""

import json
import sqlite3
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from rlhf_core.labelling.queue import LEASE_SECONDS

ENOUGH_TO_TELL = 12  # marks, or pairs of answers that are shared with others
NEARLY_ALL = 0.9
MOST = 0.6
QUICKEST_READING = 2.0  # seconds for an item


@dataclass(frozen=True)
class Habits:
    votes: int  # the items that they have voted on, however many answers each has
    ties: int  # the votes that call all the answers equal
    skips: int
    seconds: float | None  # the median time from one of their marks to the next, without breaks
    agreement: float | None  # with the others, on pairs of answers for which both name a winner
    shared_pairs: int  # how many those are
    flags: list[str]


def habits_of(marks: Sequence[sqlite3.Row], agreed: Sequence[bool]) -> Habits:
    """`marks` are one person's, oldest first. `agreed` says of each shared pair whether the other person agreed."""
    rankings = [_as_shown(mark) for mark in marks if mark["ranks"]]
    ties = sum(len(set(ranks)) == 1 for ranks in rankings)
    skips = len(marks) - len(rankings)
    gaps = [later["time"] - earlier["time"] for earlier, later in pairwise(marks)]
    at_work = [gap for gap in gaps if gap < LEASE_SECONDS]
    seconds = median(at_work) if at_work else None
    agreement = sum(agreed) / len(agreed) if agreed else None

    flags = []
    if len(rankings) >= ENOUGH_TO_TELL and ties >= MOST * len(rankings):
        flags.append(f"Calls {ties} of {len(rankings)} items a tie")
    if len(marks) >= ENOUGH_TO_TELL and skips >= MOST * len(marks):
        flags.append(f"Skips {skips} of {len(marks)} items")
    # The answers are shuffled for each person, so no place on the screen should usually win.
    winners = Counter(ranks.index(min(ranks)) for ranks in rankings if ranks.count(min(ranks)) == 1)
    for position, wins in winners.most_common(1):
        if winners.total() >= ENOUGH_TO_TELL and wins >= NEARLY_ALL * winners.total():
            flags.append(f"Picks answer {position + 1} on the screen {wins} times of {winners.total()}")
    if len(marks) >= ENOUGH_TO_TELL and seconds is not None and seconds < QUICKEST_READING:
        flags.append(f"Takes under {QUICKEST_READING:.0f} seconds an item")
    if len(agreed) >= ENOUGH_TO_TELL and 2 * sum(agreed) < len(agreed):
        flags.append("Disagrees with the others more often than not")
    return Habits(len(rankings), ties, skips, seconds, agreement, len(agreed), flags)


def _as_shown(mark: sqlite3.Row) -> list[int]:
    ranks = json.loads(mark["ranks"])
    return [ranks[index] for index in json.loads(mark["shown"])]
