"""What all objectives that learn from their own rollouts share: the loss mask, and a learning rate paced by KL."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from rlhf_core.episodes.types import Episode
from rlhf_core.errors import InputError
from rlhf_core.generation.samples import Sample
from rlhf_core.policy.advantages import scores_differ
from rlhf_core.policy.algorithm import Algorithm, algorithm_of
from rlhf_core.policy.greedy import accumulate_greedy_losses, greedy_samples, greedy_turns
from rlhf_core.policy.objective import Objective, Step
from rlhf_core.policy.overlap import Overlap
from rlhf_core.policy.pacing import Movement, Pacer, kl_between, measured_rows
from rlhf_core.policy.rollout import Rollout, RolloutSource
from rlhf_core.policy.settings import ROLLOUTS_PER_GREEDY_ANSWER
from rlhf_core.policy.tracking import timed

ALGORITHM_STATE = "algorithm/0/"  # the prefix, in a checkpoint, of what the algorithm itself remembers


class OnlineObjective(Objective):
    """Each step samples a rollout, learns from it, and then adjusts the learning rate unless the recipe fixes it."""

    def __init__(self, source: RolloutSource) -> None:
        super().__init__(source.policy, source.settings, source.seed)
        self.source = source
        self.algorithm = algorithm_of(self.settings)
        self.pacer = Pacer(self.settings.step_kl) if self.settings.is_paced else None
        self._overlap = Overlap(source) if self.settings.overlap else None

    @property
    def value_head(self) -> nn.Module | None:
        """A layer on the policy's hidden states, whose value at each token a rollout is to hold."""
        return None

    def roll(self, number: int) -> Rollout:
        """Sample and score the rollout of step `number`."""
        return (self._overlap or self.source).roll(number, self.value_head)

    def wait_for_background_work(self) -> None:
        if self._overlap:
            self._overlap.wait()

    @abstractmethod
    def learn_from(self, rollout: Rollout, number: int) -> dict[str, float]:
        """Update the policy from the rollout of step `number`, and return the metrics of doing so."""

    def step(self, number: int) -> Step:
        metrics: dict[str, float] = {}
        # First, or it would wait for the batch that overlap begins. An episode's turns come from the rollout.
        greedy = [] if self.source.environment else self._answer_greedily(number, metrics)
        rollout = self._with_loss_mask(self.roll(number))
        if rollout.episodes:
            greedy = self._answer_greedily(number, metrics, rollout.episodes)
        metrics |= rollout.metrics
        metrics["policy/learning_rate"] = self.first_rate * self.rate_at(number)
        if greedy and self._has_signal(rollout):
            metrics |= self._penalise_loops(greedy)
        if self.pacer is None or number <= self.settings.warmup_steps:
            metrics |= self.learn_from(rollout, number)
        else:
            metrics |= self._learn_and_pace(rollout, number, self.pacer)
        return Step(metrics, rollout.audit)

    def _with_loss_mask(self, rollout: Rollout) -> Rollout:
        """The rollout, with the tokens that the algorithm leaves out removed from its loss mask."""
        chosen = self.algorithm.loss_mask(rollout)
        require_shape(chosen, [rollout.mask.shape], self.algorithm, "loss_mask")
        return replace(rollout, loss_mask=rollout.loss_mask & chosen.to(rollout.loss_mask))

    def _answer_greedily(
        self, number: int, metrics: dict[str, float], episodes: Sequence[Episode] = ()
    ) -> list[Sample]:
        """Greedy answers to some of that step's prompts, if the step is to train against their loops."""
        settings = self.settings
        if not settings.loop_penalty or number <= settings.warmup_steps:
            return []
        stride = max(settings.answers_per_prompt, ROLLOUTS_PER_GREEDY_ANSWER)
        with timed(metrics, "greedy"):
            if episodes:
                return greedy_turns(self.policy, episodes[::stride], number)
            return greedy_samples(self.policy, [row.prompt for row in self.source.prompts_at(number)[::stride]])

    def _penalise_loops(self, greedy: Sequence[Sample]) -> dict[str, float]:
        """Add the gradient against loops and endless answers, which the step's first update applies with its own."""
        metrics: dict[str, float] = {}
        original = self.source.anchors.original or self.source.anchors.start
        weight = self.settings.loop_penalty or 0.0
        with timed(metrics, "loops"):
            metrics |= accumulate_greedy_losses(self.policy, original, self.optimiser, greedy, weight)
        return metrics

    def _learn_and_pace(self, rollout: Rollout, number: int, pacer: Pacer) -> dict[str, float]:
        """Learn from the rollout, measure how far that moved the policy, and adapt the learning rate to it."""
        answers = [rollout.answers[row] for row in measured_rows(rollout)]
        exchanges = [answer.exchange for answer in answers]
        sampled_log_probs = torch.cat([answer.log_probs for answer in answers])

        def kl_from_sampling() -> float:
            return kl_between(sampled_log_probs, self.policy.decoder.log_probs(exchanges), len(answers))

        # Before the update the weights are those that sampled, so any KL that shows is rounding.
        noise = 0.0 if self.policy.hardware.dtype == torch.float32 else kl_from_sampling()
        metrics = self.learn_from(rollout, number)
        with timed(metrics, "pacing"):
            kl = kl_from_sampling()

        movement = self.policy.hardware.group.broadcast(Movement(kl, noise))
        pacer.adapt(movement, self.settings.rate_at(number), has_signal=self._has_signal(rollout))
        metrics["policy/step_kl"] = max(0.0, movement.kl - movement.noise)
        return metrics

    def _has_signal(self, rollout: Rollout) -> bool:
        """Whether there is anything to learn: some tokens count, and answers that are compared differ in score."""
        group_size = self.settings.answers_per_prompt
        if group_size == 1:
            group_size = len(rollout.scores)  # with one answer to a prompt, all answers are compared
        return bool(scores_differ(rollout.scores, group_size).any() and rollout.loss_mask.any())

    def rate_at(self, number: int) -> float:
        pacing_factor = self.pacer.factor if self.pacer else 1.0
        return super().rate_at(number) * pacing_factor

    def state(self) -> dict[str, Tensor]:
        state = super().state()
        if self.pacer:
            state |= self.pacer.state()
        if self._overlap:
            state |= self._overlap.state()
        for name, tensor in self.algorithm.state().items():
            state[ALGORITHM_STATE + name] = tensor
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        if self.pacer:
            self.pacer.restore(state)
        if self._overlap:
            self._overlap.restore(state)
        remembered = {}
        for key, tensor in state.items():
            if key.startswith(ALGORITHM_STATE):
                remembered[key.removeprefix(ALGORITHM_STATE)] = tensor.to(self.policy.hardware.device)
        self.algorithm.restore(remembered)


def require_shape(result: object, allowed: Sequence[torch.Size], algorithm: Algorithm, method: str) -> None:
    """Raise unless an algorithm's method returned a tensor of an allowed shape. Broadcasting would hide a wrong one."""
    if isinstance(result, Tensor) and result.shape in allowed:
        return
    returned = f"one of shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
    wanted = " or ".join(str(list(shape)) for shape in allowed)
    raise InputError(
        f"`{type(algorithm).__name__}.{method}` must return a tensor of shape {wanted}, and returned {returned}."
    )
