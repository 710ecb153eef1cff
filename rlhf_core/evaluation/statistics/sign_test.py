"""The sign test: whether one policy wins more often than it loses, by more than luck.

A family is a group of related prompts, and its lead is its wins minus its losses.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import compress

import numpy as np
from scipy.stats import binom


@dataclass(frozen=True)
class SignTest:
    """The prompts that a policy won, lost and tied, and the chance of doing as well by luck."""

    wins: int
    losses: int
    ties: int
    unjudged: int
    leaning_families: int  # those with more wins than losses, or more losses than wins. Only they are evidence
    p_value: float  # one-sided

    @property
    def prompts(self) -> int:
        """The number of prompts in the test, judged or not."""
        return self.wins + self.losses + self.ties + self.unjudged


def sign_test(points: Sequence[float | None], families: Sequence[Hashable]) -> SignTest:
    """Count wins and losses, and find the exact chance of such a lead if each family's could have gone either way.

    A point is the share of a prompt's votes that the policy won, or None if nobody judged it. Related prompts tend to
    be won or lost together, so a family's sign flips as a whole. With one prompt in each family this is the sign test.
    """
    shares = np.asarray(points, dtype=float)  # None becomes NaN, which is neither above, below nor at one half
    won = shares > 0.5
    lost = shares < 0.5
    families_by_lead = _count_leads(won, lost, families)

    families_by_size: dict[int, int] = {}
    total_positive_lead = 0
    for lead, count in families_by_lead.items():
        if lead != 0 and count > 0:
            size = abs(lead)
            families_by_size[size] = families_by_size.get(size, 0) + count
        if lead > 0:
            total_positive_lead += lead * count

    return SignTest(
        wins=_count(won),
        losses=_count(lost),
        ties=_count(shares == 0.5),
        unjudged=_count(np.isnan(shares)),
        leaning_families=sum(families_by_size.values()),
        p_value=_chance_of_at_least(total_positive_lead, families_by_size),
    )


def _count(mask: np.ndarray) -> int:
    return int(np.count_nonzero(mask))


def _count_leads(won: np.ndarray, lost: np.ndarray, families: Sequence[Hashable]) -> dict[int, int]:
    """Return how many families have each lead, from masks of the prompts that were won and lost."""
    distinct_families = set(families)
    if len(distinct_families) == len(families):  # the usual case, in which there is nothing to add up
        return {1: _count(won), -1: _count(lost)}
    wins = Counter(compress(families, won.tolist()))
    losses = Counter(compress(families, lost.tolist()))
    leads = [wins.get(family, 0) - losses.get(family, 0) for family in distinct_families]
    return Counter(leads)


def _chance_of_at_least(total: int, families_by_size: dict[int, int]) -> float:
    """Return the chance that the positive leads add up to `total` or more, if a fair coin gives each lead its sign.

    `families_by_size` says how many families have a lead of each absolute size.
    """
    if not families_by_size:
        return 1.0
    distributions = [_chances_of_sums(size, count) for size, count in sorted(families_by_size.items())]
    chance_of_sum = reduce(np.convolve, distributions)
    return min(1.0, float(chance_of_sum[total:].sum()))


@lru_cache(maxsize=1024)
def _chances_of_sums(size: int, count: int) -> np.ndarray:
    """Return the chance of each sum from 0 to size·count, when `count` fair coins each add `size` or nothing."""
    chances = np.zeros(size * count + 1)
    chances[::size] = binom.pmf(np.arange(count + 1), count, 0.5)
    return chances
