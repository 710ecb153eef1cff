"""Comparing a file's votes with those that it had before: which are corrected, and which are deleted.

A rolling export, such as one of the last 30 days, also loses rows, and those votes still stand. Only the user knows
which kind a file is, so where it could be either, they are asked.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePath

from rlhf_core.data.settings import DroppedRows
from rlhf_core.data.votes.identity import Held, may_be_the_same
from rlhf_core.errors import InputError

MANY_ROWS = 10  # to lose so many from a file's end, or while it gains others, may be to roll
_TIME = re.compile(r"\d{4}-\d\d-\d\d.*|1\d{9}(\d{3})?(\.\d+)?")  # ISO 8601 or Unix time, each of which sorts as text


@dataclass(frozen=True)
class FileChanges:
    """What has become of a file's earlier votes."""

    unchanged: set[Held]  # of the votes that it has now
    corrected: list[Held]  # this and the next are of the votes that it had
    deleted: list[Held]
    kept: int = 0  # votes that it has lost, and which still count


def find_changes(before: Sequence[Held], now: Sequence[Held], address: str, dropped: DroppedRows | None) -> FileChanges:
    """Compare two readings of the source at `address`. `dropped` is what the user has said of rows that it loses."""
    same = _pair_off(before, now, lambda held: [(held.voter, held.vote.criterion, frozenset(held.verdicts))])
    same |= _pair_off(*_unpaired(before, now, same), lambda held: [frozenset(held.verdicts)], may_be_the_same)
    missing, new = _unpaired(before, now, same)
    corrected = _pair_off(missing, new, lambda held: [verdict.subject for verdict in held.verdicts], _may_correct)
    deleted, added = _unpaired(missing, new, corrected)

    may_be_newest_first = len(deleted) >= MANY_ROWS or (bool(added) and now[0] is added[0])
    oldest = _missing_at_an_end(before, missing, either_end=may_be_newest_first) | _missing_and_earliest(
        before, missing
    )
    if oldest.isdisjoint(deleted):
        oldest = set()
    is_traded = min(len(deleted), 2 * len(added)) >= MANY_ROWS
    may_be_rolling = is_traded or 2 * len(oldest.intersection(deleted)) >= len(deleted) > 0
    if dropped is None and may_be_rolling:
        raise _question(address, len(deleted), len(before))
    if dropped == "keep":
        # Among the rows that have rolled off, another verdict with no name is somebody else's.
        replaced = [held for held in corrected if held.voter or held not in oldest]
        return FileChanges(set(same.values()), replaced, [], len(missing) - len(replaced))
    return FileChanges(set(same.values()), list(corrected), deleted)


def _pair_off(
    before: Iterable[Held],
    now: Iterable[Held],
    keys: Callable[[Held], Sequence[Hashable]],
    fits: Callable[[Held, Held], bool] = lambda new, old: True,
) -> dict[Held, Held]:
    """For each earlier vote, a present one that shares a key with it and fits it. Each is used once, latest first."""
    waiting: defaultdict[Hashable, list[Held]] = defaultdict(list)
    for old in before:
        for key in keys(old):
            waiting[key].append(old)
    pairs: dict[Held, Held] = {}
    for new in now:
        candidates = (old for key in keys(new) for old in reversed(waiting.get(key, ())))
        match = next((old for old in candidates if old not in pairs and fits(new, old)), None)
        if match:
            pairs[match] = new
    return pairs


def _unpaired(before: Iterable[Held], now: Iterable[Held], pairs: dict[Held, Held]) -> tuple[list[Held], list[Held]]:
    paired = {*pairs, *pairs.values()}
    return [held for held in before if held not in paired], [held for held in now if held not in paired]


def _may_correct(new: Held, old: Held) -> bool:
    return may_be_the_same(new, old) or may_be_the_same(old, new)


def _missing_and_earliest(before: Sequence[Held], missing: Sequence[Held]) -> set[Held]:
    """The missing votes that, by a column of dates, are no newer than any vote that is left."""
    times = {held: _time_of(held) for held in before}
    left = {times[held] for held in times.keys() - set(missing)} - {""}
    if not left or len(set(times.values())) == 1:
        return set()
    earliest = min(left)
    return {held for held in missing if "" < times[held] <= earliest}


def _time_of(held: Held) -> str:
    """The first date among the other columns of a vote's row, or an empty text."""
    values = map(str, {**held.comparison.extra, **(held.vote.extra or {})}.values())
    return next(filter(_TIME.fullmatch, values), "")


def _missing_at_an_end(before: Sequence[Held], missing: Sequence[Held], *, either_end: bool) -> set[Held]:
    """The missing votes in each file's first rows and, with `either_end`, in its last rows.

    Votes on the same answers stand together, at the place of the first. Ratings follow the pairs, so are a list apart.
    """
    lists: defaultdict[Hashable, dict[int, list[Held]]] = defaultdict(dict)
    is_missing = set(missing).__contains__
    for held in before:
        by_comparison = lists[held.vote.source, held.vote.good is None]
        by_comparison.setdefault(id(held.comparison), []).extend(filter(is_missing, [held]))
    oldest: set[Held] = set()
    for by_comparison in lists.values():
        oldest.update(*takewhile(bool, by_comparison.values()))
        if either_end:
            oldest.update(*takewhile(bool, reversed(by_comparison.values())))
    return oldest


def _question(address: str, lost: int, total: int) -> InputError:
    name = PurePath(address.partition("#")[0]).name
    return InputError(
        f"{address} has lost {lost:,} of its {total:,} votes, which may be its oldest. Nothing has been changed. If it "
        f"is a rolling export and they still count, add `dropped_rows: {{{name}: keep}}` under `preferences`. If you "
        f"deleted them on purpose, write `delete` for `keep`. As a flag, it is "
        f"`--set 'preferences.dropped_rows={{{name}: keep}}'`."
    )
