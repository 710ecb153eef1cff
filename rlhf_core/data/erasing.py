"""Taking some users' text out of stored data, and out of the tables and reports that quote it."""

import html
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rlhf_core.data import parquet
from rlhf_core.data.logs.copies import TRACES_FILE, read_copy, write_copy
from rlhf_core.data.logs.reading import without_users
from rlhf_core.data.privacy.screening import Users, columns_of, names_a_user
from rlhf_core.data.records import Prompt, Row, as_messages
from rlhf_core.data.splits.sides import Split
from rlhf_core.data.tools import TOOLS_ROLE

Turns = tuple[str, ...]  # a prompt without its system prompt and tools, which a round may add
ERASED = "[erased]"
START_LENGTH = 80  # a text is also known by its start, since its end may have been cut
SHORTEST_SIGN = 12  # a shorter text, such as "ok", says nothing of its writer, and would match everywhere
# In stored results, the fields that hold a prompt or an answer to it.
_TEXT_FIELDS = {
    "prompt",
    "response",
    "responses",
    "answers",
    "text",
    "before",
    "after",
    "winner",
    "loser",
    "lead_up",
    "content",
}
_VOTER = re.compile(r"(?<=>)[^<>]{1,200}(?= \((?:person|model|unknown)\))")  # as a report lists them
_TABLE_ROW = re.compile(r"<tr\b.*?</tr>", re.DOTALL)


def turns_of(prompt: Prompt) -> Turns:
    return tuple(message.content for message in as_messages(prompt) if message.role not in ("system", TOOLS_ROLE))


class Erasure:
    """What is to go. `study` every stored data set first, since what others have also written stays."""

    def __init__(self, users: Users) -> None:
        self.users = users
        self.prompts: set[Turns] = set()  # that they asked or voted on
        self._asked: set[Turns] = set()
        self._asked_by_others: set[Turns] = set()
        self._texts: set[str] = set()
        self._texts_of_others: set[str] = set()

    def study(self, folder: Path) -> None:
        """Note who wrote what in one stored data set."""
        for prompt, texts, is_theirs, voted in self._rows_in(folder):
            turns = turns_of(prompt)
            if voted or is_theirs:
                self.prompts.add(turns)
            if is_theirs is not None:
                (self._asked if is_theirs else self._asked_by_others).add(turns)
                whole = [message.content for message in as_messages(prompt)]
                (self._texts if is_theirs else self._texts_of_others).update(_signs_of([*whole, *texts]))

    def _rows_in(self, folder: Path) -> Iterator[tuple[Prompt, Iterable[str], bool | None, bool]]:
        """Yield each prompt, its answers, whether it is theirs or None if that is not said, and whether they voted."""
        if (folder / TRACES_FILE).exists():
            for trace in read_copy(folder / TRACES_FILE):
                if trace.prompt:
                    voted = any(one.voter in self.users for one in trace.feedback)
                    yield trace.prompt, [trace.reply or ""], trace.user in self.users, voted
        if (folder / parquet.COMPARISONS_FILE).exists():
            for one in parquet.read_comparisons(folder / parquet.COMPARISONS_FILE):
                for vote in one.votes:
                    texts = [*one.texts, *(turn.content for response in one.responses for turn in response.lead_up)]
                    yield one.prompt, texts, self._is_theirs(columns_of(one, vote)), vote.voter in self.users
        for row in _prompt_rows(folder):
            yield row.prompt, [getattr(row, "response", "")], self._is_theirs(row.extra), False

    def _is_theirs(self, columns: Row) -> bool | None:
        return self.users.wrote(columns) if names_a_user(columns) else None

    @cached_property
    def own_prompts(self) -> set[Turns]:
        """The prompts that nobody else has asked."""
        return self._asked - self._asked_by_others

    @cached_property
    def _signs(self) -> set[str]:
        return {sign for sign in self._texts - self._texts_of_others if len(sign) >= SHORTEST_SIGN}

    def is_quoted_in(self, value: Any) -> bool:
        """Whether a text, or any text within lists and objects, has some that is only theirs."""
        if isinstance(value, str):
            text = " ".join(value.split())
            return any(sign in text for sign in self._signs)
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return any(map(self.is_quoted_in, inner))

    def rewritten(self, folder: Path, output: Path) -> int:
        """Write a stored data set into `output` without what is theirs, and return how many records that changes."""
        before: list[Any]
        after: list[Any]
        if (folder / TRACES_FILE).exists():
            before = list(read_copy(folder / TRACES_FILE))
            after = list(without_users(before, self.users))
            write_copy(output / TRACES_FILE, after)
        elif (folder / parquet.COMPARISONS_FILE).exists():
            before = parquet.read_comparisons(folder / parquet.COMPARISONS_FILE)
            after = [one for one in self.users.without_theirs(before) if turns_of(one.prompt) not in self.own_prompts]
            parquet.write_comparisons(output / parquet.COMPARISONS_FILE, after)
        elif (folder / parquet.SPLIT_FILE).exists():
            before = _prompt_rows(folder)
            shared = [row for row in before if turns_of(row.prompt) not in self.own_prompts]
            after = [replace(row, extra={}) if self.users.wrote(row.extra) else row for row in shared]
            parquet.write_split(output / parquet.SPLIT_FILE, Split(after))
        else:
            before = _prompt_rows(folder)
            after = [
                row
                for row in before
                if not self.users.wrote(row.extra) and turns_of(row.prompt) not in self.own_prompts
            ]
            parquet.write_answers(output / parquet.ANSWERS_FILE, after)
        kept = set(map(repr, after))
        return sum(repr(record) not in kept for record in before)

    def scrubbed(self, name: str, content: str) -> str:
        """Return a report or a JSON file without their text. Rows of tables go whole, since an answer may repeat it."""
        if name.endswith(".html"):
            content = _TABLE_ROW.sub(lambda row: "" if self.is_quoted_in(html.unescape(row[0])) else row[0], content)
            return _VOTER.sub(lambda name: ERASED if html.unescape(name[0]) in self.users else name[0], content)
        stored = json.loads(content)
        scrubbed = stored
        if isinstance(stored, dict) and stored.keys() == {"columns", "data"}:
            scrubbed = stored | {"data": [row for row in stored["data"] if not self.is_quoted_in(row)]}
        scrubbed = self._blanked(scrubbed)
        return content if scrubbed == stored else json.dumps(scrubbed)

    def _blanked(self, value: Any, *, all_text: bool = False) -> Any:
        """A stage's result must keep its shape, so its texts are overwritten."""
        if isinstance(value, dict):
            is_of_theirs = self.is_quoted_in(value.get("prompt"))
            return {
                key: self._blanked(inner, all_text=(all_text or is_of_theirs) and key in _TEXT_FIELDS)
                for key, inner in value.items()
            }
        if isinstance(value, list):
            return [self._blanked(inner, all_text=all_text) for inner in value]
        return ERASED if isinstance(value, str) and (all_text or self.is_quoted_in(value)) else value


def _signs_of(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        whole = " ".join(text.split())
        yield from (whole, whole[:START_LENGTH])


def _prompt_rows(folder: Path) -> list[Any]:
    if (folder / parquet.SPLIT_FILE).exists():
        return parquet.read_split(folder / parquet.SPLIT_FILE).prompts
    return (
        parquet.read_stored_answers(folder / parquet.ANSWERS_FILE) if (folder / parquet.ANSWERS_FILE).exists() else []
    )
