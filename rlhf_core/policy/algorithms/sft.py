"""Supervised fine-tuning: the policy learns to write demonstrations' answers, and never their prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.tools import has_tools
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.generation.policy import Policy
from rlhf_core.models.encoding import Exchange
from rlhf_core.models.settings import Sampling, StoredType, is_quantised
from rlhf_core.models.shortening import LONGER_POLICY, report_left_out
from rlhf_core.models.storage.adapter_folders import base_of, load_adapter
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.policy.checkpoints import Checkpoints
from rlhf_core.policy.likelihood import accumulate_likelihood
from rlhf_core.policy.loop import train
from rlhf_core.policy.objective import Objective, Step, batch_at
from rlhf_core.policy.settings import OptimizeSettings, SftSettings
from rlhf_core.runtime.reporter import Reporter

MOST_HELD_OUT = 256  # answers on which the held-out loss is measured


class SFT(Objective):
    """Each step makes one update on the language-modelling loss of a batch of demonstrations."""

    def __init__(self, policy: Policy, settings: OptimizeSettings, seed: int, exchanges: Sequence[Exchange]) -> None:
        super().__init__(policy, settings, seed)
        self.exchanges = exchanges
        self.decoder = policy.decoder.untempered()

    def step(self, number: int) -> Step:
        # In the data's order, so that one conversation's turns are neighbours and their common start is read once.
        rows = sorted(batch_at(number, size=self.settings.batch_size, count=len(self.exchanges), seed=self.seed))
        loss = accumulate_likelihood(self.decoder, self.optimiser, [self.exchanges[row] for row in rows])
        return Step({"policy/loss": loss} | self.update(number))


@dataclass(frozen=True)
class FineTuning:
    """A fine-tuning run as plain data, so that it can be sent to worker processes. Calling it runs it."""

    base: ModelSource
    sampling: Sampling
    settings: SftSettings
    demonstrations: Sequence[AnsweredPrompt]
    heldout: Sequence[AnsweredPrompt]
    seed: int
    folder: Path  # for the checkpoints
    stored_type: StoredType = "base"

    def __call__(self, hardware: Hardware, reporter: Reporter) -> int:
        """Fine-tune the base model, and return the last step, whose checkpoint is the result."""
        policy = self._load_base(hardware)
        if any(has_tools(row.prompt) for row in self.demonstrations):
            policy.encoder.template.add_tools()
        exchanges = self._encode(self.demonstrations, policy)
        too_long = len(self.demonstrations) - len(exchanges)
        report_left_out(too_long, len(self.demonstrations), "answers", policy.context, LONGER_POLICY, reporter.say)
        stride = 1 + len(self.heldout) // MOST_HELD_OUT
        heldout = self._encode(self.heldout[::stride], policy)
        cut = sum(exchange.response[-1] not in policy.stop_tokens for exchange in exchanges)
        if cut:
            reporter.say(f"  {cut:,} answer(s) are longer than `sft.max_length`, and are learned without their end.")

        objective = SFT(policy, self.settings.as_optimisation(len(exchanges)), self.seed, exchanges)
        before = _mean_loss(policy, heldout) if heldout else None
        checkpoints = Checkpoints(self.folder, self.stored_type)
        last_step = train(
            objective, objective.settings, validator=None, checkpoints=checkpoints, reporter=reporter
        ).step
        if before is None:
            return last_step

        # The result is measured from its files: a run that was killed after its last step has restored no weights.
        del objective
        folder = checkpoints.policy_folder(last_step)
        if base_of(folder) is None:
            del policy
            policy = Policy.load(replace(self.base, folder=folder), self.sampling, hardware)
        else:
            load_adapter(policy.model, folder)
        after = _mean_loss(policy, heldout)
        reporter.metrics({"policy/heldout_loss_before": before, "policy/heldout_loss": after})
        reporter.say(f"  Loss on {len(heldout):,} held-out answers: {before:.3f} before, {after:.3f} after.")
        return last_step

    def _load_base(self, hardware: Hardware) -> Policy:
        """Load the base model, ready to train. Unless the format is plain, one with no chat template gets one."""
        lora = self.settings.lora
        needs_template = self.sampling.format != "plain"
        policy = Policy.load(
            self.base,
            self.sampling,
            hardware,
            trainable=lora is None,
            template=needs_template,
            defer=is_quantised(lora),
        )
        if lora:
            policy.adapt(lora, self.seed)
        return policy

    def _encode(self, rows: Sequence[AnsweredPrompt], policy: Policy) -> list[Exchange]:
        """The exchanges of the rows that fit."""
        exchanges = [policy.exchange(row.prompt, row.response, self.settings.max_length) for row in rows]
        return [exchange for exchange in exchanges if policy.can_read(exchange)]


def _mean_loss(policy: Policy, exchanges: Sequence[Exchange]) -> float:
    """The mean of -log π over the responses' tokens."""
    return -float(policy.decoder.untempered().log_probs(exchanges).mean())
