"""Rollouts: a batch of answers sampled from the policy, with their scores and log-probabilities.

Shapes: B answers of up to T tokens; R response tokens, end to end.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf_core.data.reasoning import split_reply
from rlhf_core.data.records import PromptRow, as_json
from rlhf_core.data.transcripts import Answer
from rlhf_core.distributed.workers.relay import for_first_worker
from rlhf_core.episodes.play import play, start_playing
from rlhf_core.episodes.types import Environment, Episode, Turn
from rlhf_core.errors import InputError, RlhfError
from rlhf_core.generation.correction import correct
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Score, Scorer, escapes_a_penalty, mean_score, parts_of, score_each, terms_of
from rlhf_core.models.encoding import Exchange
from rlhf_core.policy.advantages import token_rewards, with_abstentions_at_mean
from rlhf_core.policy.objective import batch_at
from rlhf_core.policy.outcomes import episode_curves
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.policy.tracking import timed
from rlhf_core.runtime.console import say_once
from rlhf_core.runtime.hashing import derive_seed


@dataclass(frozen=True)
class Anchors:
    """The frozen policies from which KL is measured. In a first round they are one object."""

    original: Policy | None  # the policy before any round. None when neither the algorithm nor evaluation needs it
    start: Policy | None  # as this round began. None when neither the KL budget nor the reference needs it

    def reference(self, settings: OptimizeSettings) -> Policy:
        """The one that the KL penalty holds the policy to, as `kl.reference` chooses."""
        if self.start is not None and settings.kl.reference == "start":
            return self.start
        assert self.original is not None
        return self.original


@dataclass(frozen=True)
class Bonus:
    """A small reward beside the main one, such as for a format."""

    judge: Scorer
    weight: float
    is_required: bool = False  # whether an answer that it does not score has no reward at all


@dataclass(frozen=True)
class BatchScores:
    """What the judges made of a batch of answers."""

    proxy: list[Score]  # the reward's score of each
    bonuses: list[Score]  # empty if there is no bonus


@dataclass(frozen=True)
class Rollout:
    """B sampled answers, and all that was measured on them. The answers to one prompt are neighbours."""

    prompts: Sequence[PromptRow]  # one for each answer
    answers: Sequence[Turn]
    proxy: list[Score]  # the reward's own score of each answer
    scores: Tensor  # [B]: the proxy, with the bonus and less the penalties. With no verdict, its group's mean
    is_scored: Tensor  # [B]: False where the reward abstained. Such an answer is outside the loss mask
    mask: Tensor  # [B, T]: True for a real token, False for padding
    loss_mask: Tensor  # [B, T]: True for a real token that is learned from
    log_probs: Tensor  # [B, T], under the policy before this step's update
    importance_weights: Tensor  # [B, T]: of each token's loss. All are 1 if that very policy sampled the answers
    reference_log_probs: Tensor  # [B, T]; with no reference, NaN
    metrics: dict[str, float]
    versions: Mapping[str, str]  # the names of the policies and the reward, for the `audit` table
    parts: Mapping[str, Sequence[float | None]] = field(default_factory=dict)  # of the reward, by name, if it has any
    episodes: Sequence[Episode] = ()  # with an environment, the one that each answer is all the turns of

    @property
    def exchanges(self) -> list[Exchange]:
        """Each answer's prompt and response, as token ids."""
        return [answer.exchange for answer in self.answers]

    def token_rewards(self, beta: float) -> Tensor:
        """[B, T]: each real token pays `beta` times its log-ratio to the reference, and the last earns the score."""
        return token_rewards(
            self.log_probs, reference=self.reference_log_probs, scores=self.scores, mask=self.mask, beta=beta
        )

    @property
    def audit(self) -> list[dict[str, object]]:
        """A table with a row for each answer, from which its reward can be traced afterwards."""
        scores = self.scores.tolist()
        is_scored = self.is_scored.tolist()
        log_probs = self.log_probs.tolist()
        reference_log_probs = self.reference_log_probs.tolist()
        has_reference = "policy/kl" in self.metrics
        table: list[dict[str, object]] = []
        for index, answer in enumerate(self.answers):
            length = len(answer.exchange.response)
            table.append(
                {
                    "prompt": as_json(self.prompts[index].prompt),
                    "response": answer.text,
                    "finished": answer.finished,
                    "proxy": self.proxy[index],
                    "score": scores[index] if is_scored[index] else None,
                    "tokens": list(answer.exchange.response),
                    "log_probs": log_probs[index][:length],
                    "reference_log_probs": reference_log_probs[index][:length] if has_reference else None,
                    **{f"parts/{name}": part[index] for name, part in self.parts.items()},
                    **self.versions,
                }
            )
        for row, episode in zip(table, self.episodes, strict=False):
            row |= {"conversation": as_json(episode.messages), "ending": episode.ending}
        return table


def padded(flat: Tensor, mask: Tensor) -> Tensor:
    """Lay out the real tokens' values [R] as [B, T], with zeros for padding."""
    return flat.new_zeros(mask.shape).masked_scatter(mask, flat)


