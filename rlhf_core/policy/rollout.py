"""One batch of answers from the policy, with everything that was measured on it."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf_core.data.records import PromptRow, as_json
from rlhf_core.errors import RlhfError
from rlhf_core.generation.policy import Answer, Policy
from rlhf_core.hashing import derive_seed
from rlhf_core.judges.base import Scorer, score_each
from rlhf_core.models.trunk import Episode
from rlhf_core.policy.objective import batch_at
from rlhf_core.policy.settings import OptimizeSettings


@contextmanager
def timed(metrics: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[f"time/{phase}"] = time.perf_counter() - start


@dataclass(frozen=True)
class Anchors:
    """The frozen policies from which KL is measured. In a first round they are one object."""

    original: Policy | None  # None when neither the method nor gold needs it
    start: Policy | None  # None when neither the KL budget nor the reference needs it

    def reference(self, settings: OptimizeSettings) -> Policy:
        reference = self.start if self.start and settings.kl.reference == "start" else self.original
        assert reference is not None
        return reference


@dataclass(frozen=True)
class Bonus:
    """A small reward beside the main one, such as for a format."""

    judge: Scorer
    weight: float


@dataclass(frozen=True)
class Rollout:
    """B responses of up to T tokens."""

    prompts: Sequence[PromptRow]
    answers: Sequence[Answer]
    proxy: list[float]
    scores: Tensor  # [B]: the proxy, with the bonus and less the penalties
    mask: Tensor  # [B, T]
    log_probs: Tensor  # [B, T], kept from sampling
    reference_log_probs: Tensor  # [B, T]; with no reference, NaN
    metrics: dict[str, float]
    versions: Mapping[str, str]  # of the models that had a part in it

    @property
    def episodes(self) -> list[Episode]:
        return [answer.episode for answer in self.answers]

    @property
    def audit(self) -> list[dict[str, object]]:
        scores, own, reference = (x.tolist() for x in (self.scores, self.log_probs, self.reference_log_probs))
        measured = "policy/kl" in self.metrics
        return [
            {
                "prompt": as_json(row.prompt),
                "response": answer.text,
                "finished": answer.finished,
                "proxy": self.proxy[index],
                "score": scores[index],
                "tokens": list(answer.episode.response),
                "log_probs": own[index][: len(answer.episode.response)],
                "reference_log_probs": reference[index][: len(answer.episode.response)] if measured else None,
                **self.versions,
            }
            for index, (row, answer) in enumerate(zip(self.prompts, self.answers, strict=True))
        ]


def spread(flat: Tensor, mask: Tensor) -> Tensor:
    """[R] values of the real tokens as [B, T]."""
    return flat.new_zeros(mask.shape).masked_scatter(mask, flat)


@dataclass(frozen=True)
class RolloutSource:
    policy: Policy
    anchors: Anchors
    reward: Scorer
    prompts: Sequence[PromptRow]
    settings: OptimizeSettings
    seed: int
    bonus: Bonus | None = None
    versions: Mapping[str, str] = field(default_factory=dict)

    def prompts_at(self, step: int) -> list[PromptRow]:
        group = self.settings.answers_per_prompt
        rows = batch_at(step, self.settings.batch_size // group, len(self.prompts), self.seed)
        return [self.prompts[row] for row in rows for _ in range(group)]

    def roll(self, step: int, value_head: torch.nn.Module | None = None) -> Rollout:
        metrics: dict[str, float] = {}
        rows = self.prompts_at(step)
        with timed(metrics, "sample"):
            answers = self.policy.answer([row.prompt for row in rows], derive_seed(self.seed, step), value_head)
        with timed(metrics, "reward"):
            proxy = score_each(self.reward, rows, [answer.text for answer in answers])
            bonus = score_each(self.bonus.judge, rows, [answer.text for answer in answers]) if self.bonus else []
        log_probs = pad_sequence([answer.log_probs for answer in answers], batch_first=True)
        lengths = torch.tensor([len(answer.log_probs) for answer in answers], device=log_probs.device)
        mask = torch.arange(log_probs.shape[1], device=lengths.device) < lengths[:, None]
        scores = log_probs.new_tensor(proxy) - self.settings.length_penalty * lengths
        penalty = self.settings.penalty_for_unfinished(self.policy.encoder.format)
        scores -= penalty * log_probs.new_tensor([not answer.finished for answer in answers])
        if self.bonus:
            scores += self.bonus.weight * log_probs.new_tensor(bonus)
            metrics["proxy/bonus"] = fmean(bonus)
        if not scores.isfinite().all():
            culprit = int((~scores.isfinite()).nonzero()[0])
            raise RlhfError(f"Step {step}: the reward for {answers[culprit].text[:60]!r} is {proxy[culprit]}.")
        with timed(metrics, "reference"):
            reference = (
                self._measure_kl(answers, metrics) if self.settings.uses_reference else log_probs[mask] * torch.nan
            )
        metrics |= {
            "proxy/reward": fmean(proxy),
            "proxy/score": float(scores.mean()),
            "policy/length": float(lengths.float().mean()),
            "policy/unfinished": fmean(not answer.finished for answer in answers),
            "policy/entropy": float(torch.cat([answer.entropies for answer in answers]).mean()),
        }
        versions = {**self.versions, "policy_step": str(step - 1)}
        return Rollout(rows, answers, proxy, scores, mask, log_probs, spread(reference, mask), metrics, versions)

    def _measure_kl(self, answers: Sequence[Answer], metrics: dict[str, float]) -> Tensor:
        """Add each KL that is needed, running every distinct anchor once. Returns the reference's log-probabilities."""
        original, start, reference = self.anchors.original, self.anchors.start, self.anchors.reference(self.settings)
        assert original is not None
        wanted = {"policy/kl": original, "policy/kl_to_reference": reference}
        if start is not None:
            wanted["policy/kl_to_start"] = start
        episodes = [answer.episode for answer in answers]
        own = torch.cat([answer.log_probs for answer in answers])
        under = {anchor: anchor.decoder.log_probs(episodes) for anchor in dict.fromkeys(wanted.values())}
        metrics |= {name: float((own - under[anchor]).sum()) / len(answers) for name, anchor in wanted.items()}
        return under[reference]
