"""PPO with its four roles: policy, reference, reward and critic."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf_core.distributed.optimiser import Optimiser
from rlhf_core.kernels.head import TokenLoss
from rlhf_core.models.trunk import Episode
from rlhf_core.policy.advantages import explained_variance, gae, less_prompt_baseline, token_rewards, whiten
from rlhf_core.policy.critic import Critic
from rlhf_core.policy.losses import clipped_objective, clipped_value_loss, token_weights
from rlhf_core.policy.rollout import Rollout, RolloutSource, spread, timed
from rlhf_core.policy.updates import Penalised, minibatches, over_updates, ratio_metrics, require_same_distribution


@dataclass(frozen=True)
class Targets:
    """What an update aims at, [B, T] for a rollout or [R] for a micro-batch."""

    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor

    def select(self, rows: Sequence[int], mask: Tensor) -> "Targets":
        return Targets(*torch.stack(list(vars(self).values()))[:, list(rows)][:, mask])


@dataclass(frozen=True)
class Estimate:
    targets: Targets
    critic_loss: float | None  # if the critic already holds its gradient for the first update


@dataclass(frozen=True)
class Learners:
    policy: bool
    critic: bool


BOTH, CRITIC = Learners(policy=True, critic=True), Learners(policy=False, critic=True)
# A shared critic is one linear layer that starts at zero. At a whole policy's rate it would hardly move in a round.
HEAD_RATE_TIMES_WIDTH = 0.1


class PPO(Penalised):
    def __init__(self, source: RolloutSource, critic: Critic) -> None:
        super().__init__(source)
        self.critic, settings = critic, self.settings
        if critic.trunk:
            self.prepare(critic.trunk.layers, critic.trunk)
        self._critic_rate = settings.critic.learning_rate  # None: it follows the policy's
        if self._critic_rate is None and settings.is_paced and critic.trunk is None:
            self._critic_rate = HEAD_RATE_TIMES_WIDTH / critic.head.in_features
        self.critic_optimiser = Optimiser(
            "critic",
            critic.parameters(),
            self.policy.hardware,
            self._critic_rate or self.first_rate,
            settings.max_grad_norm,
            settings.epsilon,
        )

    def roll(self, number: int) -> Rollout:
        return self.source.roll(number, None if self.critic.trunk else self.critic.head)

    def learn_from(self, rollout: Rollout, number: int) -> dict[str, float]:
        metrics = {"policy/beta": self.beta}
        with timed(metrics, "critic"):
            # When the first update takes the whole rollout, the pass that measures values can be its critic's too.
            estimate = self.estimate(rollout, learn=self.settings.minibatches == 1)
        with timed(metrics, "update"):
            metrics |= self.learn(rollout, estimate, number)
        real, targets = rollout.mask, estimate.targets
        metrics["critic/explained_variance"] = explained_variance(targets.values[real], targets.returns[real])
        self.adapt_beta(rollout)
        return metrics

    def estimate(self, rollout: Rollout, *, learn: bool = False) -> Estimate:
        """With `learn`, a separate critic also takes its gradient: returns need only their own episode's values."""
        mask, settings, trunk = rollout.mask, self.settings, self.critic.trunk
        rewards = token_rewards(rollout.log_probs, rollout.reference_log_probs, rollout.scores, mask, self.beta)
        values, loss = pad_sequence([answer.values for answer in rollout.answers], batch_first=True), 0.0
        weights, group = token_weights(mask, per_sequence=settings.average == "sequence"), self.policy.hardware.group
        if trunk is not None:
            values.zero_()
            for part in trunk.passes(rollout.episodes):
                rows, real = part.rows, mask[part.rows]
                with torch.set_grad_enabled(learn):
                    own = self.critic.values(trunk.response_hidden(rollout.episodes[rows]))
                values[rows] += part.weight * (found := spread(own.detach(), real))
                if learn:
                    returns = found + gae(rewards[rows], found, real, settings.gamma, settings.gae_lambda)
                    loss += self._fit_critic(own, own.detach(), returns[real], part.weight * weights[rows][real])
            group.add_up([values])
        advantages = gae(rewards, values, mask, settings.gamma, settings.gae_lambda)
        returns = advantages + values
        if settings.is_paced and settings.answers_per_prompt > 1:
            advantages = less_prompt_baseline(advantages, mask, settings.answers_per_prompt)
        targets = Targets(rollout.log_probs, values, whiten(advantages, mask), returns)
        return Estimate(targets, group.total({"loss": loss})["loss"] if trunk and learn else None)

    def learn(self, rollout: Rollout, estimate: Estimate, number: int) -> dict[str, float]:
        """A separate critic goes first, so that its gradients are freed before the policy's are made."""
        settings, targets, separate = self.settings, estimate.targets, self.critic.trunk is not None
        warming_up = number <= settings.critic.warmup_steps
        schedule = settings.rate_at(number) if self._critic_rate else self.rate_at(number)
        updates: list[dict[str, float]] = []
        for rows in minibatches(settings, self.source.seed, number):
            loss = None if updates else estimate.critic_loss
            if separate and loss is None:
                loss = self.accumulate_gradients(rollout, targets, rows, CRITIC)["critic/loss"]
            norm = self.critic_optimiser.step(schedule) if separate else None
            measured = self.accumulate_gradients(rollout, targets, rows, Learners(not warming_up, not separate))
            if not updates:
                require_same_distribution(measured["policy/sampler_gap"], self.policy.hardware.dtype)
            measured["critic/loss"] += loss or 0.0
            measured["critic/grad_norm"] = self.critic_optimiser.step(schedule) if norm is None else norm
            updates.append(measured | ({"policy/grad_norm": 0.0} if warming_up else self.update(number, len(updates))))
        return over_updates(updates)

    def accumulate_gradients(
        self, rollout: Rollout, targets: Targets, rows: Sequence[int], learners: Learners = BOTH
    ) -> dict[str, float]:
        """Add one minibatch's gradients, a micro-batch at a time."""
        mask, episodes = rollout.mask[list(rows)], [rollout.answers[row].episode for row in rows]
        weights = token_weights(mask, per_sequence=self.settings.average == "sequence")
        totals: Counter[str] = Counter()
        for part in self.policy.decoder.trunk.passes(episodes):
            own, real = part.rows, mask[part.rows]
            selected = targets.select(rows[own], real)
            totals.update(self._backward(episodes[own], selected, part.weight * weights[own][real], learners))
        return self.policy.hardware.group.total(totals)

    def _backward(
        self, episodes: Sequence[Episode], targets: Targets, weights: Tensor, learners: Learners
    ) -> dict[str, float]:
        settings, decoder, trunk = self.settings, self.policy.decoder, self.critic.trunk

        def policy_loss(tokens: slice, log_probs: Tensor, entropy: Tensor) -> Tensor:
            old, advantages = targets.log_probs[tokens], targets.advantages[tokens]
            gain = clipped_objective(log_probs, old, advantages, settings.clip, settings.clip_high)
            return -(weights[tokens] * (gain + settings.entropy_bonus * entropy)).sum()

        loss, log_probs, hidden, value_loss = weights.new_zeros(()), targets.log_probs, None, 0.0
        if learners.policy:
            scored = decoder.loss(episodes, TokenLoss(policy_loss, uses_entropy=settings.entropy_bonus > 0))
            loss, log_probs, hidden = scored.loss, scored.log_probs, scored.hidden
            self.optimiser.require_finite(loss, "loss")
            if trunk is not None:
                self.optimiser.backward(loss)  # frees the policy's activations before the critic's are made
                loss = loss.detach()
        if learners.critic:
            if trunk is not None:
                hidden = trunk.response_hidden(episodes)
            elif hidden is None:
                with torch.no_grad():
                    hidden = decoder.trunk.response_hidden(episodes)
            value_loss = self._fit_critic(self.critic.values(hidden), targets.values, targets.returns, weights, loss)

        losses = {"policy/loss": float(loss.detach()), "critic/loss": value_loss}
        return losses | ratio_metrics(log_probs - targets.log_probs, weights, settings.clip)

    def _fit_critic(
        self, values: Tensor, old: Tensor, returns: Tensor, weights: Tensor, plus: Tensor | int = 0
    ) -> float:
        """`plus` is the policy's loss: on a shared trunk, one backward pass serves both."""
        loss = (weights * clipped_value_loss(values, old, returns, self.settings.critic.clip)).sum()
        self.critic_optimiser.backward(self.settings.critic.coefficient * loss + plus)
        return float(loss.detach())

    def state(self) -> dict[str, Tensor]:
        return super().state() | self.critic_optimiser.state(weights=True)

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        self.critic_optimiser.restore(state)