@dataclass(frozen=True)
class RolloutSource:
    """Makes the rollout of each training step: picks prompts, samples answers, scores them, and measures their KL."""

    policy: Policy
    anchors: Anchors
    reward: Scorer
    prompts: Sequence[PromptRow]
    settings: OptimizeSettings
    seed: int
    bonus: Bonus | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    judges_in_background: bool = False  # whether the reward and the bonus may run in a thread, beside training
    environment: Environment | None = None

    def prompts_at(self, step: int) -> list[PromptRow]:
        """The prompts of that step, each repeated once for each answer that it gets."""
        group_size = self.settings.answers_per_prompt
        prompt_count = self.settings.batch_size // group_size
        repeated = []
        for index in batch_at(step, size=prompt_count, count=len(self.prompts), seed=self.seed):
            repeated += [self.prompts[index]] * group_size
        return repeated

    def roll(self, step: int, value_head: torch.nn.Module | None = None) -> Rollout:
        """Make the rollout of that step. With `value_head`, sampling also records that head's value at each token."""
        metrics: dict[str, float] = {}
        recorded = value_head if self._is_exact else None
        with timed(metrics, "sample"):
            episodes = play(
                self.policy,
                self.prompts_at(step),
                derive_seed(self.seed, step),
                value_head=recorded,
                environment=self.environment,
            )
        answers = [episode.answer for episode in episodes]
        with timed(metrics, "reward"):
            verdicts = self.judge(step, [episode.said for episode in episodes])
        rollout = self.rollout_of(step, answers, verdicts, value_head, metrics)
        if self.environment is None:
            return rollout
        return replace(rollout, episodes=episodes, metrics=rollout.metrics | episode_curves(episodes))

    @property
    def _is_exact(self) -> bool:
        """Whether a step's answers come from the very distribution that the step trains."""
        return self.policy.generator.is_exact and not self.settings.overlap

    def start_answers(self, step: int) -> Callable[[], list[Turn]]:
        """Begin to sample that step's answers from the present weights, and return a function that waits for them."""
        prompts = [row.prompt for row in self.prompts_at(step)]
        return start_playing(self.policy, prompts, derive_seed(self.seed, step))

    def judge(self, step: int, answers: Sequence[Answer], *, alone: bool = False) -> BatchScores:
        """Score that step's answers. All processes call this together or, with `alone`, only the first does."""
        rows = self.prompts_at(step)

        def scores_by(judge: Scorer) -> list[Score]:
            return score_each(for_first_worker(judge) if alone else judge, rows, answers)

        return BatchScores(scores_by(self.reward), scores_by(self.bonus.judge) if self.bonus else [])

    def rollout_of(
        self,
        step: int,
        answers: Sequence[Turn],
        verdicts: BatchScores,
        value_head: torch.nn.Module | None,
        metrics: dict[str, float],
    ) -> Rollout:
        """Measure that step's judged answers against the policy and the reference. It adds to `metrics`."""
        proxy = verdicts.proxy
        bonuses = verdicts.bonuses
        texts = [answer.text for answer in answers]
        if self._is_exact:
            importance_weights = torch.cat([torch.ones_like(answer.log_probs) for answer in answers])
        else:
            with timed(metrics, "correction"):
                is_stale = self.settings.overlap and step > 1
                correction = correct(answers, self.policy.decoder, value_head, stale=is_stale)
            answers = correction.samples
            importance_weights = correction.weights
            metrics |= correction.metrics

        log_probs = pad_sequence([answer.log_probs for answer in answers], batch_first=True)
        lengths = torch.tensor([len(answer.log_probs) for answer in answers], device=log_probs.device)
        mask = torch.arange(log_probs.shape[1], device=lengths.device) < lengths[:, None]
        scores, is_scored = self._scores(step, answers, verdicts, metrics)
        parts = parts_of(proxy) | {f"bonus/{name}": part for name, part in parts_of(bonuses).items()}
        metrics |= _curves_of(parts)
        if step == 1:
            _warn_of_silent_rewards(texts, parts)

        with timed(metrics, "reference"):
            if self.settings.method.uses_reference:
                reference_log_probs = self._measure_kl(answers, metrics)
            else:
                reference_log_probs = torch.full_like(log_probs[mask], torch.nan)

        metrics["policy/length"] = float(lengths.float().mean())
        metrics["policy/unfinished"] = fmean(not answer.finished for answer in answers)
        metrics["policy/entropy"] = float(torch.cat([answer.entropies for answer in answers]).mean())
        return Rollout(
            prompts=self.prompts_at(step),
            answers=answers,
            proxy=proxy,
            scores=scores,
            is_scored=is_scored,
            mask=mask,
            loss_mask=mask & is_scored[:, None],
            log_probs=log_probs,
            importance_weights=padded(importance_weights, mask),
            reference_log_probs=padded(reference_log_probs, mask),
            metrics=metrics,
            versions={**self.versions, "policy_step": str(answers[0].policy_version)},
            parts=parts,
        )

    def _scores(
        self, step: int, answers: Sequence[Turn], verdicts: BatchScores, metrics: dict[str, float]
    ) -> tuple[Tensor, Tensor]:
        """Return a rollout's `scores` and `is_scored`, and add their means to `metrics`."""
        settings = self.settings
        as_tensor = answers[0].log_probs.new_tensor
        is_scored = as_tensor([score is not None for score in verdicts.proxy], dtype=torch.bool)
        scores = as_tensor([score or 0.0 for score in verdicts.proxy])
        scores -= settings.length_penalty * as_tensor([len(answer.log_probs) for answer in answers])
        unfinished = as_tensor([not answer.finished for answer in answers])
        scores -= settings.penalty_for_unfinished(self.policy.encoder.format) * unfinished
        terms = terms_of(verdicts.proxy)
        if self.bonus:
            terms += terms_of(verdicts.bonuses, self.bonus.weight)
            scores += self.bonus.weight * as_tensor([bonus or 0.0 for bonus in verdicts.bonuses])
            if self.bonus.is_required:
                is_scored &= as_tensor([bonus is not None for bonus in verdicts.bonuses], dtype=torch.bool)
        prompts = [row.prompt for row in self.prompts_at(step)]
        escapes = escapes_a_penalty(terms, prompts)
        is_scored &= ~as_tensor(escapes, dtype=torch.bool)
        if any(escapes):
            say_once("  A part of the reward penalises some answers and gives others None. If that means 0, return 0.")
        _require_finite(scores, [answer.text for answer in answers], verdicts.proxy, step)

        means = {
            "proxy/reward": mean_score(verdicts.proxy),
            "proxy/bonus": mean_score(verdicts.bonuses),
            "proxy/score": mean_score(scores[is_scored].tolist()),
            "proxy/abstained": 1 - float(is_scored.float().mean()),
        }
        metrics |= {name: mean for name, mean in means.items() if mean is not None}
        if step == 1 and not is_scored.any():
            raise InputError(
                f"The reward gave none of the first {len(answers)} answers a score, so there is nothing to learn from. "
                "A function may return None for them, or they may be too long for a model. Try it on a few answers."
            )
        if not is_scored.all():
            say_once("  The reward gives some answers no score. They teach nothing, and `proxy/abstained` counts them.")
        group_size = settings.answers_per_prompt if settings.answers_per_prompt > 1 else len(answers)
        return with_abstentions_at_mean(scores, is_scored, group_size), is_scored

    def _measure_kl(self, answers: Sequence[Turn], metrics: dict[str, float]) -> Tensor:
        """Add the KL to each frozen policy to `metrics`, and return the reference's log-probabilities [R]."""
        assert self.anchors.original is not None
        reference = self.anchors.reference(self.settings)
        anchor_of_metric = {"policy/kl": self.anchors.original, "policy/kl_to_reference": reference}
        if self.anchors.start is not None:
            anchor_of_metric["policy/kl_to_start"] = self.anchors.start

        exchanges = [answer.exchange for answer in answers]
        sampled_log_probs = torch.cat([answer.log_probs for answer in answers])
        log_probs_under: dict[Policy, Tensor] = {}
        for metric, anchor in anchor_of_metric.items():
            if anchor not in log_probs_under:  # one policy often plays several parts, and is run once
                log_probs_under[anchor] = anchor.decoder.log_probs(exchanges)
            log_ratios = sampled_log_probs - log_probs_under[anchor]
            metrics[metric] = float(log_ratios.sum()) / len(answers)
        return log_probs_under[reference]


