"""Temperature scaling (Guo et al. 2017): rescaling a reward model so that the gaps between its scores are log-odds."""

import math
from collections.abc import Sequence
from itertools import islice

import numpy as np

from rlhf_core.data.records import Comparison
from rlhf_core.reward.logistic import fit_logistic
from rlhf_core.reward.model import RewardModel

MIN_PAIRS = 100
MAX_COMPARISONS = 2000
# A model with no mistakes would go to 0, and one at chance to infinity.
MIN_TEMPERATURE = 0.25
MAX_TEMPERATURE = 10.0


def fit_temperature(gaps: np.ndarray, shares: np.ndarray) -> float | None:
    """Return the T with which sigmoid(gap / T) predicts the shares of votes with the least log loss.

    For each pair, the gap is the first response's score minus the second's, and the share is the first's share of the
    votes. Returns None if larger gaps are no more often right.
    """
    scale = float(np.sqrt(np.mean(gaps**2)))
    if scale == 0:
        return None
    (slope,) = fit_logistic(gaps[:, None] / scale, shares)
    return float(scale / slope) if slope > 1e-6 else None


def calibrate(model: RewardModel, heldout: Sequence[Comparison]) -> float | None:
    """Fit a temperature on held-out votes, divide the model's head by it, and return it.

    No ranking and no normalised reward changes. With too few pairs, or no fit, the model stays as it is, and the result
    is None.
    """
    stride = max(1, math.ceil(len(heldout) / MAX_COMPARISONS))
    gaps, shares = _gaps_and_shares(model, heldout[::stride])
    if len(gaps) < MIN_PAIRS:
        return None
    fitted = fit_temperature(gaps, shares)
    if fitted is None:
        return None
    temperature = min(max(fitted, MIN_TEMPERATURE), MAX_TEMPERATURE)
    model.divide_head(temperature)
    return temperature


def _gaps_and_shares(model: RewardModel, comparisons: Sequence[Comparison]) -> tuple[np.ndarray, np.ndarray]:
    """Score the comparisons, and return each pair's gap in raw score and its first response's share of the votes."""
    prompts = [comparison.prompt_of(response) for comparison in comparisons for response in comparison.responses]
    texts = [text for comparison in comparisons for text in comparison.texts]
    all_scores = iter(model.raw_scores(prompts, texts))
    rows = []
    for comparison in comparisons:
        scores = list(islice(all_scores, len(comparison.responses)))
        for pair in comparison.pairs():
            rows.append((scores[pair.first] - scores[pair.second], pair.share))
    gaps, shares = np.array(rows).reshape(-1, 2).T
    is_read = np.isfinite(gaps)
    return gaps[is_read], shares[is_read]
