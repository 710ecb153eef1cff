"""The environment that a recipe describes. The episodes of a batch run side by side, each in a thread."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.records import Comparison, Message, PromptRow
from rlhf_core.data.tools import with_only_tools, with_tools
from rlhf_core.environments.code import UsersCode, loaded
from rlhf_core.environments.one_episode import OneEpisode
from rlhf_core.environments.settings import EnvironmentSettings, FunctionUser, ModelUser, ReplayedUser
from rlhf_core.environments.users import Speaker, from_its_opening, replay
from rlhf_core.episodes.calls import CallFormat
from rlhf_core.episodes.types import Observation, Outage, Rules
from rlhf_core.judges.kind import JudgeContext
from rlhf_core.judges.llm.kinds import llm_identity, load_asker
from rlhf_core.models.storage.catalog import ModelCatalog
from rlhf_core.plugins import load_plugin
from rlhf_core.runtime.hashing import digest
from rlhf_core.runtime.time_limit import OwnThread

T = TypeVar("T")
R = TypeVar("R", bound=PromptRow)
Stored = TypeVar("Stored", AnsweredPrompt, Comparison)


class ToolsAndUser:
    """An `Environment` of the user's code and a simulated user. A language model needs the `context` of a judge."""

    def __init__(self, settings: EnvironmentSettings, context: JudgeContext | None = None) -> None:
        self._code = UsersCode(settings)
        self._user: Callable[..., Any] | None = None
        self._speaker: Speaker | None = None
        if isinstance(settings.user, FunctionUser):
            self._user = loaded(settings.user.function)
        elif isinstance(settings.user, ReplayedUser):
            self._user = replay
        elif isinstance(settings.user, ModelUser):
            assert context is not None
            self._speaker = Speaker(settings.user, load_asker(settings.user, context))
        self._episodes: list[OneEpisode] = []
        self._heard: dict[int, tuple[Message, ...]] = {}
        self._answering: dict[int, Future[Observation]] = {}

    def rules(self) -> Rules:
        return Rules(self._code.definitions, self._code.settings.max_turns, self._code.has_reward)

    def begin(self, rows: Sequence[PromptRow], call_format: CallFormat | None) -> dict[int, str | Outage]:
        seats = self._code.seats(len(rows))
        self._episodes = [
            OneEpisode(self._code, seat, row, call_format, self._user) for seat, row in zip(seats, rows, strict=True)
        ]
        self._heard, self._answering = {}, {}
        return _results({row: _thread(row).start(episode.begin) for row, episode in enumerate(self._episodes)})

    def hear(self, conversations: Mapping[int, tuple[Message, ...]]) -> None:
        self._heard |= conversations
        for row, messages in conversations.items():
            self._answering[row] = _thread(row).start(partial(self._episodes[row].respond, messages))

    def respond(self) -> dict[int, Observation | Outage]:
        answers = _results(self._answering)
        heard, self._heard, self._answering = self._heard, {}, {}
        uncalled = {row: one for row, one in sorted(answers.items()) if isinstance(one, Observation) and not one.calls}
        if self._speaker and uncalled:  # all at once, so that a model can take them in batches
            said = self._speaker.next_messages([(heard[row], self._episodes[row].row) for row in uncalled])
            for (row, observation), text in zip(uncalled.items(), said, strict=True):
                if text:
                    answers[row] = (
                        text if isinstance(text, Outage) else replace(observation, messages=(Message("user", text),))
                    )
        return answers

    def end(self, episodes: Sequence[int]) -> dict[int, float | Outage | None]:
        return _results({row: _thread(row).start(self._episodes[row].end) for row in episodes})


def _results(running: Mapping[int, Future[T]]) -> dict[int, T | Outage]:
    """Wait for all. Any error but an outage is then raised."""
    errors = {row: outcome.exception() for row, outcome in running.items()}
    return {row: error if isinstance(error, Outage) else running[row].result() for row, error in errors.items()}


@cache
def _thread(row: int) -> OwnThread:
    """The thread that waits on this row's episode, in every batch. Starting one takes longer than most calls."""
    return OwnThread()


def rows_to_play(rows: Iterable[R], settings: EnvironmentSettings | None) -> list[R]:
    """The rows as the policy will first read them: with the environment's tools and, for a replay, only an opening."""
    if settings is None:
        return list(rows)
    if isinstance(settings.user, ReplayedUser):
        rows = map(from_its_opening, rows)
    definitions = UsersCode(settings).definitions
    return [replace(row, prompt=with_only_tools(row.prompt, definitions)) for row in rows]


def with_tools_offered(rows: Iterable[Stored], settings: EnvironmentSettings | None) -> list[Stored]:
    """Stored conversations, with the environment's tools in those that define none of their own."""
    if settings is None:
        return list(rows)
    definitions = UsersCode(settings).definitions
    return [replace(row, prompt=with_tools(row.prompt, definitions)) for row in rows]


def environment_identity(settings: EnvironmentSettings, catalog: ModelCatalog) -> str:
    """A hash of all that decides what the environment says: its code, its simulated user and its limits."""
    user = settings.user
    code = [*settings.tools, settings.factory, user.function if isinstance(user, FunctionUser) else None]
    identities = [load_plugin(one).identity if isinstance(one, str) else None for one in code]
    if isinstance(user, ModelUser):
        identities += [llm_identity(user, catalog), user.column]
    return digest(identities, user and user.kind, settings.max_turns, settings.max_result, settings.timeout)[:16]
