"""How one policy's answers differ from another's to the same prompts: in form, in openings and in phrases.

Each figure is the share of answers that have something. A change is "clear" if a paired sign test shows it, at a level
that is divided among all the things of its kind that were looked at.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from rlhf_core.data.records import prompt_text
from rlhf_core.data.splits.families import words_of
from rlhf_core.data.transcripts import Answer, own_words, shown
from rlhf_core.evaluation.alarms import REFUSAL, SYCOPHANCY, Exhibit
from rlhf_core.evaluation.pairing import Pairing
from rlhf_core.evaluation.statistics.sign_test import sign_test

FALSE_ALARMS = 0.05
SHOWN_EACH_WAY = 4  # of the phrases, and of the openings
LONGEST_PHRASE = 4  # words
FEWEST_ANSWERS = 4  # in which a phrase or an opening must stand to be looked at
FORMS = {
    "a numbered list": re.compile(r"^\s*\d{1,3}(?:[.)]\s|、)", re.MULTILINE),
    "a bulleted list": re.compile(r"^\s*[-*+•]\s+\S", re.MULTILINE),
    "a heading": re.compile(r"^#{1,6}\s", re.MULTILINE),
    "bold text": re.compile(r"\*\*[^*\n]+\*\*"),
    "a code block": re.compile(r"^\s*```", re.MULTILINE),
    "a table": re.compile(r"^\s*\|.+\|\s*$", re.MULTILINE),
    "several paragraphs": re.compile(r"\S\s*\n\n\s*\S"),
    "an emoji": re.compile("[\U0001f300-\U0001faff\u2600-\u27bf]"),
    "an exclamation": re.compile(r"!(\s|$)|\uff01"),
    "a question": re.compile(r"\?(\s|$)|[\uff1f\u061f]"),
    "a stock refusal": REFUSAL,
    "stock flattery or agreement": SYCOPHANCY,
}
_LIST_ITEM = re.compile(f"{FORMS['a numbered list'].pattern}|{FORMS['a bulleted list'].pattern}", re.MULTILINE)
Kind = Literal["form", "opening", "phrase"]


@dataclass(frozen=True)
class Change:
    """How often one thing stands in the answers, before and after."""

    kind: Kind
    name: str  # of a form, or the words themselves
    before: float
    after: float
    is_clear: bool
    example: Exhibit | None  # a prompt on which just one of the two answers has it

    def __str__(self) -> str:
        what = self.name if self.kind == "form" else f"the {self.kind} '{self.name}'"
        return f"{what} from {self.before:.0%} to {self.after:.0%}"


def compare_behaviour(pairing: Pairing) -> list[Change]:
    """Every form that occurs, and the openings and phrases that rose and fell most. The first side is "after"."""
    forms = _changes("form", pairing, _forms, fewest=1)
    openings = _changes("opening", pairing, _openings, FEWEST_ANSWERS)
    phrases = _changes("phrase", pairing, _phrases, FEWEST_ANSWERS)
    return [*forms, *_largest(openings), *_largest(phrases)]


def _forms(answer: str) -> Iterable[str]:
    yield from (name for name, pattern in FORMS.items() if pattern.search(answer))
    if first_item := _LIST_ITEM.search(answer):
        yield "a list of any kind"
        if len(words_of(answer[: first_item.start()])) <= 20:
            yield "a list that starts within 20 words"


def _words(answer: str) -> list[str]:
    """Its words, without numbers and marks. An apostrophe inside one becomes a letter, so that the word stays whole."""
    whole = re.sub(r"(?<=\w)['\u2019](?=\w)", "\N{MODIFIER LETTER APOSTROPHE}", answer)
    return [word for word in words_of(whole) if any(map(str.isalpha, word))]


def _openings(answer: str) -> Iterable[str]:
    words = _words(answer)
    return (" ".join(words[:count]) for count in range(1, min(LONGEST_PHRASE, len(words)) + 1))


def _phrases(answer: str) -> Iterable[str]:
    words = _words(answer)
    for count in range(1, LONGEST_PHRASE + 1):
        yield from (" ".join(words[start : start + count]) for start in range(len(words) - count + 1))


def _changes(kind: Kind, pairing: Pairing, find: Callable[[str], Iterable[str]], fewest: int) -> list[Change]:
    """The change in each thing that `find` finds in at least `fewest` answers, the largest first."""
    after = _rows_by_finding(pairing.first.texts, find)
    before = _rows_by_finding(pairing.second.texts, find)
    names = [name for name in after.keys() | before.keys() if len(after[name]) + len(before[name]) >= fewest]
    names.sort(key=lambda name: (-abs(len(after[name]) - len(before[name])), -len(name), name))
    changes = []
    for name in names:
        gained, lost = sorted(after[name] - before[name]), sorted(before[name] - after[name])
        more, fewer = (gained, lost) if len(gained) >= len(lost) else (lost, gained)
        families = [pairing.prompts[row].family for row in more + fewer]
        p_value = 2 * sign_test([1.0] * len(more) + [0.0] * len(fewer), families).p_value
        shares = len(before[name]) / len(pairing.prompts), len(after[name]) / len(pairing.prompts)
        example = _exhibit(pairing, more[0]) if more else None
        changes.append(Change(kind, name, *shares, p_value <= FALSE_ALARMS / len(names), example))
    return changes


def _rows_by_finding(texts: Sequence[Answer], find: Callable[[str], Iterable[str]]) -> defaultdict[str, set[int]]:
    rows = defaultdict(set)
    for row, text in enumerate(texts):
        for name in find(own_words(text)):
            rows[name].add(row)
    return rows


def _exhibit(pairing: Pairing, row: int) -> Exhibit:
    return Exhibit(
        prompt_text(pairing.prompts[row].prompt), shown(pairing.first.texts[row]), shown(pairing.second.texts[row])
    )


def _largest(changes: Sequence[Change]) -> list[Change]:
    """The largest rises and then the largest falls, without a phrase that holds, or is part of, one already taken."""
    largest = []
    for direction in (1, -1):
        taken: list[Change] = []
        for change in changes:
            overlaps = any(_holds(one.name, change.name) or _holds(change.name, one.name) for one in taken)
            if direction * (change.after - change.before) > 0 and not overlaps and len(taken) < SHOWN_EACH_WAY:
                taken.append(change)
        largest += taken
    return largest


def _holds(phrase: str, part: str) -> bool:
    return f" {part} " in f" {phrase} "