def _curves_of(parts: Mapping[str, Sequence[float | None]]) -> dict[str, float]:
    """A metric for each part of the reward: its mean over the answers to which it applies."""
    metrics = {}
    for name, scores in parts.items():
        applicable = [score for score in scores if score is not None]
        if applicable:
            metrics[f"proxy/parts/{name}"] = fmean(applicable)
    return metrics


def _warn_of_silent_rewards(texts: Sequence[str], parts: Mapping[str, Sequence[float | None]]) -> None:
    """Say if most replies leave nothing to score, or if a part of the reward cannot tell them apart."""
    unclosed = sum(not split_reply(text).is_closed for text in texts)
    if unclosed > len(texts) / 2:
        say_once(
            f"  Warning: {unclosed} of the first {len(texts)} replies never finish their reasoning, and so have no "
            "answer. Raise `optimize.max_new_tokens`, or set "
            "`policy.chat_template_kwargs.enable_thinking: false`."
        )
    for name, scores in parts.items():
        if len(scores) > 1 and len(set(scores)) == 1:
            say_once(
                f"  Warning: the reward's part '{name}' is {scores[0]} for all of the first {len(scores)} answers."
            )


def _require_finite(scores: Tensor, texts: Sequence[str], proxy: Sequence[Score], step: int) -> None:
    """Raise, quoting the first such answer, if any score is NaN or infinite."""
    is_finite = scores.isfinite()
    if not is_finite.all():
        row = is_finite.tolist().index(False)
        raise RlhfError(f"Step {step}: the reward for {texts[row][:60]!r} is {proxy[row]}.")
