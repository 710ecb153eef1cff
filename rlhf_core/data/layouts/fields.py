"""Reads one row of a preference file by role. The layouts build their comparisons from these pieces."""

import ast
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlhf_core.data.formats.tables import OTHER_COLUMNS
from rlhf_core.data.layouts.columns import Columns, mapping_hint
from rlhf_core.data.layouts.conversations import parse_answers, parse_prompt, with_system_message
from rlhf_core.data.layouts.messages import parse_messages
from rlhf_core.data.layouts.prompt_parts import with_context, with_input
from rlhf_core.data.records import Comparison, Message, Prompt, Response, Row, Vote, VoterKind, as_messages
from rlhf_core.data.rows import BadRow, BadSource, TableRow, column_key, parse_text, plain_values
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.data.tools import tool_definitions, with_tools

MAX_RESPONSES = 256
_A_FEW_WORDS = re.compile(r"[\w./:+()-]*[\w)](?: [\w./:+()-]*[\w)]){0,2}", re.ASCII)  # with no full stop
_MODEL_NAME = re.compile(r"[\w./:+-]{2,}\w|\w+ (?:\w|v?[\d.]+)", re.ASCII)
_BOOLEANS = {"true": 1.0, "false": 0.0}
_VOTER_KINDS: dict[str | None, VoterKind] = {"person": "person", "model": "model"}


def is_blank(value: object) -> bool:
    """Return whether a value is None, NaN, or text with nothing but white space."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value


def decode_list(value: Any) -> Any:
    """Return the list that a text spells out, in JSON or as Python prints it. Any other value comes back as it is."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def parse_list(value: Any, what: str) -> list[Any]:
    """Return a list, which may be spelled out as text, or raise `BadRow`. `what` names the value in the message."""
    items = decode_list(value)
    if not isinstance(items, list):
        raise BadRow(f"{what} is {'missing' if value is None else 'not a list'}")
    return items


def parse_number(value: Any, what: str) -> float | None:
    """Return a cell's number, or None if it is blank. A decimal comma, `true` and `false` are understood."""
    if is_blank(value):
        return None
    text = str(value).strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    # 1,234 may be about a thousand or about one.
    may_be_thousands = "," in text and len(text.rpartition(",")[2]) == 3 and not text.startswith("0,")
    if not math.isfinite(number) or may_be_thousands:
        raise BadRow(f"{what} is {value!r:.40}, which is not plainly a number")
    return number


def parse_label(value: Any) -> str | None:
    """Return a short text, such as a model's or an annotator's name, without outer spaces; None if it is blank."""
    return None if is_blank(value) else parse_text(value, "a label").strip()


@dataclass(frozen=True, slots=True)
class ParsedAnswers:
    """A prompt and the responses that a row compares."""

    prompt: Prompt
    responses: tuple[Response, ...]


