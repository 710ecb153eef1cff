"""One batch of answers from the policy, with everything that was measured on it."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf_core.data.records import PromptRow, as_json
from rlhf_core.errors import RlhfError
from rlhf_core.hashing import derive_seed, generator
from rlhf_core.judges.base import Scorer, score_each
from rlhf_core.models.policy import Answer, Policy
from rlhf_core.models.trunk import Episode
from rlhf_core.policy.settings import OptimizeSettings


@contextmanager
def timed(metrics: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[f"time/{phase}"] = time.perf_counter() - start


@dataclass(frozen=True)
class Anchors:
    """The frozen policies from which KL is measured. In a first round they are one object."""

    original: Policy
    start: Policy | None  # None when neither the KL budget nor the reference needs it


@dataclass(frozen=True)
class Rollout:
    """B responses of up to T tokens."""

    prompts: Sequence[PromptRow]
    answers: Sequence[Answer]
    proxy: list[float]
    scores: Tensor  # [B]: the proxy less the penalties
    mask: Tensor  # [B, T]
    log_probs: Tensor  # [B, T], kept from sampling
    reference_log_probs: Tensor  # [B, T]
    metrics: dict[str, float]

    @property
    def episodes(self) -> list[Episode]:
        return [answer.episode for answer in self.answers]

    def audit(self, versions: Mapping[str, str]) -> list[dict[str, object]]:
        scores, own, reference = (x.tolist() for x in (self.scores, self.log_probs, self.reference_log_probs))
        return [
            {
                "prompt": as_json(row.prompt),
                "response": answer.text,
                "finished": answer.finished,
                "proxy": self.proxy[index],
                "score": scores[index],
                "tokens": list(answer.episode.response),
                "log_probs": own[index][: len(answer.episode.response)],
                "reference_log_probs": reference[index][: len(answer.episode.response)],
                **versions,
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

    def prompts_at(self, step: int) -> list[PromptRow]:
        """Each prompt once before any comes again. The step alone fixes the position."""
        group = self.settings.answers_per_prompt
        size, count = self.settings.batch_size // group, len(self.prompts)
        places = [divmod(place, count) for place in range((step - 1) * size, step * size)]
        orders = {lap: generator(self.seed, "prompts", lap).permutation(count) for lap in {lap for lap, _ in places}}
        return [self.prompts[orders[lap][index]] for lap, index in places for _ in range(group)]

    def roll(self, step: int, value_head: torch.nn.Module | None = None) -> Rollout:
        metrics: dict[str, float] = {}
        rows = self.prompts_at(step)
        with timed(metrics, "sample"):
            answers = self.policy.answer([row.prompt for row in rows], derive_seed(self.seed, step), value_head)
        with timed(metrics, "reward"):
            proxy = score_each(self.reward, rows, [answer.text for answer in answers])
        log_probs = pad_sequence([answer.log_probs for answer in answers], batch_first=True)
        lengths = torch.tensor([len(answer.log_probs) for answer in answers], device=log_probs.device)
        mask = torch.arange(log_probs.shape[1], device=lengths.device) < lengths[:, None]
        scores = log_probs.new_tensor(proxy) - self.settings.length_penalty * lengths
        penalty = self.settings.penalty_for_unfinished(self.policy.encoder.format)
        scores -= penalty * log_probs.new_tensor([not answer.finished for answer in answers])
        if not scores.isfinite().all():
            culprit = int((~scores.isfinite()).nonzero()[0])
            raise RlhfError(f"Step {step}: the reward for {answers[culprit].text[:60]!r} is {proxy[culprit]}.")
        with timed(metrics, "reference"):
            reference = self._measure_kl(answers, metrics)
        metrics |= {
            "proxy/reward": fmean(proxy),
            "proxy/score": float(scores.mean()),
            "policy/length": float(lengths.float().mean()),
            "policy/unfinished": fmean(not answer.finished for answer in answers),
            "policy/entropy": float(torch.cat([answer.entropies for answer in answers]).mean()),
        }
        return Rollout(rows, answers, proxy, scores, mask, log_probs, spread(reference, mask), metrics)

    def _measure_kl(self, answers: Sequence[Answer], metrics: dict[str, float]) -> Tensor:
        """Add each KL that is needed, running every distinct anchor once. Returns the reference's log-probabilities."""
        original, start = self.anchors.original, self.anchors.start
        reference = start if start and self.settings.kl.reference == "start" else original
        wanted = {"policy/kl": original, "policy/kl_to_reference": reference}
        if start is not None:
            wanted["policy/kl_to_start"] = start
        episodes = [answer.episode for answer in answers]
        own = torch.cat([answer.log_probs for answer in answers])
        under = {anchor: anchor.decoder.log_probs(episodes) for anchor in dict.fromkeys(wanted.values())}
        metrics |= {name: float((own - under[anchor]).sum()) / len(answers) for name, anchor in wanted.items()}
        return under[reference]
