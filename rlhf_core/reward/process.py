"""A process reward model (Lightman et al. 2023): it judges each step, and an answer is as good as its worst step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from torch import Tensor
from torch.nn import functional

from rlhf_core.data.records import Prompt
from rlhf_core.data.solutions import Solution
from rlhf_core.errors import InputError
from rlhf_core.kernels.packing import Tokens
from rlhf_core.reward.model import RewardModel
from rlhf_core.runtime.reporter import SILENT, Reporter

ANY_WORD = " so"


def prefixes(steps: Sequence[str]) -> list[str]:
    """Return the answer up to the end of each step, with its lines stripped and no blank ones.

    `RewardModel` runs tokens that a decoder's texts share only once, so scoring them all costs about one pass.
    """
    texts = ["\n".join(line.strip() for line in _split_into_steps(step)) for step in steps]
    return ["\n".join(texts[:count]) for count in range(1, len(texts) + 1)]


def line_by_line(solution: Solution) -> Solution:
    """Return the solution with a step for each line, which is how an answer is scored. A line has its step's label."""
    labelled = zip(solution.steps, solution.labels, strict=True)
    lines = [(line, label) for step, label in labelled for line in _split_into_steps(step)]
    return replace(solution, steps=tuple(line for line, _ in lines), labels=tuple(label for _, label in lines))


@dataclass(frozen=True)
class StepExample:
    """One solution, encoded for training: the tokens up to the end of each step, and whether that step is right."""

    sequences: list[Tokens]
    labels: tuple[bool, ...]

    def loss(self, rewards: Tensor) -> Tensor:
        """Return the mean binary cross-entropy of the [steps, 1] scores against the labels."""
        return functional.binary_cross_entropy_with_logits(rewards[:, 0], rewards.new_tensor(self.labels))


class ProcessModel(RewardModel):
    """A reward model that scores each step of an answer, and gives the answer its lowest step's score."""

    def step_scores(self, prompts: Sequence[Prompt], steps: Sequence[Sequence[str]]) -> list[np.ndarray]:
        """Return, for each answer, the log-odds that each of its steps is right."""
        step_prompts: list[Prompt] = []
        texts = []
        for prompt, answer_steps in zip(prompts, steps, strict=True):
            step_prompts += [prompt] * len(answer_steps)
            texts += prefixes(answer_steps)
        scores = super().member_scores(step_prompts, texts)[0]  # it returns a row for each head, and this model has one
        ends = list(accumulate(len(answer_steps) for answer_steps in steps))
        return np.split(scores, ends)[:-1]  # the piece after the last end is empty

    def member_scores(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> np.ndarray:
        """Return the score of each answer's worst step, as [1, answers]. It is NaN for one that does not fit."""
        steps = [_split_into_steps(self.visible(text)) for text in responses]
        worst = [scores.min() for scores in self.step_scores(prompts, steps)]
        return np.array([worst])

    def examples(self, solutions: Sequence[Solution], reporter: Reporter = SILENT) -> list[StepExample]:
        """Encode solutions for training.

        Steps that the length limit would cut are left out, since their labels are about text that the model cannot see.
        """
        examples = []
        dropped = 0
        for solution in map(line_by_line, solutions):
            sequences = self._encode_steps_that_fit(solution)
            dropped += len(solution.steps) - len(sequences)
            if sequences:
                examples.append(StepExample(sequences, solution.labels[: len(sequences)]))
        if dropped:
            reporter.say(
                f"  Dropped {dropped:,} step(s) that end past {self.scoring.max_length or self.context} tokens."
            )
        if not examples:
            raise InputError("No step fits `reward.max_length`, or what the model reads. Raise it, or use another.")
        return examples

    def _encode_steps_that_fit(self, solution: Solution) -> list[Tokens]:
        """Encode a solution up to the end of each step, stopping at the first step that reaches the length limit."""
        sequences = []
        for text in prefixes(solution.steps):
            tokens = self.encode(solution.prompt, text)
            # Where texts are cut, this one has reached the limit if an added word leaves its tokens as they are.
            if not self.can_read(tokens) or tokens == self.encode(solution.prompt, text + ANY_WORD):
                break
            sequences.append(tokens)
        return sequences


def _split_into_steps(answer: str) -> list[str]:
    """Return the lines of an answer that are not blank. A blank answer is one empty step."""
    lines = [line for line in answer.splitlines() if line.strip()]
    return lines or [""]
