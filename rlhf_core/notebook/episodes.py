"""The Python API's `environment`: checking it before anything trains, and playing prompts out with it."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from rlhf_core.data.records import PromptRow, as_dicts
from rlhf_core.data.tools import with_only_tools
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.episodes.environment import Environments
from rlhf_core.episodes.play import play
from rlhf_core.episodes.settings import EnvironmentSettings
from rlhf_core.episodes.types import Ending
from rlhf_core.errors import InputError
from rlhf_core.generation.policy import Policy
from rlhf_core.notebook.arguments import validated
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.runtime.console import ConsoleReporter

EPISODES_AT_ONCE = 64


@dataclass(frozen=True)
class Conversation:
    """One episode, as `LoadedPolicy.play` returns it."""

    messages: list[dict[str, Any]]
    ending: Ending
    reward: float | None  # the environment's own
    calls: int
    failed_calls: int


@dataclass(frozen=True)
class CheckedEnvironment:
    settings: EnvironmentSettings
    definitions: list[dict[str, Any]]
    has_reward: bool

    def offered_in(self, rows: Sequence[PromptRow]) -> list[PromptRow]:
        """The rows with the tools' definitions, so that their lengths are measured as the policy will read them."""
        return [replace(row, prompt=with_only_tools(row.prompt, self.definitions)) for row in rows]


def checked_environment(keys: object, training: OptimizeSettings, hardware: HardwareSettings) -> CheckedEnvironment:
    """Load the environment's code, and raise `InputError` if it cannot be trained in with these settings."""
    settings = _settings(keys)
    if not (training.is_online and training.needs_reward):
        raise InputError(f"`{training.algorithm_name}` plays no episodes for a reward, so it takes no `environment`.")
    if training.overlap:
        raise InputError("`overlap` does not work with an `environment`. Turn it off.")
    code = [*settings.tools, settings.factory, settings.user and settings.user.function]
    if hardware.world_size > 1 and any(map(callable, code)):
        raise InputError("With several processes, name the environment's functions and class as `FILE.py:NAME`.")
    with closing(Environments(settings)) as environments:
        return CheckedEnvironment(settings, environments.definitions, environments.has_reward)


def conversations(policy: Policy, rows: Sequence[PromptRow], keys: object, seed: int) -> list[Conversation]:
    """Play an episode from each row, with the policy as it is served."""
    settings = _settings(keys)
    played = []
    with closing(Environments(settings)) as code, closing(ConsoleReporter()) as reporter:
        for start in range(0, len(rows), EPISODES_AT_ONCE):
            reporter.progress("Playing", start, len(rows))
            batch = rows[start : start + EPISODES_AT_ONCE]
            prompts = [row.prompt for row in batch]
            environments = code.for_rows(batch, policy)
            played += play(
                policy, prompts, seed, "served", first=start, environments=environments, max_turns=settings.max_turns
            )
    return [
        Conversation(as_dicts(one.messages), one.ending, one.reward, one.answer.calls, one.answer.failed_calls)
        for one in played
    ]


def _settings(keys: object) -> EnvironmentSettings:
    if not isinstance(keys, Mapping):
        raise InputError('`environment` takes a dictionary, such as {"tools": [function]} or {"factory": Class}.')
    return validated(EnvironmentSettings, keys)
