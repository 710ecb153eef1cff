"""One row, read by role."""

import ast
import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rlhf_core.data.conversations import parse_answers, parse_messages, parse_prompt, parse_text
from rlhf_core.data.layouts.columns import Columns
from rlhf_core.data.records import Comparison, Message, Prompt, Response, Row, Vote, as_messages
from rlhf_core.data.rows import BadRow, TableRow, plain_values
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.data.tables import OTHER_COLUMNS

MAX_RESPONSES = 256


def is_blank(value: object) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def decoded(value: Any) -> Any:
    """A list that is spelled out in JSON or as Python prints it; anything else as it is."""
    if isinstance(value, str) and value.lstrip()[:1] == "[":
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def parse_list(value: Any, what: str) -> list[Any]:
    if not isinstance(found := decoded(value), list):
        raise BadRow(f"{what} is {'missing' if value is None else 'not a list'}")
    return found


def parse_number(value: Any, what: str) -> float | None:
    if is_blank(value):
        return None
    text = str(value).strip().lower().replace("\N{MINUS SIGN}", "-")
    try:
        number = {"true": 1.0, "false": 0.0}[text] if text in ("true", "false") else float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    # 1,234 may be a thousand or one.
    if not math.isfinite(number) or ("," in text and len(text.rpartition(",")[2]) == 3 and text[:2] != "0,"):
        raise BadRow(f"{what} is {value!r:.40}, which is not plainly a number")
    return number


class Fields:
    """Columns that no layout takes become the comparison's extra columns."""

    def __init__(self, row: Row, columns: Columns, settings: PreferenceSource, note: Callable[[str], None]) -> None:
        self.row, self.columns, self.settings, self.note = row, columns, settings, note
        self._taken: set[str] = set()

    def take(self, column: str | None) -> Any:
        if column is None:
            return None
        self._taken.add(column)
        return self.row[column]

    def get(self, role: str) -> Any:
        return self.take(self.columns.roles.get(role))

    def label(self, value: Any) -> str | None:
        return None if is_blank(value) else parse_text(value, "a label").strip()

    def content(self, value: Any) -> Any:
        """Text stays text, unless it is a table's cell that spells out a conversation."""
        if isinstance(self.row, TableRow) and value and value[:2] == "[{":
            found = decoded(value)
            if found is value:  # NumPy prints a list without commas
                found = decoded(value.replace("}\n {", "}, {"))
            if isinstance(found, list) and all(isinstance(m, dict) and {"role", "from"} & set(m) for m in found):
                return found
        return value

    def prompt(self) -> Prompt | None:
        """With what Alpaca's and similar layouts keep apart: `input`, `history` and `system`."""
        value = self._prompt_value()
        if is_blank(value) or value == []:
            return None
        prompt, roles = parse_prompt(value), self.columns.roles
        if "input" in roles and isinstance(prompt, str) and isinstance(more := self.row[roles["input"]], str):
            self.get("input")
            prompt = f"{prompt}\n{parse_text(more, 'the input')}" if more.strip() else prompt
        before: list[Message] = []
        history = [] if is_blank(history := decoded(self.get("history"))) else history
        if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise BadRow("its history is not a list of question and answer pairs")
        for asked, answered in history:
            before += [
                Message("user", parse_text(asked, "a turn")),
                Message("assistant", parse_text(answered, "a turn")),
            ]
        return self.with_system((*before, *as_messages(prompt)) if before else prompt)

    def _prompt_value(self) -> Any:
        if len(self.columns.prompts) > 1:
            parts = [self.take(column) for column in self.columns.prompts]
            return "\n\n".join(parse_text(part, "the prompt") for part in parts if not is_blank(part))
        value = self.content(self.get("prompt"))
        if isinstance(value, str) and len(rivals := self.columns.rivals.get("prompt", [])) > 1:
            texts = {name: text for name in rivals if isinstance(text := self.row[name], str) and text.strip()}
            if any(text not in value for text in texts.values()):
                self.columns.require_clear("prompt", rivals)
        return value

    def with_system(self, prompt: Prompt) -> Prompt:
        if is_blank(system := self.get("system")) or as_messages(prompt)[0].role == "system":
            return prompt
        return (Message("system", parse_text(system, "the system message")), *as_messages(prompt))

    def _opened(self, values: list[Any]) -> list[Any]:
        """A prompt may end with the start of the assistant's reply, which each answer then carries on."""
        given = self.content(self.row[self.columns.roles["prompt"]]) if "prompt" in self.columns else None
        if not isinstance(given, list) or not given or not all(isinstance(value, str) for value in values):
            return values
        last = parse_messages(given[-1:])[0]
        return (
            [last.content + value for value in values]
            if last.role == "assistant" and last.content not in values
            else values
        )

    def answers(self, values: Sequence[Any], models: Sequence[Any] = ()) -> tuple[Prompt, tuple[Response, ...]]:
        if not 2 <= len(values) <= MAX_RESPONSES:
            raise BadRow(f"it has {len(values)} answer(s), and a comparison takes 2 to {MAX_RESPONSES}")
        if all(map(is_blank, values)):
            raise BadRow("all its answers are empty")
        values = self._opened([self.content(value) for value in values])
        turn = None
        if "turn" in self.columns and isinstance(values[0], list) and len(values[0]) > 1:
            turn = parse_number(self.row[self.columns.roles["turn"]], "its turn")
        prompt, responses = parse_answers(self.prompt(), values, None if turn is None else int(turn))
        if any(models):
            responses = [replace(r, model=self.label(model)) for r, model in zip(responses, models, strict=True)]
        return self.with_system(prompt), tuple(responses)

    def vote(self, ranks: Sequence[int | None], *, voter: str | None = None, in_order: bool = False) -> Vote:
        """`in_order`: the row lists the answers as the voter saw them, and not sorted by the verdict."""
        if sum(rank is not None for rank in ranks) < 2:
            raise BadRow("it places fewer than two answers")
        kind = self.label(self.get("voter_kind"))
        try:
            column = self.columns.roles.get("strength")
            strength = parse_number(self.row[column], "strength") if column else None
            self.take(column)
        except BadRow:
            strength = None  # a word, such as "slightly": it stays an extra column
        return Vote(
            tuple(ranks),
            "person" if kind == "person" else "model" if kind == "model" else self.settings.voters,
            voter or self._text("annotator"),
            strength,
            self._text("criterion"),
            self._text("reason"),
            tuple(range(len(ranks))) if in_order else None,
            self.settings.source.rpartition("/")[2],
        )

    def _text(self, role: str) -> str | None:
        column = self.columns.roles.get(role)
        return None if column is None or isinstance(self.row[column], list | dict) else self.label(self.take(column))

    def extra(self, more: Row | None = None) -> Row:
        rest = {name: value for name, value in self.row.items() if name not in self._taken}
        if isinstance(self.row, TableRow) and OTHER_COLUMNS in rest:
            with suppress(ValueError, TypeError, RecursionError):
                rest = dict(json.loads(rest[OTHER_COLUMNS] or "{}")) | rest
                del rest[OTHER_COLUMNS]
        return plain_values(rest | dict(more or {}))

    @property
    def used(self) -> list[str]:
        return [name for name in self.row if name in self._taken]

    def comparison(self, answers: tuple[Prompt, tuple[Response, ...]], *votes: Vote) -> Comparison:
        return Comparison(*answers, votes, self.extra())
