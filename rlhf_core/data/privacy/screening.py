"""What every source's records pass through before they are used: erased users go, and details get stand-ins."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rlhf_core.data.privacy.redaction import Redactor, redaction_note
from rlhf_core.data.privacy.users import Users
from rlhf_core.data.records import Comparison
from rlhf_core.data.rows import Reading
from rlhf_core.data.settings import Source
from rlhf_core.errors import InputError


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
