"""Accuracy on parts of the data, beside what length alone and the labellers themselves manage there."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from rlhf_core.data.records import Vote
from rlhf_core.evaluation.intervals import Estimate, estimate_rate
from rlhf_core.evaluation.outcomes import ScoredPair

MOST_VALUES = 100  # of one column: the largest are kept
LONGEST_VALUE = 80
MOST_NUMBERS = 12  # a column of more different numbers is cut into quarters
FIRST = ("subset", "source", "length", "policy", "annotator", "criterion")
LENGTHS = ("winner much shorter", "winner shorter", "similar", "winner longer", "winner much longer")
_ID = re.compile(r"(^|[\W_])(id|idx|index)$", re.IGNORECASE)
Value = str | float


@dataclass(frozen=True)
class Slice:
    accuracy: Estimate
    longer_wins: float
    agreement: float | None  # of its votes with other voters' on the same pairs


Slices = dict[str, dict[str, Slice]]  # by column, then by value


def slice_pairs(pairs: Sequence[ScoredPair]) -> Slices:
    """A slice holds votes, not pairs: an annotator's is measured against that annotator's own votes."""
    columns: defaultdict[str, list[tuple[Value, int, int]]] = defaultdict(list)
    for index, pair in enumerate(pairs):
        for number, (vote, _) in enumerate(pair.votes):
            for column, value in _labels(pair, vote):
                columns[column].append((value, index, number))
    slices: Slices = {}
    others = sorted(name for name in columns if name not in FIRST and not _ID.search(name))
    for column in [*(name for name in FIRST if name in columns), *others]:
        groups: defaultdict[str, defaultdict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
        for name, (_, index, number) in zip(_named([row[0] for row in columns[column]]), columns[column], strict=True):
            groups[name][index].add(number)
        if column not in FIRST and len(groups) > max(MOST_NUMBERS, len(pairs) / 3):
            continue  # an id or free text
        kept = sorted(groups, key=lambda name: -len(groups[name]))[:MOST_VALUES]
        kept.sort(key=LENGTHS.index if column == "length" else str.casefold)
        if found := {name: own for name in kept if (own := _measure(pairs, groups[name]))}:
            slices[column] = found
    return slices


def _labels(pair: ScoredPair, vote: Vote) -> Iterator[tuple[str, Value]]:
    own = {"source": vote.source, "annotator": vote.voter, "criterion": vote.criterion}
    for column, value in (own | {**pair.comparison.extra, **(vote.extra or {})}).items():
        column = f"{column} (column)" if column in ("length", "policy") else column
        if isinstance(value, str | bool) and 0 < len(str(value)) <= LONGEST_VALUE:
            yield column, str(value).lower() if isinstance(value, bool) else value
        elif isinstance(value, int | float) and np.isfinite(float(value)):
            yield column, value
    for model in {response.model for response in pair.responses} - {None}:
        yield "policy", str(model)
    if pair.share != 0.5:
        winner, loser = (len(pair.responses[side].text) + 1 for side in (pair.winner, 1 - pair.winner))
        yield "length", LENGTHS[np.searchsorted([1 / 2, 1 / 1.1, 1.1, 2], winner / loser)]


def _named(values: Sequence[Value]) -> list[str]:
    numbers = [float(value) for value in values if not isinstance(value, str)]
    if len(numbers) < len(values) or len(set(numbers)) <= MOST_NUMBERS:
        return [value if isinstance(value, str) else f"{value:.12g}" for value in values]
    edges = np.quantile(numbers, [0, 0.25, 0.5, 0.75, 1])
    return [f"Q{q + 1}: {edges[q]:.4g} to {edges[q + 1]:.4g}" for q in np.searchsorted(edges[1:-1], numbers)]


def _measure(pairs: Sequence[ScoredPair], chosen: dict[int, set[int]]) -> Slice | None:
    parts = [(pairs[index], [pairs[index].votes[n] for n in sorted(numbers)]) for index, numbers in chosen.items()]
    decided = [own for pair, votes in parts if (own := replace(pair, votes=votes).outcome()).share > 0.5]
    if not decided:
        return None
    accuracy = estimate_rate([own.correct for own in decided], [own.family for own in decided])
    return Slice(accuracy, fmean(own.length_lead > 0 for own in decided), agreement(parts))


def agreement(parts: Sequence[tuple[ScoredPair, Sequence[tuple[Vote, float]]]]) -> float | None:
    """How often these votes name the winner that another voter names, on the same pair and criterion."""
    agreed = compared = 0
    for pair, votes in parts:
        if len(pair.votes) > 1:
            everyone = Counter((vote.criterion, point) for vote, point in pair.votes)
            by_voter: Counter[tuple[str | None, str | None, float]] = Counter()
            by_voter.update((vote.voter, vote.criterion, point) for vote, point in pair.votes if vote.voter)
            for vote, point in votes:
                if point != 0.5:
                    same = everyone[vote.criterion, point] - (by_voter[vote.voter, vote.criterion, point] or 1)
                    other = everyone[vote.criterion, 1 - point] - by_voter[vote.voter, vote.criterion, 1 - point]
                    agreed, compared = agreed + same, compared + same + other
    return agreed / compared if compared else None
