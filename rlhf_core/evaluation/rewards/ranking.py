"""Ranking several judges by the same votes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlhf_core.data.records import as_json
from rlhf_core.errors import InputError
from rlhf_core.evaluation.rewards.outcomes import ScoredPair
from rlhf_core.evaluation.statistics.intervals import Estimate, estimate_rate, resampled_weights
from rlhf_core.runtime.hashing import digest

RESAMPLES = 1000


@dataclass(frozen=True)
class PairResult:
    is_correct: bool
    family: Hashable


@dataclass(frozen=True)
class RankedJudge:
    name: str
    accuracy: Estimate
    behind: float  # the best judge's accuracy less its own
    behind_interval: tuple[float, float]  # 95%, from the two judges' results on the same pairs


def results_by_pair(pairs: Sequence[ScoredPair]) -> dict[str, PairResult]:
    """Whether the judge picks each pair's winner, by a hash of the pair. Models' votes count only if all are."""
    has_others = any(vote.voter_kind != "model" for pair in pairs for vote, _ in pair.votes)
    results = {}
    for pair in pairs:
        votes = [(vote, point) for vote, point in pair.votes if vote.voter_kind != "model" or not has_others]
        if votes and (counted := replace(pair, votes=votes)).has_winner:
            key = digest(as_json(pair.comparison.prompt), [response.whole_text for response in pair.responses])
            results[key] = PairResult(counted.outcome().correct, pair.family)
    return results


def rank_judges(results: Mapping[str, Mapping[str, PairResult]]) -> list[RankedJudge]:
    """Order the judges by their accuracy on the pairs that all have judged, the best first."""
    first, *others = results.values()
    shared = [key for key in first if all(key in other for other in others)]
    if not shared:
        raise InputError("No pair has a verdict from every judge, so they cannot be ranked.")
    families = [first[key].family for key in shared]
    correct = {name: np.array([own[key].is_correct for key in shared], dtype=float) for name, own in results.items()}
    order = sorted(correct, key=lambda name: -correct[name].mean())
    weights = resampled_weights(families, RESAMPLES)
    ranking = []
    for name in order:
        differences = correct[order[0]] - correct[name]
        low, high = np.quantile(weights @ differences / weights.sum(axis=1), [0.025, 0.975]).tolist()
        accuracy = estimate_rate(correct[name].tolist(), families)
        ranking.append(RankedJudge(name, accuracy, float(differences.mean()), (low, high)))
    return ranking
