"""What all methods that learn from their own rollouts share: a learning rate that is paced by KL."""

from abc import abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from rlhf_core.policy.objective import Objective, Step
from rlhf_core.policy.pacing import Movement, Pacer, kl_between, measured_rows
from rlhf_core.policy.rollout import Rollout, RolloutSource, timed


class Online(Objective):
    """A step draws a rollout, learns from it, and then adjusts the learning rate unless the recipe fixes it."""

    def __init__(self, source: RolloutSource) -> None:
        super().__init__(source.policy, source.settings, source.seed)
        self.source = source
        self.pacer = Pacer(self.settings.step_kl) if self.settings.is_paced else None

    def roll(self, number: int) -> Rollout:
        return self.source.roll(number)

    @abstractmethod
    def learn_from(self, rollout: Rollout, number: int) -> dict[str, float]:
        """Update the policy, and return what was measured on the way."""

    def step(self, number: int) -> Step:
        rollout = self.roll(number)
        metrics = rollout.metrics | {"policy/learning_rate": self.first_rate * self.rate_at(number)}
        if self.pacer is None or number <= self.settings.warmup_steps:
            return Step(metrics | self.learn_from(rollout, number), rollout.audit)

        answers = [rollout.answers[row] for row in measured_rows(rollout)]
        episodes = [answer.episode for answer in answers]
        sampled = torch.cat([answer.log_probs for answer in answers])
        # The same weights by another route: whatever differs from sampling is rounding.
        noise = 0.0
        if self.policy.hardware.dtype != torch.float32:
            noise = kl_between(sampled, self.policy.decoder.log_probs(episodes), len(answers))
        metrics |= self.learn_from(rollout, number)
        with timed(metrics, "pacing"):
            kl = kl_between(sampled, self.policy.decoder.log_probs(episodes), len(answers))
        movement = self.policy.hardware.group.agree(Movement(kl, noise))
        self.pacer.adapt(movement, self.settings.rate_at(number), has_signal=self._has_signal(rollout))
        metrics["policy/step_kl"] = max(0.0, movement.kl - movement.noise)
        return Step(metrics, rollout.audit)

    def _has_signal(self, rollout: Rollout) -> bool:
        """Whether any answers that are compared with each other differ in score."""
        group = self.settings.answers_per_prompt
        scores = rollout.scores.view(-1, group if group > 1 else len(rollout.scores))
        return bool((scores != scores[:, :1]).any())

    def rate_at(self, number: int) -> float:
        return super().rate_at(number) * (self.pacer.factor if self.pacer else 1.0)

    def state(self) -> dict[str, Tensor]:
        return super().state() | (self.pacer.state() if self.pacer else {})

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        if self.pacer:
            self.pacer.restore(state)
