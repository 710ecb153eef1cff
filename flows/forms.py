"""The flows' parameters, as the Prefect UI's form shows them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_serializer
from pydantic.json_schema import SkipJsonSchema

UNCHANGED = "as in the recipe"
Empty = SkipJsonSchema[None]  # the form then shows a plain box, and not a choice between two types


def shown(title: str, description: str) -> Any:
    """Return the annotation that gives a flow's parameter a title and a description in the form."""
    # Prefect would replace `Field(title=...)` with the parameter's name.
    return Field(description=description, json_schema_extra={"title": title})


def _without_null_defaults(schema: dict[str, Any]) -> None:
    """Remove null defaults from a JSON schema. The form would send them, and then refuse them as the wrong type."""
    for field in schema["properties"].values():
        if field["default"] is None:
            del field["default"]


# The recipe keys that the form offers as boxes of their own. The docstring is the text that the form shows.
class Changes(BaseModel):
    """For this run only. What is left empty stays as in the recipe."""

    model_config = ConfigDict(title="Common changes", extra="forbid", json_schema_extra=_without_null_defaults)

    steps: PositiveInt | Empty = Field(None, title="Training steps", description="Rollouts in a round.")
    learning_rate: PositiveFloat | Empty = Field(
        None, title="Learning rate", description="Fixes it, in place of pacing."
    )
    beta: NonNegativeFloat | Empty = Field(None, title="KL penalty", description="Higher stays closer to the original.")
    seed: int | Empty = Field(None, title="Seed", description="Of sampling and training.")
    start: Literal["as in the recipe", "champion", "original"] = Field(
        "as in the recipe", title="Start from", description="The policy that the round trains."
    )
    gate: Literal["as in the recipe", "on", "off"] = Field(
        "as in the recipe", title="Reward gate", description="Off lets a reward model that fails go on to RL."
    )

    @model_serializer
    def _without_empty_fields(self) -> dict[str, Any]:
        return {key: value for key, value in self if value is not None}

    def overrides(self) -> list[str]:
        """Return the fields that were filled in, as recipe overrides of the form `a.b=c`."""
        values = {
            "optimize.steps": self.steps,
            "optimize.learning_rate": self.learning_rate,
            "seed": self.seed,
            "optimize.kl.beta": self.beta,
            "optimize.start": self.start,
            "reward.gate.enabled": self.gate,
        }
        return [f"{key}={value}" for key, value in values.items() if value not in (None, UNCHANGED)]


RecipeField = Annotated[str, shown("Recipe", "A YAML file on the machine that runs this, or a bundled name.")]
Overrides = Annotated[tuple[str, ...], shown("Other changes", "Any recipe key, such as optimize.batch_size=16.")]
WorkspaceField = Annotated[str, shown("Workspace", "Leave it empty for the worker's own.")]
CommonChanges = Annotated[Changes, shown("Common changes", Changes.__doc__ or "")]
NO_CHANGES = Changes.model_validate({})
