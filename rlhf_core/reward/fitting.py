"""Making one reward model of any kind, as plain data from which any process can do it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlhf_core.data.records import Comparison, Prompt
from rlhf_core.data.solutions import Solution
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError
from rlhf_core.models.source import ModelSource
from rlhf_core.reporter import Reporter
from rlhf_core.reward.calibration import calibrate
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.pairwise import as_orders
from rlhf_core.reward.process import ProcessModel, Steps
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.reward.training import fit, train_reward_model


@dataclass(frozen=True)
class Fitting:
    base: ModelSource
    settings: RewardTraining
    heads: int
    seed: int
    comparisons: Sequence[Comparison]
    heldout: Sequence[Comparison]
    solutions: Sequence[Solution]  # for a process model
    typical: tuple[Sequence[Prompt], Sequence[str]]  # prompts and answers, on which rewards are normalised
    folder: Path  # for checkpoints
    output: Path

    def __call__(self, hardware: Hardware, reporter: Reporter) -> float | None:
        """Train, calibrate, normalise and save. Returns the temperature, if one was fitted."""
        own, temperature = self.settings, None
        scoring = Scoring(own.format, own.max_length, heads=self.heads, kind=own.kind)
        kind = ProcessModel if own.kind == "process" else RewardModel
        model = kind.from_base(self.base, scoring, hardware, self.seed, own.lora)
        if isinstance(model, ProcessModel):
            if len({label for solution in self.solutions for label in solution.labels}) < 2:
                raise InputError("The training side of `reward.steps` needs both right and wrong steps. Add some.")
            fit(model, model.examples(self.solutions, reporter), Steps.loss, own, self.seed, self.folder, reporter)
        else:
            votes, heldout = self.comparisons, self.heldout
            if own.kind == "pairwise":
                votes, heldout = as_orders(model, votes), as_orders(model, heldout)
            train_reward_model(model, votes, own, self.seed, self.folder, reporter)
            if own.calibrate and (temperature := calibrate(model, heldout)):
                reporter.say(f"  Scores are divided by {temperature:.2f}, the temperature fitted on held-out votes.")
        if own.kind != "pairwise":
            model.normalise(*self.typical)
        model.save(self.output)
        return temperature
