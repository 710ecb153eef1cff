"""Joins votes to the answers that a second file holds, by their ids.

The second file has either a row for each item, with its prompt and all its answers, or a row for each answer.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from rlhf_core.data.rows import BadRow, BadSource, PlacedRows, column_key, take_column
from rlhf_core.errors import InputError

_ID = re.compile(r"(\w+_)?(id|uuid|key)")
_ID_OF_A_PERSON = re.compile(r"(user|customer|account|annotator|rater|labell?er|worker|voter|judge|reviewer)_\w+")
_ANSWER_ID = re.compile(r"(chosen|rejected|(?:response|answer|output|completion)_(?:[a-i]|\d+))_id")
_ANSWER_COLUMNS = ("response", "answer", "completion", "output", "text")


def has_id(cells: Sequence[str], join: str | None) -> bool:
    """Return whether a table's row, taken as column names, has a column to join by."""
    keys = [column_key(cell) for cell in cells]
    return column_key(join.rpartition("=")[0] or join) in keys if join else any(map(_ID.fullmatch, keys))


class Joiner:
    """Holds the rows of the second file, and completes each row of votes from them."""

    def __init__(self, name: str, rows: PlacedRows, join: str | None, note: Callable[[str], None]) -> None:
        """`join` is the column that both files have, or `IN_VOTES=IN_ANSWERS`. By default it is found by its name."""
        self._name = name
        self._join = join
        self._note = note
        self._rows = [row for _, row in rows if isinstance(row, dict)]
        if not self._rows:
            raise InputError(f"{name} has no rows with named columns, so no vote can be joined to it.")
        self._keys = {column_key(column) for column in self._rows[0]}
        self._indexes: dict[str, dict[str, dict[str, Any]]] = {}

    def completed(self, vote: dict[str, Any]) -> dict[str, Any]:
        """Return the vote with the columns of the row or rows that it refers to. Its own columns come first."""
        references = {match[1]: vote[name] for name in vote if (match := _ANSWER_ID.fullmatch(column_key(name)))}
        if len(references) > 1 and not self._keys & references.keys():
            found = self._answers_by_id(references)
        else:
            in_votes, in_answers = self._columns_to_join(vote)
            found = self._row(in_answers, take_column(dict(vote), in_votes))
        own = {column_key(name) for name in vote}
        return type(vote)(vote | {name: value for name, value in found.items() if column_key(name) not in own})

    def _answers_by_id(self, references: dict[str, Any]) -> dict[str, Any]:
        """Return the text of each answer under its role, with the columns on which the answers' rows agree."""
        own_ids = [f"{column}_id" for column in _ANSWER_COLUMNS]
        id_column = self._join or next((key for key in own_ids if key in self._keys), "id")
        rows = [dict(self._row(id_column, answer_id)) for answer_id in references.values()]
        texts = [take_column(row, *_ANSWER_COLUMNS) for row in rows]
        shared = {name: value for name, value in rows[0].items() if all(row.get(name) == value for row in rows)}
        return shared | dict(zip(references, texts, strict=True))

    def _columns_to_join(self, vote: dict[str, Any]) -> tuple[str, str]:
        """Return the id's column in the votes, and in the answers."""
        if self._join:
            in_votes, _, in_answers = self._join.partition("=")
            return in_votes, in_answers or in_votes
        ids = [key for key in map(column_key, vote) if _ID.fullmatch(key) and not _ID_OF_A_PERSON.fullmatch(key)]
        # Beside another id, a bare `id` may well number the votes in one file and the answers in the other.
        shared = [key for key in ids if key in self._keys and (key != "id" or len(ids) == 1)]
        if len(shared) != 1:
            raise BadSource(
                f"it is not clear which of its ids ({', '.join(ids) or 'none'}) refers to {self._name}. Name it with "
                "`--join COLUMN`, or `--join IN_VOTES=IN_ANSWERS` (in a recipe, the source's `join`)."
            )
        self._note(f"Joined to {self._name} by '{shared[0]}'.")
        return shared[0], shared[0]

    def _row(self, column: str, value: Any) -> dict[str, Any]:
        if column not in self._indexes:
            self._indexes[column] = self._index_by(column)
        row = self._indexes[column].get(_id_text(value))
        if row is None:
            raise BadRow(f"{self._name} has no row whose {column} is {value!r:.40}")
        return row

    def _index_by(self, column: str) -> dict[str, dict[str, Any]]:
        index: dict[str, dict[str, Any]] = {}
        for row in self._rows:
            value = take_column(dict(row), column)
            if value not in (None, "") and index.setdefault(_id_text(value), row) != row:
                raise BadSource(f"{self._name} has different rows whose {column} is {value!r:.40}. Keep one.")
        return index


def _id_text(value: Any) -> str:
    """One file may hold 7 as a number, and the other as "7" or, from a spreadsheet, as 7.0."""
    return str(value).strip().removesuffix(".0")
