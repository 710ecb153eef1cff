"""Telling which records are one user's, so that they can be erased and then kept out."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from rlhf_core.data.privacy.redaction import pseudonym
from rlhf_core.data.records import Comparison, Row, Vote
from rlhf_core.data.rows import column_key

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
