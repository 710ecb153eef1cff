"""DPO's training step (Rafailov et al. 2023): the reward model's own loss, on the implicit reward β·log(π / π_ref).

Because the loss is the same, ties, vote shares and rankings count as they do for a reward model.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from rlhf_core.data.records import Comparison
from rlhf_core.data.transcripts import answer_in
from rlhf_core.errors import InputError
from rlhf_core.generation.policy import Policy
from rlhf_core.models.decoder import per_response
from rlhf_core.models.encoding import Exchange
from rlhf_core.models.shortening import LONGER_POLICY, report_left_out
from rlhf_core.policy.algorithm import Algorithm, algorithm_of
from rlhf_core.policy.algorithms.stored_answers import with_loss_masks
from rlhf_core.policy.objective import Objective, OfflineSource, Step, batch_at
from rlhf_core.reward.losses import Target, comparison_loss, pair_targets
from rlhf_core.runtime.reporter import Reporter


@dataclass(frozen=True)
class EncodedComparison:
    """One comparison, as tokens."""

    exchanges: list[Exchange]  # one for each of its responses
    targets: list[Target]  # for each pair of them, how the votes fell


class DPO(Objective):
    """Each step makes one update on a batch of stored comparisons."""

    def __init__(self, source: OfflineSource) -> None:
        super().__init__(source.policy, source.settings, source.seed)
        settings = source.settings
        self.decoder = source.policy.decoder.untempered()
        self.reference = source.reference.decoder.untempered()
        algorithm = algorithm_of(settings)
        self.examples, identical_pairs = _encode(source.comparisons, source.policy, algorithm, source.reporter)
        ratings = sum(comparison.share_good is not None for comparison in source.comparisons)
        if ratings and not self.examples:
            raise InputError(f"`dpo` learns from pairs, and these are {ratings:,} lone ratings. Use `kto`, or `ppo`.")
        if not self.examples:
            raise InputError(
                "No training comparison has two different answers. Add data. With "
                "thinking switched off, answers that differ only in their reasoning are the same."
            )
        # `batch_size` counts responses, as it does for the other methods.
        responses_per_example = fmean(len(example.exchanges) for example in self.examples)
        self.examples_per_step = max(1, round(settings.batch_size / responses_per_example))

        epochs = settings.steps * self.examples_per_step / len(self.examples)
        message = (
            f"  {len(self.examples):,} comparisons, {self.examples_per_step} in a step: {epochs:.1f} passes over them."
        )
        if identical_pairs:
            message += f" Dropped {identical_pairs:,} pair(s) whose answers are identical."
        if ratings:
            message += f" {ratings:,} rating(s) count only through the pairs that they give; `kto` learns from all."
        source.reporter.say(message)

    def step(self, number: int) -> Step:
        rows = batch_at(number, size=self.examples_per_step, count=len(self.examples), seed=self.seed)
        metrics = self.accumulate_gradients([self.examples[row] for row in rows])
        metrics |= self.update(number)
        return Step(metrics)

    def accumulate_gradients(self, batch: Sequence[EncodedComparison]) -> dict[str, float]:
        """Add the gradient of the batch's mean loss, a micro-batch of whole comparisons at a time. Returns metrics."""
        hardware = self.policy.hardware
        exchanges = _exchanges_of(batch)
        reference_log_probs = per_response(self.reference.log_probs(exchanges), exchanges)
        reference_by_example = _split_by_example(reference_log_probs, batch)

        totals: Counter[str] = Counter()
        for part in self.decoder.trunk.passes_over([example.exchanges for example in batch]):
            examples = batch[part.rows]
            loss_of_log_probs = partial(
                self._loss,
                examples=examples,
                reference_log_probs=torch.cat(reference_by_example[part.rows]),
                weight=part.weight / len(batch),
                totals=totals,
            )
            self.optimiser.backward(self.decoder.loss_of_responses(_exchanges_of(examples), loss_of_log_probs))
        return hardware.group.total(totals)

    def _loss(
        self,
        log_probs: Tensor,
        *,
        examples: Sequence[EncodedComparison],
        reference_log_probs: Tensor,
        weight: float,
        totals: Counter[str],
    ) -> Tensor:
        """The examples' weighted loss, given each whole response's log-probability. Adds their metrics to `totals`."""
        settings = self.settings.dpo
        implicit_rewards = settings.beta * (log_probs - reference_log_probs)
        losses = []
        for example, rewards in zip(examples, _split_by_example(implicit_rewards, examples), strict=True):
            loss = weight * comparison_loss(rewards[:, None], example.targets, smoothing=settings.label_smoothing).sum()
            losses.append(loss)
            margin = _margin(rewards.tolist(), example.targets)
            totals.update({"policy/loss": float(loss.detach()), "proxy/margin": weight * margin})
        return torch.stack(losses).sum()


def _encode(
    comparisons: Sequence[Comparison], policy: Policy, algorithm: Algorithm, reporter: Reporter
) -> tuple[list[EncodedComparison], int]:
    """Tokenise the comparisons that fit. Also counts the pairs dropped because both responses give the same tokens."""
    comparisons = [comparison for comparison in comparisons if comparison.share_good is None]
    examples = []
    identical_pairs = 0
    too_long = 0
    for comparison in comparisons:
        exchanges = [policy.conversation(comparison.prompt, answer_in(response)) for response in comparison.responses]
        if not policy.can_read(*exchanges):
            too_long += 1
            continue
        identical_pairs += sum(exchanges[pair.first] == exchanges[pair.second] for pair in comparison.pairs())
        targets = pair_targets(comparison, exchanges)
        if targets:
            prompts = [comparison.prompt_of(response) for response in comparison.responses]
            examples.append(
                EncodedComparison(with_loss_masks(algorithm, prompts, comparison.texts, exchanges), targets)
            )
    report_left_out(too_long, len(comparisons), "comparisons", policy.context, LONGER_POLICY, reporter.say)
    return examples, identical_pairs


def _exchanges_of(examples: Sequence[EncodedComparison]) -> list[Exchange]:
    return [exchange for example in examples for exchange in example.exchanges]


def _split_by_example(values: Tensor, examples: Sequence[EncodedComparison]) -> tuple[Tensor, ...]:
    """Split one value for each response into one tensor for each example."""
    return values.split([len(example.exchanges) for example in examples])


def _margin(rewards: Sequence[float], targets: Sequence[Target]) -> float:
    """By how much the preferred responses' implicit rewards lead, over one comparison's pairs."""
    leads = []
    for target in targets:
        preference = 2 * target.point - 1  # 1 if every vote is for the first response, -1 if for the second
        leads.append(target.weight * preference * (rewards[target.first] - rewards[target.second]))
    return sum(leads)
