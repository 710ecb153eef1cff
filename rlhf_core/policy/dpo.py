"""DPO (Rafailov et al. 2023): the reward model's own loss, on the implicit reward β·log(π / π_ref).

So ties, vote shares and rankings count as they do for a reward model.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from rlhf_core.data.records import Comparison
from rlhf_core.errors import InputError
from rlhf_core.generation.policy import Policy
from rlhf_core.models.decoder import per_response
from rlhf_core.models.trunk import Episode
from rlhf_core.policy.objective import Objective, Step, batch_at
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.reporter import SILENT, Reporter
from rlhf_core.reward.losses import Target, comparison_loss, pair_targets


@dataclass(frozen=True)
class Example:
    episodes: list[Episode]
    targets: list[Target]


class DPO(Objective):
    def __init__(
        self,
        policy: Policy,
        reference: Policy,
        comparisons: Sequence[Comparison],
        settings: OptimizeSettings,
        seed: int,
        reporter: Reporter = SILENT,
    ) -> None:
        super().__init__(policy, settings, seed)
        self.decoder, self.reference = policy.decoder.untempered(), reference.decoder.untempered()
        self.examples, dropped = list[Example](), 0
        for comparison in comparisons:
            episodes = [policy.episode(comparison.prompt_of(own), own.text) for own in comparison.responses]
            dropped += sum(episodes[pair.first] == episodes[pair.second] for pair in comparison.pairs())
            if targets := pair_targets(comparison, episodes):
                self.examples.append(Example(episodes, targets))
        if not self.examples:
            raise InputError(
                "No training comparison has two different answers. Add data, or raise `optimize.max_new_tokens`."
            )
        # `batch_size` counts responses, as it does for the other methods.
        self.size = max(1, round(settings.batch_size / fmean(len(example.episodes) for example in self.examples)))
        reporter.say(
            f"  {len(self.examples):,} comparisons, {self.size} in a step: "
            f"{settings.steps * self.size / len(self.examples):.1f} passes over them."
            + f" Dropped {dropped:,} pair(s) that are identical within `optimize.max_new_tokens`."
            * bool(dropped)
        )

    def step(self, number: int) -> Step:
        batch = [self.examples[row] for row in batch_at(number, self.size, len(self.examples), self.seed)]
        return Step(self.accumulate_gradients(batch) | self.update(number))

    def accumulate_gradients(self, batch: Sequence[Example]) -> dict[str, float]:
        episodes = [episode for example in batch for episode in example.episodes]
        before = per_response(self.reference.log_probs(episodes), episodes).split([len(e.episodes) for e in batch])
        totals: Counter[str] = Counter()
        hardware, inputs = self.policy.hardware, [[own.inputs for own in example.episodes] for example in batch]
        for part in hardware.passes(self.decoder.trunk.costs(inputs)):
            examples = batch[part.rows]
            loss = partial(self._loss, examples, torch.cat(before[part.rows]), part.weight / len(batch), totals)
            self.optimiser.backward(self.decoder.loss_of_responses([own for e in examples for own in e.episodes], loss))
        return hardware.group.total(totals)

    def _loss(
        self, examples: Sequence[Example], reference: Tensor, weight: float, totals: Counter[str], log_probs: Tensor
    ) -> Tensor:
        own = self.settings.dpo
        rewards = (own.beta * (log_probs - reference)).split([len(example.episodes) for example in examples])
        losses = []
        for example, each in zip(examples, rewards, strict=True):
            losses.append(weight * comparison_loss(each[:, None], example.targets, smoothing=own.label_smoothing).sum())
            values = each.tolist()
            margin = sum(t.weight * (2 * t.point - 1) * (values[t.first] - values[t.second]) for t in example.targets)
            totals.update({"policy/loss": float(losses[-1].detach()), "proxy/margin": weight * margin})
        return torch.stack(losses).sum()
