"""What a round that promoted nothing tells its user."""

import shlex
from dataclasses import dataclass
from typing import Literal

Cause = Literal[
    "barely_moved", "still_rising", "reward_too_weak", "reward_exploited", "too_few_test_prompts", "guard", "no_gold"
]


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    message: str
    overrides: list[str]  # the settings to try next. Each is what follows one `--set`

    def __str__(self) -> str:
        flags = shlex.join(word for override in self.overrides for word in ("--set", override))
        return f"{self.message} Try `{flags}`." if flags else self.message
