"""A test of wins against losses that may be looked at after every one.

E = 2^(w+l+1) ∫ p^w (1-p)^l dp, over p from ½ to 1, says how much likelier w wins and l losses are if the chance of a
win is above one half than if it is one half. Between equals, E ever reaches 1/a with a chance of at most a (Ville's
inequality), however often one looks.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betainc, betaln

ENOUGH_EVIDENCE = 40  # 2.5% in each direction
_LARGEST_LOG = 700  # that a float can take the exponent of


def evidence(wins: ArrayLike, losses: ArrayLike) -> np.ndarray:
    """Return E for these counts, which may be arrays."""
    won, lost = np.asarray(wins), np.asarray(losses)
    log_whole = (won + lost + 1) * np.log(2) + betaln(won + 1, lost + 1)
    return np.exp(np.minimum(log_whole, _LARGEST_LOG)) * betainc(lost + 1, won + 1, 0.5)


def direction(outcomes: ArrayLike) -> int:
    """Return 1 if these outcomes in their order have shown more wins, -1 if more losses, and else 0.

    An outcome is True for a win. A decision stands until the opposite one is reached.
    """
    won = np.asarray(outcomes, dtype=bool)
    wins, losses = np.cumsum(won), np.cumsum(~won)
    decided = evidence(np.maximum(wins, losses), np.minimum(wins, losses)) >= ENOUGH_EVIDENCE
    signs = np.sign(wins - losses)[decided]
    return int(signs[-1]) if len(signs) else 0
