"""The temperature at which a model's gaps are log-odds (Guo et al. 2017)."""

from collections.abc import Sequence

import numpy as np

from rlhf_core.data.records import Comparison
from rlhf_core.logistic import fit_logistic
from rlhf_core.reward.model import RewardModel

FEWEST_PAIRS = 100
MOST_COMPARISONS = 2000
# A model with no mistakes would go to 0, and one at chance to infinity.
LOWEST, HIGHEST = 0.25, 10.0


def fit_temperature(gaps: np.ndarray, shares: np.ndarray) -> float | None:
    """The T with which sigmoid(gap / T) has the least log loss. None if larger gaps are no more often right."""
    if not (scale := float(np.sqrt(np.mean(gaps**2)))):
        return None
    (slope,) = fit_logistic(gaps[:, None] / scale, shares)
    return float(scale / slope) if slope > 1e-6 else None


def calibrate(model: RewardModel, heldout: Sequence[Comparison]) -> float | None:
    """Divide the head by the fitted temperature, and return that. No ranking and no normalised reward changes."""
    chosen = heldout[:: max(1, -(-len(heldout) // MOST_COMPARISONS))]
    prompts = [c.prompt_of(response) for c in chosen for response in c.responses]
    scores = iter(model.raw_scores(prompts, [text for c in chosen for text in c.texts]))
    pairs = []
    for comparison in chosen:
        own = [next(scores) for _ in comparison.responses]
        pairs += [(own[pair.first] - own[pair.second], pair.share) for pair in comparison.pairs()]
    if len(pairs) < FEWEST_PAIRS or (fitted := fit_temperature(*np.array(pairs).T)) is None:
        return None
    temperature = min(max(fitted, LOWEST), HIGHEST)
    model.divide_head(temperature)
    return temperature
