"""Supervised fine-tuning: the policy learns to write demonstrations' answers, and never their prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.generation.policy import Policy
from rlhf_core.models.settings import Sampling
from rlhf_core.models.source import ModelSource
from rlhf_core.models.trunk import Episode
from rlhf_core.policy.checkpoints import Checkpoints
from rlhf_core.policy.likelihood import accumulate_likelihood
from rlhf_core.policy.loop import train
from rlhf_core.policy.objective import Objective, Step, batch_at
from rlhf_core.policy.settings import OptimizeSettings, SftSettings
from rlhf_core.reporter import Reporter

MOST_HELD_OUT = 256


class SFT(Objective):
    def __init__(self, policy: Policy, settings: OptimizeSettings, seed: int, episodes: Sequence[Episode]) -> None:
        super().__init__(policy, settings, seed)
        self.episodes, self.decoder = episodes, policy.decoder.untempered()

    def step(self, number: int) -> Step:
        # In the data's order, so that one conversation's turns share their start.
        rows = sorted(batch_at(number, self.settings.batch_size, len(self.episodes), self.seed))
        loss = accumulate_likelihood(self.decoder, self.optimiser, [self.episodes[row] for row in rows])
        return Step({"policy/loss": loss} | self.update(number))


@dataclass(frozen=True)
class FineTuning:
    """The whole stage, as plain data."""

    base: ModelSource
    sampling: Sampling
    settings: SftSettings
    demonstrations: Sequence[AnsweredPrompt]
    heldout: Sequence[AnsweredPrompt]
    seed: int
    folder: Path

    def __call__(self, hardware: Hardware, reporter: Reporter) -> int:
        """Returns the last step, whose checkpoint is the result."""
        own, template = self.settings, self.sampling.format != "plain"
        policy = Policy.load(self.base, self.sampling, hardware, trainable=own.lora is None, template=template)
        if own.lora:
            policy.adapt(own.lora, self.seed)
        episodes, heldout = (
            [policy.episode(row.prompt, row.response, own.max_length) for row in rows]
            for rows in (self.demonstrations, self.heldout[:: 1 + len(self.heldout) // MOST_HELD_OUT])
        )
        if cut := sum(episode.response[-1] not in policy.stop_tokens for episode in episodes):
            reporter.say(f"  {cut:,} answer(s) are too long, and are learned without their end. See `sft.max_length`.")
        objective = SFT(policy, own.as_optimisation(len(episodes)), self.seed, episodes)
        before = -float(objective.decoder.log_probs(heldout).mean()) if heldout else None
        steps = train(objective, objective.settings, None, checkpoints := Checkpoints(self.folder), reporter).step
        if before is not None:
            # From its files: a run that was killed after its last step has restored no weights.
            del objective, policy
            folder = hardware.group.agree(checkpoints.policy_folder(steps))  # which waits until it is written
            saved = replace(self.base, folder=folder)
            after = -float(Policy.load(saved, self.sampling, hardware).decoder.untempered().log_probs(heldout).mean())
            reporter.metrics({"policy/heldout_loss_before": before, "policy/heldout_loss": after})
            reporter.say(f"  Loss on {len(heldout):,} held-out answers: {before:.3f} before, {after:.3f} after.")
        return steps
