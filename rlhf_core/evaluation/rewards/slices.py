"""A judge's accuracy on parts of the data, beside what length alone and the labellers themselves manage there.

A slice is the votes that have one value in one column, such as `subset` = "safety" or `annotator` = "Ann".
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from rlhf_core.data.records import Response, Vote
from rlhf_core.evaluation.rewards.accuracy import accuracy_of
from rlhf_core.evaluation.rewards.outcomes import ScoredPair, sign
from rlhf_core.evaluation.statistics.intervals import Estimate

MAX_SLICES_PER_COLUMN = 100  # the largest are kept
MAX_VALUE_LENGTH = 80
MAX_DISTINCT_NUMBERS = 12  # a column of more different numbers is cut into quarters
STANDARD_COLUMNS = ("subset", "source", "length", "policy", "annotator", "criterion")  # shown first, in this order
COMPUTED_COLUMNS = ("length", "policy")  # worked out here, so a column of the data with such a name is renamed
LENGTH_SLICES = ("winner much shorter", "winner shorter", "similar", "winner longer", "winner much longer")
LENGTH_RATIO_EDGES = (1 / 2, 1 / 1.1, 1.1, 2)  # between those slices: the winner's length over the loser's
ID_COLUMN = re.compile(r"(^|[\W_])(id|idx|index)$", re.IGNORECASE)

Value = str | float
VoteIndices = dict[int, set[int]]  # for the index of each pair in a slice, the indices of its votes that are in it


@dataclass(frozen=True)
class Slice:
    """What is measured on one slice of the votes."""

    accuracy: Estimate
    longer_wins: float  # the share of its pairs whose winner is the longer answer
    agreement: float | None  # of its votes with other voters' on the same pairs


Slices = dict[str, dict[str, Slice]]  # by column, then by value


class _Cell(NamedTuple):
    """The value that one vote has in a column."""

    value: Value
    pair_index: int
    vote_index: int


def slice_pairs(pairs: Sequence[ScoredPair]) -> Slices:
    """Measure the judge on each value of each column, leaving out columns of ids and free text.

    A slice holds votes, not pairs: an annotator's slice is measured against that annotator's votes alone.
    """
    cells_by_column: defaultdict[str, list[_Cell]] = defaultdict(list)
    for pair_index, pair in enumerate(pairs):
        for vote_index, (vote, _) in enumerate(pair.votes):
            for column, value in _columns_of(pair, vote):
                cells_by_column[column].append(_Cell(value, pair_index, vote_index))

    standard = [name for name in STANDARD_COLUMNS if name in cells_by_column]
    others = [name for name in cells_by_column if name not in STANDARD_COLUMNS and not ID_COLUMN.search(name)]
    slices: Slices = {}
    for column in standard + sorted(others):
        measured = _slice_column(pairs, column, cells_by_column[column])
        if measured:
            slices[column] = measured
    return slices


def _columns_of(pair: ScoredPair, vote: Vote) -> Iterator[tuple[str, Value]]:
    """Yield each column and value under which a vote on a pair counts. `policy` comes twice if two models answered."""
    columns = {
        "source": vote.source,
        "annotator": vote.voter,
        "criterion": vote.criterion,
        **pair.comparison.extra,
        **(vote.extra or {}),
    }
    for name, value in columns.items():
        column = f"{name} (column)" if name in COMPUTED_COLUMNS else name
        if isinstance(value, bool):
            yield column, str(value).lower()
        elif can_name_a_slice(value):
            yield column, value

    for model in {response.model for response in pair.responses} - {None}:
        yield "policy", str(model)

    if pair.has_winner:
        yield "length", _length_slice(pair.responses[pair.winner], pair.responses[pair.loser])


def _length_slice(winner: Response, loser: Response) -> str:
    ratio = (winner.length + 1) / (loser.length + 1)  # one is added so that an empty answer has a ratio too
    return LENGTH_SLICES[np.searchsorted(LENGTH_RATIO_EDGES, ratio)]


def _agreement_by_length(pairs: Sequence[ScoredPair], name: str) -> float | None:
    """The agreement of the votes whose own winner falls in this slice of length.

    The slice's pairs would not do: one on which the voters are split has no winner, and so is in no slice.
    """
    votes_by_pair = []
    for pair in pairs:
        first, second = pair.responses
        slice_by_side = {1: _length_slice(first, second), -1: _length_slice(second, first)}
        votes = [(vote, point) for vote, point in pair.votes if slice_by_side.get(int(sign(point - 0.5))) == name]
        votes_by_pair.append((pair, votes))
    return agreement(votes_by_pair)


def can_name_a_slice(value: object) -> bool:
    """Return whether a value is a short text or a finite number."""
    if isinstance(value, str):
        return 0 < len(value) <= MAX_VALUE_LENGTH
    return isinstance(value, int | float) and bool(np.isfinite(float(value)))


def _slice_column(pairs: Sequence[ScoredPair], column: str, cells: Sequence[_Cell]) -> dict[str, Slice]:
    """Measure the slices of one column, and return them by name. Empty if the column holds ids or free text."""
    groups: defaultdict[str, VoteIndices] = defaultdict(lambda: defaultdict(set))
    for name, cell in zip(slice_names([cell.value for cell in cells]), cells, strict=True):
        groups[name][cell.pair_index].add(cell.vote_index)
    is_free_text = column not in STANDARD_COLUMNS and len(groups) > max(MAX_DISTINCT_NUMBERS, len(pairs) / 3)
    if is_free_text:
        return {}

    largest_first = sorted(groups, key=lambda name: -len(groups[name]))
    names = largest_first[:MAX_SLICES_PER_COLUMN]
    names.sort(key=LENGTH_SLICES.index if column == "length" else str.casefold)
    slices = {}
    for name in names:
        measured = _measure_slice(pairs, groups[name])
        if measured and column == "length":
            measured = replace(measured, agreement=_agreement_by_length(pairs, name))
        if measured:
            slices[name] = measured
    return slices


def slice_names(values: Sequence[Value]) -> list[str]:
    """Return the name of each value's slice: the value itself or, among many different numbers, its quarter."""
    numbers = [float(value) for value in values if not isinstance(value, str)]
    if len(numbers) < len(values) or len(set(numbers)) <= MAX_DISTINCT_NUMBERS:
        return [value if isinstance(value, str) else f"{value:.12g}" for value in values]
    edges = np.quantile(numbers, [0, 0.25, 0.5, 0.75, 1])
    quarters = np.searchsorted(edges[1:-1], numbers)
    return [f"Q{quarter + 1}: {edges[quarter]:.4g} to {edges[quarter + 1]:.4g}" for quarter in quarters]


