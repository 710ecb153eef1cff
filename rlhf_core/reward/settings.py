"""The keys of a recipe's `reward` section that say how reward models are trained and combined."""

from typing import Literal, Self

from pydantic import Field, model_validator

from rlhf_core.models.settings import Lora, TextFormat
from rlhf_core.settings import Location, Section

Kind = Literal["scalar", "pairwise", "process"]
FEWEST_STEPS = 150


class RewardTraining(Section):
    kind: Kind = Field("scalar", description="`pairwise` reads two answers at once; `process` scores each step.")
    model: Location | None = Field(None, description="The encoder or decoder to start from. Default: the policy.")
    format: TextFormat = Field("auto", description="How a prompt and its response become one text.")
    max_length: int | None = Field(
        None,
        gt=0,
        description="[Cut](models.md#long-texts) texts to this many tokens. Default: each is read whole, or left out.",
    )
    epochs: int = Field(1, gt=0, description="Passes over the comparisons.")
    batch_size: int | None = Field(
        None, gt=0, description="Comparisons in a step. Default: 16, or as few as 2 if that makes under 150 steps."
    )
    learning_rate: float | None = Field(
        None, gt=0, description="Default: 1e-4 below 50M trained parameters, else 2e-5."
    )
    centring: float = Field(0.01, ge=0, description="Weight of the term that keeps rewards near zero.")
    loss: Literal["pairwise", "plackett-luce"] = Field("pairwise", description="On every pair, or on whole rankings.")
    margin: float = Field(0.0, ge=0, description="The gap asked of a winner, for each unit of its vote's strength.")
    label_smoothing: float = Field(0.0, ge=0, lt=0.5, description="The chance that a vote is taken to be wrong.")
    debias_length: bool = Field(False, description="Learn only what length does not already explain.")
    harden: bool = Field(True, description="Also learn that [padding and the like](defences.md#hardening) lose.")
    calibrate: bool = Field(True, description="Scale the head so that its gaps are log-odds on held-out votes.")
    sees_reasoning: bool = Field(False, description="Also read what comes before the answer.")
    lora: Lora | None = None

    @model_validator(mode="after")
    def _pairwise_options(self) -> Self:
        if self.loss != "pairwise" and (self.margin or self.label_smoothing):
            raise ValueError("`margin` and `label_smoothing` belong to the `pairwise` loss. Remove them, or `loss`.")
        return self

    def batch_size_for(self, examples: int) -> int:
        """A new head needs a number of steps to learn at all, so few examples go in small batches."""
        return self.batch_size or min(16, max(2, self.epochs * examples // FEWEST_STEPS))


class Criterion(Section):
    weight: float = Field(1.0, ge=0, description="Its share of the weighted mean.")
    floor: float | None = Field(None, description="In deviations from the starting policy's mean, such as -1.")
    penalty: float = Field(3.0, ge=0, description="Taken from an answer that is below the floor.")


class Blend(Section):
    """How several scores become one reward. It is stored with an ensemble."""

    combine: Literal["mean", "min", "mean-std", "mean-variance"] = Field("mean", description="Of the members' scores.")
    uncertainty_weight: float = Field(1.0, ge=0, description="λ in mean - λ·std and mean - λ·variance.")
    criteria: dict[str, Criterion] = Field({}, description="For each `criterion` of the votes, models of its own.")

    @model_validator(mode="after")
    def _some_weight(self) -> Self:
        if self.criteria and not any(criterion.weight for criterion in self.criteria.values()):
            raise ValueError("give at least one of the `criteria` a `weight` above 0.")
        return self
