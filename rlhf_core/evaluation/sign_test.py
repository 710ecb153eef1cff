"""Whether one policy wins more often than it loses, by more than luck."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress

import numpy as np
from scipy.stats import binom


@dataclass(frozen=True)
class SignTest:
    wins: int
    losses: int
    ties: int
    unjudged: int
    leaning_families: int  # those with more wins than losses, or more losses than wins. Only they are evidence
    p_value: float  # one-sided

    @property
    def prompts(self) -> int:
        return self.wins + self.losses + self.ties + self.unjudged


def sign_test(points: Sequence[float | None], families: Sequence[Hashable]) -> SignTest:
    """The exact chance of a lead this large if each family's lead were as likely to have gone the other way.

    A point is the share of a prompt's votes that the policy won, or None if nobody judged it. Related prompts tend to
    be won or lost together, so a family's sign flips as a whole. With one prompt in each family this is the sign test.
    """
    shares = np.array(points, dtype=float)  # None becomes NaN, which is neither above, below nor at one half
    won = Counter(compress(families, (shares > 0.5).tolist()))
    lost = Counter(compress(families, (shares < 0.5).tolist()))
    leads = [won.get(family, 0) - lost.get(family, 0) for family in won.keys() | lost.keys()]
    sizes = Counter(map(abs, filter(None, leads)))
    return SignTest(
        wins=won.total(),
        losses=lost.total(),
        ties=int((shares == 0.5).sum()),
        unjudged=int(np.isnan(shares).sum()),
        leaning_families=sizes.total(),
        p_value=_chance_of_at_least(sum(lead for lead in leads if lead > 0), sizes),
    )


def _chance_of_at_least(total: int, sizes: Counter[int]) -> float:
    """That the sizes add up to `total` or more, when each is counted with probability one half."""
    chances = np.ones(1)  # of each sum so far
    for size, count in sorted(sizes.items()):
        of_this_size = np.zeros(size * count + 1)
        of_this_size[::size] = _chances_of_heads(count)
        chances = np.convolve(chances, of_this_size)
    return min(1.0, float(chances[total:].sum()))


@lru_cache(maxsize=256)
def _chances_of_heads(tosses: int) -> np.ndarray:
    return binom.pmf(np.arange(tosses + 1), tosses, 0.5)
