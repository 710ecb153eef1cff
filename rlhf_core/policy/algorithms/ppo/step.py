"""PPO's training step (Schulman et al. 2017), with its four models: policy, reference, reward and critic.

The critic is either separate, with a transformer (a trunk) of its own, or shared: a linear head on the policy's.
Shapes: B answers of up to T tokens; R response tokens of a micro-batch, end to end.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from rlhf_core.distributed.optimiser import Optimiser
from rlhf_core.judges.model import reward_model_of
from rlhf_core.models.encoding import Exchange
from rlhf_core.models.trunk import Trunk
from rlhf_core.policy.advantages import explained_variance, gae, less_prompt_baseline, whiten
from rlhf_core.policy.algorithms.policy_gradient.losses import clipped_value_loss
from rlhf_core.policy.algorithms.policy_gradient.updates import (
    MicroBatch,
    PolicyGradientObjective,
    PolicyTargets,
    mean_over_updates,
    minibatches,
    ratio_metrics,
    require_same_distribution,
)
from rlhf_core.policy.algorithms.ppo.critic import Critic
from rlhf_core.policy.rollout import Rollout, RolloutSource, padded
from rlhf_core.policy.tracking import timed
from rlhf_core.reward.ensemble import Ensemble

# A shared critic is one linear layer that starts at zero. At a whole policy's rate it would hardly move in a round.
HEAD_RATE_TIMES_WIDTH = 0.1


@dataclass(frozen=True)
class Targets:
    """The fixed inputs of the policy's and the critic's losses on one rollout. All are [B, T]."""

    policy: PolicyTargets
    values: Tensor  # the critic's, before it learned from this rollout
    returns: Tensor  # what the critic should have predicted


@dataclass(frozen=True)
class CriticPass:
    """The result of running the critic over a rollout."""

    targets: Targets
    critic_loss: float | None  # not None if the critic already holds its gradient for the first update


class PPO(PolicyGradientObjective):
    """Estimates a rollout's advantages with the critic, and then updates both policy and critic on each minibatch."""

    def __init__(self, source: RolloutSource, critic: Critic) -> None:
        super().__init__(source)
        settings = self.settings
        self.critic = critic
        if critic.trunk is not None:
            self.freeze_and_shard(critic.trunk.layers, critic.trunk)
        self._critic_rate = settings.critic.learning_rate  # None: it follows the policy's
        is_shared = critic.trunk is None
        if self._critic_rate is None and is_shared:
            self._critic_rate = HEAD_RATE_TIMES_WIDTH / critic.head.in_features
        self.critic_optimiser = Optimiser(
            "critic",
            critic.parameters(),
            self.policy.hardware,
            learning_rate=self._critic_rate or self.first_rate,
            max_grad_norm=settings.max_grad_norm,
            eps=settings.epsilon,
        )

    @classmethod
    def with_new_critic(cls, source: RolloutSource) -> Self:
        """Make PPO with the kind of critic that the settings ask for."""
        settings = source.settings
        reward_model = reward_model_of(source.reward)
        if isinstance(reward_model, Ensemble):
            reward_model = reward_model.models[0]
        critic = Critic.create(source.policy, reward_model, shared=not settings.has_separate_critic, lora=settings.lora)
        return cls(source, critic)

    @property
    def value_head(self) -> nn.Module | None:
        """A shared critic's values are taken with the rollout's log-probabilities, which saves a forward pass."""
        return self.critic.head if self.critic.trunk is None else None

    def learn_from(self, rollout: Rollout, number: int) -> dict[str, float]:
        metrics = {"policy/beta": self.beta}
        with timed(metrics, "critic"):
            # When the first update takes the whole rollout, the pass that measures values can be its critic's too.
            estimate = self.estimate(rollout, learn=self.settings.minibatches == 1)
        with timed(metrics, "update"):
            metrics |= self.learn(rollout, estimate, number)
        values = estimate.targets.values[rollout.loss_mask]
        returns = estimate.targets.returns[rollout.loss_mask]
        metrics["critic/explained_variance"] = explained_variance(values, returns) if len(values) else 0.0
        self.adapt_beta(rollout)
        return metrics

    def estimate(self, rollout: Rollout, *, learn: bool = False) -> CriticPass:
        """Compute each token's value, advantage and return. With `learn`, a separate critic also takes its gradient."""
        settings = self.settings
        rewards = rollout.token_rewards(self.beta)
        if self.critic.trunk is None:
            values = pad_sequence([answer.values for answer in rollout.answers], batch_first=True)
            critic_loss = None
        else:
            values, critic_loss = self._run_separate_critic(self.critic.trunk, rollout, rewards, learn=learn)

        advantages = gae(rewards, values, mask=rollout.mask, gamma=settings.gamma, gae_lambda=settings.gae_lambda)
        returns = advantages + values
        if settings.answers_per_prompt > 1:
            advantages = less_prompt_baseline(advantages, rollout.loss_mask, settings.answers_per_prompt)
        advantages = whiten(advantages, rollout.loss_mask)
        policy_targets = PolicyTargets(rollout.log_probs, rollout.reference_log_probs, advantages)
        return CriticPass(Targets(policy_targets, values, returns), critic_loss)

    def _run_separate_critic(
        self, trunk: Trunk, rollout: Rollout, rewards: Tensor, *, learn: bool
    ) -> tuple[Tensor, float | None]:
        """Return the values [B, T] and, with `learn`, the critic's loss, whose gradient has then been added.

        An exchange's returns need only its own values, so each micro-batch can learn as soon as it has been measured.
        """
        settings = self.settings
        processes = self.policy.hardware.group
        exchanges = rollout.exchanges
        weights = self.loss_weights(rollout.loss_mask)
        values = torch.zeros_like(rollout.log_probs)
        loss = 0.0
        for part in trunk.passes(exchanges):
            real = rollout.mask[part.rows]
            with torch.set_grad_enabled(learn):
                predicted = self.critic.values(trunk.response_hidden(exchanges[part.rows]))
            part_values = padded(predicted.detach(), real)
            values[part.rows] += part.weight * part_values
            if learn:
                advantages = gae(
                    rewards[part.rows], part_values, mask=real, gamma=settings.gamma, gae_lambda=settings.gae_lambda
                )
                returns = part_values + advantages
                part_weights = part.weight * weights[part.rows][real]
                loss += self._backward_critic(
                    predicted, old_values=predicted.detach(), returns=returns[real], weights=part_weights
                )
        processes.add_up([values])
        if not learn:
            return values, None
        return values, processes.total({"loss": loss})["loss"]

    def learn(self, rollout: Rollout, estimate: CriticPass, number: int) -> dict[str, float]:
        """Update the critic and the policy on each minibatch of each epoch. Returns the updates' mean metrics."""
        is_warming_up = number <= self.settings.critic.warmup_steps  # only the critic learns
        updates: list[dict[str, float]] = []
        for rows in minibatches(self.settings, self.source.seed, number):
            is_first = not updates
            critic_metrics = None
            if self.critic.trunk is not None:
                # A separate critic goes first, so that its gradients are freed before the policy's are made.
                known_loss = estimate.critic_loss if is_first else None
                critic_metrics = self._update_separate_critic(rollout, estimate.targets, rows, number, known_loss)

            measured = self.accumulate_gradients(
                rollout, estimate.targets, rows, policy=not is_warming_up, critic=self.critic.trunk is None
            )
            if is_first:
                require_same_distribution(measured["policy/sampler_gap"], self.policy.hardware.dtype)
            if critic_metrics is None:
                critic_metrics = {"critic/grad_norm": self._step_critic(number)}
            measured |= critic_metrics

            if is_warming_up:
                measured["policy/grad_norm"] = 0.0
            else:
                measured |= self.update(number, len(updates))
            updates.append(measured)
        return mean_over_updates(updates)

    def _update_separate_critic(
        self, rollout: Rollout, targets: Targets, rows: Sequence[int], number: int, loss: float | None
    ) -> dict[str, float]:
        """Update the critic on one minibatch. `loss` is not None if the gradient has been added already."""
        if loss is None:
            loss = self.accumulate_gradients(rollout, targets, rows, policy=False)["critic/loss"]
        return {"critic/loss": loss, "critic/grad_norm": self._step_critic(number)}

    def _step_critic(self, number: int) -> float:
        """Apply the critic's gradients, and return their norm. A critic with a rate of its own is not paced."""
        schedule = self.settings.rate_at(number) if self._critic_rate else self.rate_at(number)
        return self.critic_optimiser.step(schedule)

    def accumulate_gradients(
        self, rollout: Rollout, targets: Targets, rows: Sequence[int], *, policy: bool = True, critic: bool = True
    ) -> dict[str, float]:
        """Add one minibatch's gradients for the policy, the critic or both, a micro-batch at a time."""
        totals: Counter[str] = Counter()
        for batch in self.micro_batches(rollout, rows):
            totals.update(self._backward(batch, targets, policy=policy, critic=critic))
        return self.policy.hardware.group.total(totals)

    def _backward(self, batch: MicroBatch, targets: Targets, *, policy: bool, critic: bool) -> dict[str, float]:
        """Add one micro-batch's gradients, and return its share of the minibatch's metrics."""
        policy_targets = targets.policy.of(batch)
        policy_loss = batch.weights.new_zeros(())
        log_probs = policy_targets.old_log_probs
        policy_hidden = None
        if policy:
            scored = self.policy.decoder.loss(batch.exchanges, self.policy_loss(policy_targets, batch.policy_weights))
            policy_loss = scored.loss
            log_probs = scored.log_probs
            policy_hidden = scored.hidden
            self.optimiser.require_finite(policy_loss, "loss")
            if self.critic.trunk is not None:
                self.optimiser.backward(policy_loss)  # frees the policy's activations before the critic's are made
                policy_loss = policy_loss.detach()

        critic_loss = 0.0
        if critic:
            old_values, returns = batch.tokens_of(targets.values, targets.returns)
            values = self.critic.values(self._critic_hidden(batch.exchanges, policy_hidden))
            critic_loss = self._backward_critic(
                values, old_values=old_values, returns=returns, weights=batch.weights, policy_loss=policy_loss
            )

        metrics = {"policy/loss": float(policy_loss.detach()), "critic/loss": critic_loss}
        log_ratio = log_probs - policy_targets.old_log_probs
        return metrics | ratio_metrics(log_ratio, batch.weights, self.settings.clip, self.settings.clip_high)

    def _critic_hidden(self, exchanges: Sequence[Exchange], policy_hidden: Tensor | None) -> Tensor:
        """The hidden states that the critic's head reads. `policy_hidden` is None if the policy has not been run."""
        if self.critic.trunk is not None:
            return self.critic.trunk.response_hidden(exchanges)
        if policy_hidden is not None:
            return policy_hidden
        with torch.no_grad():  # during warm-up, a shared critic must not train the policy's layers
            return self.policy.decoder.trunk.response_hidden(exchanges)

    def _backward_critic(
        self, values: Tensor, old_values: Tensor, returns: Tensor, weights: Tensor, policy_loss: Tensor | int = 0
    ) -> float:
        """Add the gradient of the critic's loss, and return that loss.

        On a shared trunk `policy_loss` still has its graph, and one backward pass serves both losses.
        """
        settings = self.settings.critic
        loss = (weights * clipped_value_loss(values, old_values, returns, settings.clip)).sum()
        self.critic_optimiser.backward(settings.coefficient * loss + policy_loss)
        return float(loss.detach())

    def state(self) -> dict[str, Tensor]:
        return super().state() | self.critic_optimiser.state()

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        self.critic_optimiser.restore(state)
