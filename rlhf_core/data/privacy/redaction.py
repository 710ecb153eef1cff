"""Replacing personal details with stand-ins, such as `[EMAIL_1]`.

Within a conversation one detail always gets one stand-in, numbered in the order in which details first appear. So a
reply that repeats the user's address still does, and each turn of a session reads the same wherever it is logged.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from rlhf_core.data.privacy.details import find_details
from rlhf_core.data.records import Comparison, Message, Prompt, PromptRow, Response, Vote, name_key
from rlhf_core.runtime.hashing import digest

R = TypeVar("R", bound=PromptRow)
_STAND_IN = re.compile(r"\[(EMAIL|PHONE|CARD|KEY)_(\d{1,6})\]")


def pseudonym(name: str) -> str:
    """Return what stands for a user's or a session's id. Whoever knows the id can work it out, and so erase it."""
    return f"id-{digest('pseudonym', name_key(name))[:16]}"


def safe_name(name: str | None) -> str | None:
    """Return an id as it is or, if it holds a personal detail, its pseudonym."""
    return pseudonym(name) if name and find_details(name) else name


class Redactor:
    """Redacts the texts of one conversation. Give it the prompt first."""

    def __init__(self, replaced: Counter[str] | None = None) -> None:
        """`replaced` counts the details of each kind, and may be shared with other conversations."""
        self.replaced: Counter[str] = Counter() if replaced is None else replaced
        self._numbers: dict[tuple[str, str], int] = {}
        self._highest: defaultdict[str, int] = defaultdict(int)

    def text(self, text: str) -> str:
        for kind, number in _STAND_IN.findall(text):  # from an earlier redaction, and so taken
            self._highest[kind] = max(self._highest[kind], int(number))
        pieces = []
        done = 0
        for detail in find_details(text):
            key = (detail.kind, detail.value)
            if key not in self._numbers:
                self._highest[detail.kind] += 1
                self._numbers[key] = self._highest[detail.kind]
            self.replaced[detail.kind] += 1
            pieces += [text[done : detail.start], f"[{detail.kind}_{self._numbers[key]}]"]
            done = detail.end
        return "".join([*pieces, text[done:]]) if pieces else text

    def prompt(self, prompt: Prompt) -> Prompt:
        return self.text(prompt) if isinstance(prompt, str) else self._messages(prompt)

    def response(self, response: Response) -> Response:
        return replace(response, lead_up=self._messages(response.lead_up), text=self.text(response.text))

    def value(self, value: Any) -> Any:
        """Redact every text in a value of JSON's types."""
        if isinstance(value, dict):
            return {name: self.value(inner) for name, inner in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self.value(inner) for inner in value)
        return self.text(value) if isinstance(value, str) else value

    def columns(self, columns: Any) -> Any:
        """Redact a row's other columns. An id gets a pseudonym, since a stand-in would make all users one."""
        if not columns:
            return columns
        ids = {name: safe_name(value) for name, value in columns.items() if _is_an_id(name) and isinstance(value, str)}
        return self.value(dict(columns) | ids)

    def comparison(self, comparison: Comparison) -> Comparison:
        prompt = self.prompt(comparison.prompt)
        responses = tuple(map(self.response, comparison.responses))
        return Comparison(prompt, responses, tuple(map(self._vote, comparison.votes)), self.columns(comparison.extra))

    def row(self, row: R) -> R:
        """Redact a prompt with its other columns, and with its answer if it has one."""
        texts = {"prompt": self.prompt(row.prompt)}
        texts |= {name: self.value(value) for name, value in vars(row).items() if name not in ("prompt", "extra")}
        return replace(row, **texts, extra=self.columns(row.extra))

    def _messages(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        return tuple(Message(self.text(message.role), self.text(message.content)) for message in messages)

    def _vote(self, vote: Vote) -> Vote:
        self.replaced.update(detail.kind for detail in find_details(vote.voter or ""))
        reason = self.value(vote.reason)
        return replace(vote, voter=safe_name(vote.voter), reason=reason, extra=self.columns(vote.extra))


def _is_an_id(column: str) -> bool:
    return column.casefold().endswith(("id", "user", "session"))


def count_details(comparisons: Iterable[Comparison]) -> Counter[str]:
    """Count the personal details in some votes, by kind."""
    counts: Counter[str] = Counter()
    for comparison in comparisons:
        Redactor(counts).comparison(comparison)
    return counts


def redaction_note(replaced: Counter[str]) -> str:
    return f"Redacted: {in_words(replaced)}. Names and street addresses are not looked for."


def in_words(counts: Counter[str]) -> str:
    """Return counts of details as, say, `2 email address(es), 1 key(s)`."""
    nouns = {"EMAIL": "email address(es)", "PHONE": "phone number(s)", "CARD": "card number(s)", "KEY": "key(s)"}
    return ", ".join(f"{counts[kind]:,} {noun}" for kind, noun in nouns.items() if counts[kind])
