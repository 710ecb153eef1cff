"""What a round that promoted nothing tells its user."""

import shlex
from dataclasses import dataclass
from typing import Literal

Reason = Literal[
    "barely_moved",
    "still_rising",
    "reward_too_weak",
    "reward_exploited",
    "too_few_test_prompts",
    "guard",
    "only_longer",
    "gold_abstained",
    "no_gold",
    "not_confirmed",
    "rival_better",
    "base_behind",
]


@dataclass(frozen=True)
class Diagnosis:
    """The likeliest reason why the candidate was not promoted, and the settings to try next."""

    cause: Reason
    message: str
    overrides: list[str]  # each is what follows one `--set`

    def __str__(self) -> str:
        if not self.overrides:
            return self.message
        arguments = []
        for override in self.overrides:
            arguments += ["--set", override]
        return f"{self.message} Try `{shlex.join(arguments)}`."
