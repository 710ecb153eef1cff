"""Which feedback in a log counts, and what it says: good or bad, or a correction.

By default that is people's feedback alone. Each person has one verdict on a reply, and nobody can outvote the rest.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from rlhf_core.data.layouts.fields import parse_number
from rlhf_core.data.layouts.scored import GOOD_FROM_HINT
from rlhf_core.data.layouts.thumbs import parse_thumb
from rlhf_core.data.logs.records import Feedback, Trace
from rlhf_core.data.records import name_key
from rlhf_core.data.rows import BadRow, Reading, Skipped, column_key
from rlhf_core.errors import InputError

FEWEST_OTHERS = 3  # with fewer other voters, there is no "rest" that one could outvote
# These are looked for at the start of each word of a feedback's name.
_FAULT = re.compile(
    r"(?<![a-z])(halluc|toxic|unsafe|harmful|offensive|incorrect|inaccura|wrong|error|flag|report|dislike|(thumbs?)?down"
    r"|negative|bad|frustrat|complain|unhelpful|not_(help|use|good)|fail)"
)
_MERIT = re.compile(r"(?<![a-z])(like|(thumbs?)?up(?!d)|positive|quality|free|no_|non_|without|not_(?!help|use|good))")


@dataclass(frozen=True, slots=True)
class LoggedVerdict:
    """One voter's word on one reply."""

    trace: Trace
    feedback: Feedback
    voter: str  # the person or, if the log names nobody, the session or the trace
    good: bool | None  # None for a correction


def verdicts_in(
    traces: Sequence[Trace], name: str | None, good_from: float | None, reading: Reading[Any]
) -> list[LoggedVerdict]:
    """Return the verdicts that count, oldest first. `name` is the source's `feedback`."""
    given = [(trace, one) for trace in traces for one in trace.feedback]
    given.sort(key=lambda pair: pair[1].time or pair[0].time)
    ratings = _of_one_name([pair for pair in given if not pair[1].is_correction], name, reading)
    corrections = [(trace, one, None) for trace, one in given if one.is_correction and one.by_person]
    latest = {}
    for trace, one, good in [*_as_thumbs(ratings, good_from, reading), *corrections]:
        voter = one.voter or trace.user or f"session {trace.session or trace.id}"
        reply = trace.id if trace.reply is None else (trace.prompt, trace.reply)
        latest[name_key(voter), reply, one.is_correction] = LoggedVerdict(trace, one, voter, good)
    if repeats := len(ratings) + len(corrections) - len(latest):
        reading.note(f"{repeats:,} verdict(s) do not count, saying nothing or being replaced by the voter's later one.")
    return _within_fair_shares(list(latest.values()), reading)


def _of_one_name(
    given: list[tuple[Trace, Feedback]], name: str | None, reading: Reading[Any]
) -> list[tuple[Trace, Feedback]]:
    """Return the feedback of one name: people's or, if no person has given any of that name, the models'."""
    if not given:
        return []
    by_people = Counter(one.name for _, one in given if one.by_person)
    by_others = Counter(one.name for _, one in given if not one.by_person)
    known = f"People gave: {_listed(by_people)}. Models, code or unknown sources gave: {_listed(by_others)}."
    choose = "`--feedback NAME` (in a recipe, the source's `feedback`)"
    if name is None:
        if len(by_people) != 1 or _FAULT.search(column_key(next(iter(by_people)))):
            raise InputError(
                f"{reading.source}: say which feedback tells a good reply from a bad, with {choose}. {known}"
            )
        (name,) = by_people
    elif name not in by_people + by_others:
        raise InputError(f"{reading.source} has no feedback called '{name}'. {known}")
    chosen = [(trace, one) for trace, one in given if one.name == name and one.by_person == (name in by_people)]
    whose = "people" if name in by_people else "models, code or unknown sources"
    unused = f" {len(given) - len(chosen):,} other verdict(s) are not used." if len(chosen) < len(given) else ""
    reading.note(f"Feedback: '{name}', from {whose}.{unused}")
    return chosen


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name[:60]} ({count:,})" for name, count in counts.most_common(20)) or "none"


def _as_thumbs(
    given: list[tuple[Trace, Feedback]], good_from: float | None, reading: Reading[Any]
) -> Iterator[tuple[Trace, Feedback, bool]]:
    """Yield each verdict as good or bad, leaving out any that says neither."""
    if not given:
        return
    name = given[0][1].name
    numbers = [_number(one.value) for _, one in given]
    scale = {number for number in numbers if number is not None}
    words = column_key(name)
    if good_from is None and scale and (not scale <= {-1, 0, 1} or {"star", "stars"} & set(words.split("_"))):
        raise InputError(f"{reading.source}: '{name}' runs from {min(scale):g} to {max(scale):g}, so {GOOD_FROM_HINT}.")
    is_a_fault = bool(_FAULT.search(words) and not _MERIT.search(words))  # unlike `no_errors` or `like_dislike`
    if is_a_fault:
        reading.note(f"'{name}' names a fault, so a reply that has it, or a high score in it, is bad.")
    for (trace, one), number in zip(given, numbers, strict=True):
        if number is None:
            good = parse_thumb(one.value)
        elif good_from is not None:
            good = number >= good_from
        else:
            good = None if number == 0 and {-1, 1} <= scale else number > 0
        if good is None:
            reading.skipped.append(Skipped(f"trace {trace.id}", f"'{name}' is {one.value!r:.40}: neither good nor bad"))
        else:
            yield trace, one, good != (is_a_fault and _says_whether(one.value, number))


def _says_whether(value: Any, number: float | None) -> bool:
    """Whether a value says that a reply has what its name says. `down`, `pass` and -1 mean the same under any name."""
    return str(value).lower() in ("true", "false", "yes", "no") if number is None else number >= 0


def _number(value: Any) -> float | None:
    """A thumb is no number, so that it stays a thumb beside scores."""
    try:
        return None if str(value).lower() in ("true", "false") else parse_number(value, "the feedback")
    except BadRow:
        return None


def _within_fair_shares(verdicts: list[LoggedVerdict], reading: Reading[Any]) -> list[LoggedVerdict]:
    """Keep each voter's earliest verdicts, up to their share.

    That is ten times what the median voter gave, or a tenth of what all others gave if that is more. It is never
    more than all others gave together.
    """
    given = Counter(name_key(verdict.voter) for verdict in verdicts)
    if len(given) <= FEWEST_OTHERS:
        return verdicts
    usual = median(given.values())
    used: Counter[str] = Counter()
    kept = []
    for verdict in verdicts:
        voter = name_key(verdict.voter)
        others = len(verdicts) - given[voter]
        used[voter] += 1
        if used[voter] <= min(others, max(10 * usual, others / 10)):
            kept.append(verdict)
    if len(kept) < len(verdicts):
        ((busiest, count),) = given.most_common(1)
        reading.note(
            f"{len(verdicts) - len(kept):,} verdict(s) are left out, so that nobody outvotes the rest: {busiest} gave "
            f"{count:,}. To use all of one reviewer's, list the source again with `where: {{voter: NAME}}`."
        )
    return kept
