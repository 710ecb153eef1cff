"""What every source's records pass through before they are used: erased users go, and details get stand-ins."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from rlhf_core.data.privacy.redaction import Redactor, pseudonym, redaction_note
from rlhf_core.data.records import Comparison, Row, Vote
from rlhf_core.data.rows import Reading, column_key
from rlhf_core.data.settings import Source
from rlhf_core.errors import InputError

USER_COLUMNS = ("trace_user", "user_id", "user", "customer_id")


@dataclass(frozen=True)
class Users:
    """Some users, known only by their pseudonyms."""

    pseudonyms: Collection[str] = ()

    def __bool__(self) -> bool:
        return bool(self.pseudonyms)

    def __contains__(self, name: object) -> bool:
        """Whether a user's id, as a log gives it or as it is stored, is of one of them."""
        return bool(self and name) and (str(name) in self.pseudonyms or pseudonym(str(name)) in self.pseudonyms)

    def wrote(self, columns: Row) -> bool:
        """Whether a row's other columns name one of them as its user."""
        return any(user in self for user in _users_in(columns))

    def are_behind(self, comparison: Comparison, vote: Vote) -> bool:
        """Whether one of them gave the vote, or had the conversation that it is on."""
        return vote.voter in self or self.wrote(columns_of(comparison, vote))

    def without_theirs(self, comparisons: Iterable[Comparison]) -> list[Comparison]:
        """Return the comparisons without the votes that they are behind, and with no columns of those votes' rows."""
        if not self:
            return list(comparisons)
        kept = []
        for comparison in comparisons:
            votes = [vote for vote in comparison.votes if not self.are_behind(comparison, vote)]
            if len(votes) == len(comparison.votes):
                kept.append(comparison)
            elif votes:
                kept.append(replace(comparison, votes=tuple(votes), extra=columns_of(comparison, votes[0])))
        return kept


def names_a_user(columns: Row) -> bool:
    """Whether a row's other columns say whose it is, if only that it is of somebody with no name."""
    return bool(_users_in(columns))


def _users_in(columns: Row) -> list[object]:
    """A pair that is made of two rows has the columns in which those differ under `answers`."""
    answers = columns.get("answers")
    rows = [columns, *(row for row in answers if isinstance(row, dict))] if isinstance(answers, list) else [columns]
    return [row[name] for row in rows for name in row if column_key(name) in USER_COLUMNS]


def columns_of(comparison: Comparison, vote: Vote) -> Row:
    """Return the other columns of the row that held a vote."""
    return {**comparison.extra, **(vote.extra or {})}


class Screen:
    """Screens the records of a source that is read by its columns. A log's traces are screened as they are read."""

    def __init__(self, settings: Source, *, is_a_log: bool) -> None:
        if settings.feedback:
            raise InputError(
                f"`feedback` is for production logs, and {settings.source} is read as a table. Use `where`."
            )
        self._redacts = is_a_log if settings.redact is None else settings.redact
        self._erased = Users(settings.erased)
        self._replaced: Counter[str] = Counter()

    def comparisons(self, comparisons: Iterable[Comparison]) -> list[Comparison]:
        kept = self._erased.without_theirs(comparisons)
        return [self._redactor().comparison(one) for one in kept] if self._redacts else kept

    def rows(self, rows: Iterable[Any]) -> list[Any]:
        """Screen prompts, which may have answers. A row that gives several is a list."""
        kept = []
        for row in rows:
            if isinstance(row, list):
                kept.append(self.rows(row))
            elif not (self._erased and self._erased.wrote(row.extra)):
                kept.append(self._redactor().row(row) if self._redacts else row)
        return kept

    def report(self, reading: Reading[Any]) -> None:
        """Note what was replaced. The reasons for leaving rows out are stored too, and may quote them."""
        if self._redacts:
            reading.skipped = [replace(row, reason=Redactor().text(row.reason)) for row in reading.skipped]
        if self._replaced:
            reading.note(redaction_note(self._replaced))

    def _redactor(self) -> Redactor:
        return Redactor(self._replaced)
