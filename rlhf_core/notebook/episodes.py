"""The Python API's `environment`: checking it before anything trains, and playing prompts out with it."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from rlhf_core.data.records import PromptRow, as_dicts
from rlhf_core.data.transcripts import Ending, as_transcript
from rlhf_core.environments.environment import ToolsAndUser, rows_to_play
from rlhf_core.environments.settings import EnvironmentSettings
from rlhf_core.episodes.play import play
from rlhf_core.errors import InputError
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.kind import JudgeContext
from rlhf_core.models.storage.catalog import ModelCatalog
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


def environment_in(keys: object) -> EnvironmentSettings | None:
    if keys is None:
        return None
    if not isinstance(keys, Mapping):
        raise InputError('`environment` takes a dictionary, such as {"tools": [function]} or {"factory": Class}.')
    return validated(EnvironmentSettings, keys)


def require_trainable(training: OptimizeSettings) -> None:
    """Raise `InputError` unless these settings can train in an environment."""
    if not (training.is_online and training.needs_reward):
        raise InputError(f"`{training.algorithm_name}` plays no episodes for a reward, so it takes no `environment`.")
    if training.overlap:
        raise InputError("`overlap` does not work with an `environment`. Turn it off.")


def conversations(policy: Policy, rows: Sequence[PromptRow], keys: object, seed: int) -> list[Conversation]:
    """Play an episode from each row, with the policy as it is served."""
    settings = environment_in(keys or {})
    assert settings is not None
    environment = ToolsAndUser(settings, JudgeContext(ModelCatalog(), policy.hardware))
    rows = rows_to_play(rows, settings)
    played = []
    with closing(ConsoleReporter()) as reporter:
        for start in range(0, len(rows), EPISODES_AT_ONCE):
            reporter.progress("Playing", start, len(rows))
            batch = rows[start : start + EPISODES_AT_ONCE]
            played += play(policy, batch, seed, "served", first=start, environment=environment)
    said = [as_transcript(episode.said) for episode in played]
    return [
        Conversation(as_dicts(episode.messages), one.ending, one.reward, one.calls, one.failed_calls)
        for episode, one in zip(played, said, strict=True)
    ]
