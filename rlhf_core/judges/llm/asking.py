"""Asking a language model questions. Every reply is stored, so that no question is paid for twice."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from rlhf_core.data.reasoning import without_reasoning
from rlhf_core.data.records import Prompt, as_json
from rlhf_core.errors import InputError
from rlhf_core.judges.llm.calls import Budget
from rlhf_core.judges.llm_settings import LanguageModel
from rlhf_core.runtime.hashing import digest
from rlhf_core.runtime.reporter import SILENT, Reporter


@dataclass(frozen=True)
class Call:
    """One question to a language model."""

    key: str  # a hash of all that decides the reply, which is stored under it
    question: Prompt
    older_key: str | None = None  # of a call to an API: its key in format 1 of the log


class Refused(Exception):
    """The model turned one question down because of its text, such as its length. The others can still be asked."""


OnReply = Callable[[Call, str | Refused], None]


class Backend(Protocol):
    """Whatever produces the replies: an API, or a model in this process."""

    def ask(self, calls: Sequence[Call], budget: Budget, on_reply: OnReply) -> None:
        """Make the calls until the budget is spent, and pass on each reply as it comes. One that was cut off is ""."""


class Replies(NamedTuple):
    """What `Asker.ask` got."""

    by_key: dict[str, str]  # "" for a reply that was cut off or refused
    cached: int  # how many of them were stored already


@dataclass(frozen=True)
class Asker:
    """Gets replies from the log of earlier calls where it can, and from the backend, within a budget, otherwise."""

    settings: LanguageModel
    model: str  # identifies the weights, or names them at their endpoint
    backend: Backend
    budget: Budget
    may_stop_early: bool = False  # collection makes do with what its budget bought; an evaluation cannot

    def call(self, question: Prompt, sample: int = 0) -> Call:
        """Prepare a question for `ask`. Each `sample` number gets a reply of its own to the same question."""
        settings = self.settings
        asked = as_json(question)
        key = digest(self.model, settings.sampling_temperature, settings.max_tokens, asked, sample)
        if settings.extra_body:
            key = digest(key, settings.extra_body)
        if not settings.base_url:
            return Call(key, question)
        return Call(digest(self.model, settings.request_fields, asked, sample), question, older_key=key)

    def ask(self, calls: Iterable[Call], reporter: Reporter = SILENT) -> Replies:
        """Get the reply to each call. If the budget runs out, raise InputError or, with `may_stop_early`, omit some."""
        role = self.settings.role
        distinct = {call.key: call for call in calls}
        self.budget.log.rename({call.older_key: key for key, call in distinct.items() if call.older_key})
        replies = self.budget.log.replies(list(distinct))
        cached = len(replies)
        refusals: list[Refused] = []

        def record(call: Call, reply: str | Refused) -> None:
            if isinstance(reply, Refused):
                refusals.append(reply)  # not stored, so that it is asked again once the cause is mended
                replies[call.key] = ""
            else:
                self.budget.log.store(call.key, reply)
                replies[call.key] = reply
            reporter.progress(f"Asking the {role}", len(replies), len(distinct))

        missing = [call for call in distinct.values() if call.key not in replies]
        if missing:
            reporter.progress(f"Asking the {role}", cached, len(distinct))
            # Calls overtake each other. Those that the budget covers go first, or it might buy halves of pairs.
            covered = len(missing) if self.budget.limit is None else max(0, self.budget.limit - self.budget.spent)
            for calls_in_turn in filter(None, (missing[:covered], missing[covered:])):
                self.backend.ask(calls_in_turn, self.budget, record)
            reporter.progress(f"Asking the {role}", len(distinct), len(distinct))
        if refusals:
            reporter.say(f"  The {role} refused {len(refusals):,} question(s), counted as unreadable: {refusals[0]}")
        unasked = len(distinct) - len(replies)
        if unasked:
            message = f"`max_calls` left {unasked:,} of {len(distinct):,} questions to the {role} unasked."
            if not self.may_stop_early:
                raise InputError(f"{message} Raise it and run the command again; the replies so far are kept.")
            reporter.say(f"  {message}")
        return Replies({key: without_reasoning(reply) for key, reply in replies.items()}, cached)
