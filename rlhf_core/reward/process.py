"""A process reward model (Lightman et al. 2023): it judges each step, and an answer is as good as its worst."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from torch import Tensor
from torch.nn import functional

from rlhf_core.data.records import Prompt
from rlhf_core.data.solutions import Solution
from rlhf_core.errors import InputError
from rlhf_core.models.encoding import Tokens
from rlhf_core.reporter import SILENT, Reporter
from rlhf_core.reward.model import RewardModel


def beginnings(steps: Sequence[str]) -> list[str]:
    """The answer up to the end of each step. On a decoder they share their start, and cost about one pass."""
    return list(accumulate((step.strip() for step in steps), lambda before, step: f"{before}\n{step}"))


@dataclass(frozen=True)
class Steps:
    sequences: list[Tokens]
    labels: tuple[bool, ...]

    def loss(self, rewards: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(rewards[:, 0], rewards.new_tensor(self.labels))


class ProcessModel(RewardModel):
    def step_scores(self, prompts: Sequence[Prompt], steps: Sequence[Sequence[str]]) -> list[np.ndarray]:
        """The log-odds that each step is right."""
        repeated = [prompt for prompt, own in zip(prompts, steps, strict=True) for _ in own]
        scores = super().member_scores(repeated, [text for own in steps for text in beginnings(own)])[0]
        return np.split(scores, list(accumulate(map(len, steps))))[:-1]

    def member_scores(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> np.ndarray:
        """A step is a line. Those past the length limit go unread."""
        steps = [[line for line in text.splitlines() if line.strip()] or [""] for text in responses]
        return np.array([[own.min() for own in self.step_scores(prompts, steps)]])

    def examples(self, solutions: Sequence[Solution], reporter: Reporter = SILENT) -> list[Steps]:
        """Without steps that the length limit would cut, whose labels are about text that the model cannot see."""
        found, dropped = [], 0
        for own in solutions:
            sequences = [self.encode(own.prompt, text) for text in beginnings(own.steps)]
            # A text that is cut encodes as it does with more after it.
            longer = [self.encode(own.prompt, f"{text} so") for text in beginnings(own.steps)]
            count = next((index for index, tokens in enumerate(sequences) if tokens == longer[index]), len(sequences))
            found += [Steps(sequences[:count], own.labels[:count])] * bool(count)
            dropped += len(sequences) - count
        if dropped:
            reporter.say(f"  Dropped {dropped:,} step(s) that end past {self.scoring.max_length} tokens.")
        if not found:
            raise InputError("No step fits `reward.max_length`. Raise it.")
        return found
