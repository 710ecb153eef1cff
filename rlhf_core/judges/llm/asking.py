"""Questions to a language model, each paid for once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from rlhf_core.errors import InputError
from rlhf_core.hashing import digest
from rlhf_core.judges.llm.calls import Budget
from rlhf_core.judges.settings import LanguageModel
from rlhf_core.reporter import SILENT, Reporter


@dataclass(frozen=True)
class Call:
    key: str
    question: str


class Refused(Exception):
    """One question was turned down for its text, at no cost."""


Done = Callable[[Call, str | Refused], None]


class Backend(Protocol):
    def ask(self, calls: Sequence[Call], budget: Budget, done: Done) -> None:
        """Hand each reply to `done` as it comes; one that was cut off is empty. Stops at the budget."""


@dataclass(frozen=True)
class Asker:
    settings: LanguageModel
    model: str  # identifies the weights, or names them at their endpoint
    backend: Backend
    budget: Budget
    may_stop_early: bool = False  # collection makes do with what its budget bought; an evaluation cannot

    def call(self, question: str, sample: int = 0) -> Call:
        return Call(
            digest(self.model, self.settings.sampling_temperature, self.settings.max_tokens, question, sample), question
        )

    def ask(self, asked: Iterable[Call], reporter: Reporter = SILENT) -> tuple[dict[str, str], int]:
        """The replies by their keys, and how many of them were already stored."""
        calls = {call.key: call for call in asked}
        replies = self.budget.log.replies(list(calls))
        cached = len(replies)
        refusals: list[Refused] = []

        def done(call: Call, reply: str | Refused) -> None:
            if isinstance(reply, Refused):
                refusals.append(reply)  # not stored, so that it is asked again once the cause is mended
            else:
                self.budget.log.store(call.key, reply)
            replies[call.key] = reply if isinstance(reply, str) else ""
            reporter.progress("Asking the judge", len(replies), len(calls))

        if missing := [call for key, call in calls.items() if key not in replies]:
            reporter.progress("Asking the judge", cached, len(calls))
            self.backend.ask(missing, self.budget, done)
            reporter.progress("Asking the judge", len(calls), len(calls))
        if refusals:
            reporter.say(f"  The judge refused {len(refusals):,} question(s), counted as unreadable: {refusals[0]}")
        if len(replies) < len(calls):
            stop = f"`max_calls` left {len(calls) - len(replies):,} of {len(calls):,} questions to the judge unasked."
            if not self.may_stop_early:
                raise InputError(f"{stop} Raise it and run the command again; the replies so far are kept.")
            reporter.say(f"  {stop}")
        return replies, cached