class Fields:
    """One row, with the roles of its columns.

    It remembers which columns have been read through `take` and `get`. The rest become the comparison's extra columns.
    """

    def __init__(
        self, row: Row, columns: Columns, settings: PreferenceSource, note: Callable[[str], None], file: str
    ) -> None:
        self.file = file  # what its votes give as their source
        self.row = row
        self.columns = columns
        self.settings = settings
        self.note = note
        self._taken: set[str] = set()

    def take(self, column: str | None) -> Any:
        """Return a column's value and mark the column as used. No column gives None."""
        if column is None:
            return None
        self._taken.add(column)
        return self.row[column]

    def get(self, role: str) -> Any:
        """Return the value of the column that plays a role, if one does, and mark the column as used."""
        return self.take(self.columns.roles.get(role))

    def peek(self, role: str) -> Any:
        """Return the value of the column that plays a role, if one does, without marking the column as used."""
        column = self.columns.roles.get(role)
        return None if column is None else self.row[column]

    @property
    def used_columns(self) -> list[str]:
        """The columns that have been read so far, in the row's order."""
        return [name for name in self.row if name in self._taken]

    def decode_conversation(self, value: Any) -> Any:
        """Return the list of messages that a table's cell spells out. Any other value comes back as it is."""
        if not (isinstance(self.row, TableRow) and isinstance(value, str) and value.startswith("[{")):
            return value
        messages = decode_list(value)
        if messages is value:  # NumPy prints a list without commas
            messages = decode_list(value.replace("}\n {", "}, {"))
        if isinstance(messages, list) and all(_is_message(message) for message in messages):
            return messages
        return value

    def prompt(self) -> Prompt | None:
        """Return the row's prompt, or None if it has none.

        The parts that a row may keep apart are joined to it: `input`, `context`, `history`, `system` and `tools`.
        """
        value = self._prompt_value()
        if is_blank(value) or value == []:
            value = self.settings.prompt
        if isinstance(self.peek("input"), str) and value is None:
            prompt = None if is_blank(self.peek("input")) else parse_prompt(self.get("input"))
        elif isinstance(self.peek("input"), str) and isinstance(value, str):
            prompt = with_input(parse_prompt(value), self.get("input"))
        else:
            prompt = None if value is None else parse_prompt(value)
        if prompt is None:
            return None
        prompt = with_context(prompt, self.peek("context"))
        history = self._history()
        if history:
            prompt = (*history, *as_messages(prompt))
        return self.with_system_and_tools(prompt)

    def _prompt_value(self) -> Any:
        """Return what the prompt's column holds, or the joined text of the columns that the user mapped to it."""
        if len(self.columns.prompts) > 1:
            parts = [self.take(column) for column in self.columns.prompts]
            return "\n\n".join(parse_text(part, "the prompt") for part in parts if not is_blank(part))
        value = self.decode_conversation(self.get("prompt"))
        if isinstance(value, dict) and not {"role", "from", "messages"} & set(map(column_key, value)):
            column = self.columns.roles["prompt"]
            paths = ", ".join(f"{column}.{name}" for name in value)[:200]
            raise BadRow(f"'{column}' is an object. Name its field with `--column prompt=PATH`, one of {paths}")
        rivals = self.columns.rivals.get("prompt", [])
        if isinstance(value, str) and len(rivals) > 1:
            # A second column, such as `question`, is harmless only if the prompt already holds its text.
            for column in rivals:
                text = self.row[column]
                if isinstance(text, str) and text.strip() and text not in value:
                    self.columns.require_unambiguous("prompt")
        return value

    def _history(self) -> list[Message]:
        """Return the earlier turns in the `history` column, which is a list of [question, answer] pairs."""
        history = decode_list(self.get("history"))
        if is_blank(history):
            return []
        if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise BadRow("its history is not a list of question and answer pairs")
        messages = []
        for question, answer in history:
            messages.append(Message("user", parse_text(question, "a turn")))
            messages.append(Message("assistant", parse_text(answer, "a turn")))
        return messages

    def with_system_and_tools(self, prompt: Prompt) -> Prompt:
        """Return the prompt with the `system` and `tools` columns as its first messages, unless it has its own."""
        system = self.get("system")
        self._require_no_model_name(system)
        if not is_blank(system) and as_messages(prompt)[0].role != "system":
            prompt = with_system_message(prompt, parse_text(system, "the system message"))
        definitions = tool_definitions(decode_list(self.peek("tools")))
        if definitions:
            self.get("tools")
        return with_tools(prompt, definitions)

    def _require_no_model_name(self, system: Any) -> None:
        """Raise `BadSource` if a column that is just called `system` may name the system that wrote the answer."""
        column = self.columns.roles.get("system", "")
        if column_key(column) != "system" or "system" in self.settings.columns or not isinstance(system, str):
            return
        pattern = _A_FEW_WORDS if "response" in self.columns else _MODEL_NAME
        if pattern.fullmatch(system.strip()):
            raise BadSource(
                f"'{column}' is {system!r}, which may be a model's name or a system prompt. Is it a name? "
                f"{mapping_hint('model', column)} For a system prompt, it is `--column 'system={column}'`."
            )

    def answers(self, values: Sequence[Any], models: Sequence[Any] = ()) -> ParsedAnswers:
        """Return the prompt and responses, given the values of the answers' cells and any names of their models."""
        if not 2 <= len(values) <= MAX_RESPONSES:
            raise BadRow(f"it has {len(values)} answer(s), and a comparison takes 2 to {MAX_RESPONSES}")
        if all(map(is_blank, values)):
            raise BadRow("all its answers are empty")
        values = self._with_prefill([self.decode_conversation(value) for value in values])
        turn = self._judged_turn(values[0])
        prompt, responses = parse_answers(self.prompt(), values, turn)
        if any(models):
            named = zip(responses, models, strict=True)
            responses = [replace(response, model=parse_label(model)) for response, model in named]
        return ParsedAnswers(self.with_system_and_tools(prompt), tuple(responses))

    def _with_prefill(self, values: list[Any]) -> list[Any]:
        """Return the answers in full where the prompt ends with the start of a reply, which each answer carries on."""
        messages = self.decode_conversation(self.peek("prompt"))
        if not isinstance(messages, list) or not messages or not all(isinstance(value, str) for value in values):
            return values
        last = parse_messages(messages[-1:])[-1]
        if last.role != "assistant" or last.content in values:
            return values
        return [last.content + value for value in values]

    def _judged_turn(self, first_answer: Any) -> int | None:
        """Return which reply is judged, counting from 1, if the answers are conversations and the row says."""
        if not isinstance(first_answer, list) or len(first_answer) < 2:
            return None
        turn = parse_number(self.peek("turn"), "its turn")
        return None if turn is None else int(turn)

    def vote(self, ranks: Sequence[int | None], *, voter: str | None = None, in_order: bool = False) -> Vote:
        """Return a vote with these ranks, and with the row's annotator, strength, criterion and reason.

        `in_order` says that the row lists the answers as the voter saw them, and not sorted by the verdict.
        """
        if sum(rank is not None for rank in ranks) < 2:
            raise BadRow("it places fewer than two answers")
        stated_kind = parse_label(self.get("voter_kind"))
        return Vote(
            ranks=tuple(ranks),
            voter_kind=_VOTER_KINDS.get(stated_kind, self.settings.voters),
            voter=voter or self._label("annotator"),
            strength=self._strength(),
            criterion=self._label("criterion"),
            reason=self._label("reason"),
            shown=tuple(range(len(ranks))) if in_order else None,
            source=self.file,
            confidence=parse_number(self.get("confidence"), "the winner's confidence"),
        )

    def _strength(self) -> float | None:
        try:
            strength = parse_number(self.peek("strength"), "strength")
        except BadRow:
            return None  # a word, such as "slightly": it stays an extra column
        self.get("strength")
        return strength

    def _label(self, role: str) -> str | None:
        """Return the text of the column that plays a role. A list or an object there stays an extra column."""
        if isinstance(self.peek(role), list | dict):
            return None
        return parse_label(self.get(role))

    def extra(self, more: Row | None = None) -> Row:
        """Return the columns that have not been used, along with `more`."""
        unused = {name: value for name, value in self.row.items() if name not in self._taken}
        if isinstance(self.row, TableRow) and OTHER_COLUMNS in unused:
            unused = _unpack_other_columns(unused)
        return plain_values(unused | dict(more or {}))

    def comparison(self, answers: ParsedAnswers, *votes: Vote) -> Comparison:
        """Return the row's comparison. Call it last, since the columns that are still unused become its extra ones."""
        return Comparison(answers.prompt, answers.responses, votes, self.extra())


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _unpack_other_columns(columns: dict[str, Any]) -> dict[str, Any]:
    """Replace `other_columns`, in which our own tables of votes pack the extra columns, by what it holds."""
    packed = columns[OTHER_COLUMNS] or {}
    try:
        unpacked = dict(json.loads(packed) if isinstance(packed, str) else packed)
    except (ValueError, TypeError, RecursionError):
        return columns  # someone else's column of the same name
    merged = unpacked | columns
    del merged[OTHER_COLUMNS]
    return merged
