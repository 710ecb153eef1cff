"""The keys of a recipe's `reward` section that say how reward models are trained and combined."""

from typing import Literal, Self

from pydantic import Field, model_validator

from rlhf_core.models.settings import Lora, TextFormat
from rlhf_core.settings import Location, Section

Kind = Literal["scalar", "pairwise", "process"]
FEWEST_STEPS = 150


class RewardTraining(Section):
    kind: Kind = Field("scalar", description="`pairwise` reads two answers at once; `process` scores each step.")
    model: Location | None = Field(None, description="The reward starts from this model, or else from the policy.")
    format: TextFormat = Field("auto", description="A prompt and its response are joined in this way.")
    max_length: int | None = Field(
        None, gt=0, description="Texts are [cut](models.md#long-texts) to this. By default each is whole, or left out."
    )
    epochs: int = Field(1, gt=0, description="Training passes over its examples this many times.")
    batch_size: int | None = Field(
        None, gt=0, description="A step has this many comparisons: by default 16, or down to 2 to make 150 steps."
    )
    learning_rate: float | None = Field(
        None, gt=0, description="It learns at this rate: by default 1e-4 below 50M trained parameters, else 2e-5."
    )
    centring: float = Field(0.01, ge=0, description="The term that keeps rewards near zero has this weight.")
    loss: Literal["pairwise", "plackett-luce"] = Field(
        "pairwise", description="It learns from every pair, or from whole rankings."
    )
    margin: float = Field(0.0, ge=0, description="A winner must lead by this times its vote's strength.")
    label_smoothing: float = Field(0.0, ge=0, lt=0.5, description="A vote is taken to be wrong with this chance.")
    debias_length: bool = Field(False, description="It learns only what length does not already explain.")
    harden: bool = Field(True, description="It also learns that [padding and the like](defences.md#hardening) lose.")
    calibrate: bool = Field(True, description="Its head is scaled so that gaps are log-odds on held-out votes.")
    sees_reasoning: bool = Field(False, description="It also reads what comes before the answer.")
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
    weight: float = Field(1.0, ge=0, description="The criterion has this share of the weighted mean.")
    floor: float | None = Field(None, description="Answers must reach this, in deviations from the start, such as -1.")
    penalty: float = Field(3.0, ge=0, description="An answer that is below the floor loses this.")


class Blend(Section):
    """How several scores become one reward. It is stored with an ensemble."""

    combine: Literal["mean", "min", "mean-std", "mean-variance"] = Field(
        "mean", description="The members' scores are combined in this way."
    )
    uncertainty_weight: float = Field(1.0, ge=0, description="This is λ in mean - λ·std and mean - λ·variance.")
    criteria: dict[str, Criterion] = Field({}, description="Each `criterion` of the votes gets models of its own.")

    @model_validator(mode="after")
    def _some_weight(self) -> Self:
        if self.criteria and not any(criterion.weight for criterion in self.criteria.values()):
            raise ValueError("give at least one of the `criteria` a `weight` above 0.")
        return self
