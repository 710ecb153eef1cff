"""KTO's training step (Ethayarajh et al. 2024), which learns from answers that are each called good or bad.

An answer's log-ratio is r = log π - log π_ref. The baseline z estimates the policy's KL from the reference.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rlhf_core.data.records import Comparison, Prompt
from rlhf_core.errors import InputError
from rlhf_core.models.decoder import per_response
from rlhf_core.models.encoding import Exchange
from rlhf_core.models.shortening import LONGER_POLICY, report_left_out
from rlhf_core.policy.algorithm import algorithm_of
from rlhf_core.policy.algorithms.stored_answers import with_loss_masks
from rlhf_core.policy.objective import Objective, OfflineSource, Step, batch_at
from rlhf_core.policy.settings import KtoSettings

MOST_GOOD_TO_BAD = 4 / 3  # the good answers' total weight should be from 1 to this many times the bad answers'


@dataclass(frozen=True)
class RatedAnswer:
    prompt: Prompt
    text: str
    good: bool


@dataclass(frozen=True)
class LossWeights:
    """Of the loss on one good answer, and on one bad answer."""

    good: float
    bad: float


def rated_answers(comparisons: Sequence[Comparison]) -> list[RatedAnswer]:
    """Every rating, and each other answer that won more votes than it lost, or fewer.

    A rated answer may also be in a pair that was made from its rating, and does not count again for that.
    """
    answers = []
    for rating in comparisons:
        for vote in rating.votes:
            if vote.good is not None:
                answers.append(RatedAnswer(rating.prompt_of(rating.responses[0]), rating.texts[0], vote.good))
    already_rated = {(answer.prompt, answer.text) for answer in answers}

    for comparison in comparisons:
        for response, lead in zip(comparison.responses, comparison.leads(), strict=True):
            prompt = comparison.prompt_of(response)
            if lead and (prompt, response.text) not in already_rated:
                answers.append(RatedAnswer(prompt, response.text, good=lead > 0))
    return answers


def balanced_weights(good_count: int, bad_count: int, settings: KtoSettings) -> LossWeights:
    """The recipe's weights or, if it gives neither, weights that raise the rarer kind until the two are in balance."""
    if settings.good_weight or settings.bad_weight:
        return LossWeights(good=settings.good_weight or 1.0, bad=settings.bad_weight or 1.0)
    good_to_bad = good_count / bad_count
    return LossWeights(good=max(1.0, 1 / good_to_bad), bad=max(1.0, good_to_bad / MOST_GOOD_TO_BAD))


def kto_losses(log_ratios: Tensor, is_good: Tensor, baseline: float, beta: float, weights: LossWeights) -> Tensor:
    """Each answer's loss: λ_good·(1 - sigmoid(β·(r - z))) if it is good, and else λ_bad·(1 - sigmoid(β·(z - r)))."""
    gains = beta * (log_ratios - baseline)
    return torch.where(is_good, weights.good * (1 - gains.sigmoid()), weights.bad * (1 - (-gains).sigmoid()))


class KTO(Objective):
    """Each step makes one update on a batch of rated answers."""

    def __init__(self, source: OfflineSource) -> None:
        super().__init__(source.policy, source.settings, source.seed)
        self.decoder = source.policy.decoder.untempered()
        self.reference = source.reference.decoder.untempered()
        answers = rated_answers(source.comparisons)
        policy = source.policy
        algorithm = algorithm_of(source.settings)
        exchanges = [policy.exchange(answer.prompt, answer.text) for answer in answers]
        rows = [row for row, exchange in enumerate(exchanges) if policy.can_read(exchange)]
        too_long = len(answers) - len(rows)
        report_left_out(too_long, len(answers), "rated answers", policy.context, LONGER_POLICY, source.reporter.say)
        self.exchanges: list[Exchange] = []
        for row in rows:
            self.exchanges += with_loss_masks(algorithm, [answers[row].prompt], [answers[row].text], [exchanges[row]])
        self.is_good = [answers[row].good for row in rows]

        good_count = sum(self.is_good)
        bad_count = len(rows) - good_count
        counts = f"{good_count:,} good and {bad_count:,} bad answers"
        if not good_count or not bad_count:
            raise InputError(f"The training side has {counts}, and `kto` needs some of each. Add ratings.")
        self.weights = balanced_weights(good_count, bad_count, self.settings.kto)
        passes = self.settings.steps * self.settings.batch_size / len(rows)
        source.reporter.say(
            f"  {counts}, weighing {self.weights.good:.2f} and {self.weights.bad:.2f}: {passes:.1f} passes over them."
        )

    def step(self, number: int) -> Step:
        rows = batch_at(number, size=self.settings.batch_size, count=len(self.exchanges), seed=self.seed)
        exchanges = [self.exchanges[row] for row in rows]
        metrics = self.accumulate_gradients(exchanges, [self.is_good[row] for row in rows])
        return Step(metrics | self.update(number))

    def accumulate_gradients(self, exchanges: Sequence[Exchange], is_good: Sequence[bool]) -> dict[str, float]:
        """Add the gradient of the batch's mean loss, a micro-batch at a time. Returns metrics."""
        hardware = self.policy.hardware
        baseline = self.baseline(exchanges)
        reference_log_probs = per_response(self.reference.log_probs(exchanges), exchanges)
        verdicts = torch.tensor(is_good, device=hardware.device)

        totals: Counter[str] = Counter()
        for part in self.decoder.trunk.passes(exchanges):
            loss_of_log_probs = partial(
                self._loss,
                reference_log_probs=reference_log_probs[part.rows],
                is_good=verdicts[part.rows],
                baseline=baseline,
                weight=part.weight / len(exchanges),
                totals=totals,
            )
            self.optimiser.backward(self.decoder.loss_of_responses(exchanges[part.rows], loss_of_log_probs))
        return hardware.group.total(totals) | {"policy/kto_baseline": baseline}

    def baseline(self, exchanges: Sequence[Exchange]) -> float:
        """z: the mean log-ratio, at least 0, of each answer to its neighbour's prompt, which no rating has pushed."""
        neighbours = [*exchanges[1:], exchanges[0]]
        mismatched = [
            Exchange(one.prompt, other.response[: self.policy.context - len(one.prompt)])
            for one, other in zip(exchanges, neighbours, strict=True)
        ]
        log_ratios = self.decoder.log_probs(mismatched) - self.reference.log_probs(mismatched)
        return max(0.0, float(log_ratios.sum()) / len(mismatched))

    def _loss(
        self,
        log_probs: Tensor,
        *,
        reference_log_probs: Tensor,
        is_good: Tensor,
        baseline: float,
        weight: float,
        totals: Counter[str],
    ) -> Tensor:
        """The answers' weighted loss, given each one's log-probability. Adds their metrics to `totals`."""
        beta = self.settings.kto.beta
        log_ratios = log_probs - reference_log_probs
        loss = weight * kto_losses(log_ratios, is_good, baseline, beta, self.weights).sum()
        rewards = beta * log_ratios.detach()
        margin = 2 * weight * rewards.where(is_good, -rewards).sum()  # in an even batch, good's mean less bad's
        totals.update({"policy/loss": float(loss.detach()), "proxy/margin": float(margin)})
        return loss
