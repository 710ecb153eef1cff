"""Making one reward model of any kind, from its base model to its saved folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlhf_core.data.records import Comparison, Prompt
from rlhf_core.data.solutions import Solution
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError
from rlhf_core.models.settings import StoredType
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.reward.calibration import calibrate
from rlhf_core.reward.hardening import spoiled_solutions
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.pairwise import as_orders
from rlhf_core.reward.process import ProcessModel, StepExample
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.reward.training import fit, train_reward_model
from rlhf_core.runtime.reporter import Reporter


@dataclass(frozen=True)
class Fitting:
    """Everything that training one reward model needs. Call it to do the training.

    It is plain data, so that it can be sent to each process of a distributed run.
    """

    base: ModelSource
    settings: RewardTraining
    heads: int
    seed: int
    comparisons: Sequence[Comparison]
    heldout: Sequence[Comparison]  # for calibration
    solutions: Sequence[Solution]  # for a process model
    typical: tuple[Sequence[Prompt], Sequence[str]]  # prompts and answers, on which rewards are normalised
    unvoted: Sequence[tuple[Prompt, str]]  # those of them that hardening may use, since no probe will
    folder: Path  # for checkpoints
    output: Path  # for the finished model, or with LoRA its adapter
    stored_type: StoredType = "base"

    def __call__(self, hardware: Hardware, reporter: Reporter) -> float | None:
        """Train, calibrate, normalise and save the model. Returns the temperature, if one was fitted."""
        settings = self.settings
        scoring = Scoring(
            settings.format,
            settings.max_length,
            heads=self.heads,
            kind=settings.kind,
            sees_reasoning=settings.sees_reasoning,
        )
        model: RewardModel
        if settings.kind == "process":
            model = ProcessModel.from_base(self.base, scoring, hardware, self.seed, settings.lora)
            self._train_on_steps(model, reporter)
            temperature = None
        else:
            model = RewardModel.from_base(self.base, scoring, hardware, self.seed, settings.lora)
            temperature = self._train_on_votes(model, reporter)

        if settings.kind != "pairwise":  # a pairwise model gives no reward to one answer alone
            prompts, answers = self.typical
            model.normalise(prompts, answers)
        model.save(self.output, self.stored_type, merge=False)
        return temperature

    def _train_on_steps(self, model: ProcessModel, reporter: Reporter) -> None:
        """Train a process model on solutions whose steps are labelled right or wrong."""
        labels = {label for solution in self.solutions for label in solution.labels}
        if len(labels) < 2:
            raise InputError("The training side of `reward.steps` needs both right and wrong steps. Add some.")
        examples = model.examples(self.solutions, reporter)
        spoiled = spoiled_solutions(self.solutions, self.seed) if self.settings.harden else []
        if spoiled:
            examples += model.examples(spoiled)
        fit(model, examples, StepExample.loss, self.settings, self.seed, self.folder, reporter)

    def _train_on_votes(self, model: RewardModel, reporter: Reporter) -> float | None:
        """Train a scalar or pairwise model on comparisons and calibrate it. Returns the temperature, if it has one."""
        comparisons = self.comparisons
        heldout = self.heldout
        if self.settings.kind == "pairwise":
            comparisons = as_orders(model, comparisons)
            heldout = as_orders(model, heldout)
        train_reward_model(model, comparisons, self.settings, self.seed, self.folder, reporter, self.unvoted)
        if not self.settings.calibrate:
            return None
        temperature = calibrate(model, heldout)
        if temperature:
            reporter.say(f"  Scores are divided by {temperature:.2f}, the temperature fitted on held-out votes.")
        return temperature