def _measure_slice(pairs: Sequence[ScoredPair], chosen: Mapping[int, set[int]]) -> Slice | None:
    """Measure the judge against the chosen votes alone. None if they give no pair a winner."""
    votes_by_pair = []
    decided = []
    for pair_index, vote_indices in chosen.items():
        pair = pairs[pair_index]
        votes = [pair.votes[index] for index in sorted(vote_indices)]
        votes_by_pair.append((pair, votes))
        outcome = replace(pair, votes=votes).outcome()
        if outcome.share > 0.5:
            decided.append(outcome)
    if not decided:
        return None
    longer_wins = fmean(outcome.length_lead > 0 for outcome in decided)
    return Slice(accuracy_of(decided), longer_wins, agreement(votes_by_pair))


def agreement(votes_by_pair: Sequence[tuple[ScoredPair, Sequence[tuple[Vote, float]]]]) -> float | None:
    """Return how often the given votes name the winner that another voter names, on the same pair and criterion.

    Each item is a pair and some of its votes, each with its point. Ties are left out. Returns None if no vote has
    another voter's to be compared with.
    """
    agreed = 0
    disagreed = 0
    for pair, votes in votes_by_pair:
        if len(pair.votes) < 2:
            continue
        by_anyone = Counter((vote.criterion, sign(point - 0.5)) for vote, point in pair.votes)
        by_voter: Counter[tuple[str | None, str | None, float]] = Counter()
        by_voter.update((vote.voter, vote.criterion, sign(point - 0.5)) for vote, point in pair.votes if vote.voter)
        for vote, point in votes:
            side = sign(point - 0.5)
            if side == 0:
                continue
            # Voters are not compared with themselves. An anonymous vote can only be told apart from itself.
            same_by_this_voter = by_voter[vote.voter, vote.criterion, side] if vote.voter else 1
            opposite_by_this_voter = by_voter[vote.voter, vote.criterion, -side]
            agreed += by_anyone[vote.criterion, side] - same_by_this_voter
            disagreed += by_anyone[vote.criterion, -side] - opposite_by_this_voter
    compared = agreed + disagreed
    return agreed / compared if compared else None
