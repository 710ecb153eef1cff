"""The keys of a recipe's `reward` section that say how a reward model is trained."""

from pydantic import Field

from rlhf_core.models.settings import TextFormat
from rlhf_core.settings import Location, Section


class RewardTraining(Section):
    model: Location | None = Field(None, description="The encoder or decoder to start from. Default: the policy.")
    format: TextFormat = Field("auto", description="How a prompt and its response become one text.")
    max_length: int = Field(1024, gt=0, description="Tokens read, at most the model's own limit.")
    epochs: int = Field(1, gt=0, description="Passes over the comparisons.")
    batch_size: int = Field(16, gt=0, description="Comparisons in a step.")
    learning_rate: float | None = Field(None, gt=0, description="Default: 1e-4 below 50M parameters, else 2e-5.")
    centring: float = Field(0.01, ge=0, description="Weight of the term that keeps rewards near zero.")
