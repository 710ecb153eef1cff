"""The flows' parameters, as the Prefect UI's form shows them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_serializer
from pydantic.json_schema import SkipJsonSchema

from rlhf_core.runtime.console import say

UNCHANGED = "as in the recipe"
NO_CANDIDATE = "The policy whose report you have read. It is filled in while one awaits approval."
KEYS_OF_BOXES = {
    "steps": "optimize.steps",
    "learning_rate": "optimize.learning_rate",
    "seed": "seed",
    "beta": "optimize.kl.beta",
    "start": "optimize.start",
    "gate": "reward.gate.enabled",
}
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
    """For this run only. These prevail over the other changes, and over the recipe."""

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

    def after(self, others: Sequence[str]) -> list[str]:
        """Return the overrides `others`, and then the fields that were filled in, which so prevail."""
        own = self.overrides()
        for override in others:
            if key_of(override) in map(key_of, own) and override not in own:
                say(f"The form's box for `{key_of(override)}` is used, and not its value under Other changes.")
        return [*others, *own]

    def overrides(self) -> list[str]:
        """Return the fields that were filled in, as recipe overrides of the form `a.b=c`."""
        filled = {key: getattr(self, field) for field, key in KEYS_OF_BOXES.items()}
        return [f"{key}={value}" for key, value in filled.items() if value not in (None, UNCHANGED)]


def key_of(override: str) -> str:
    return override.partition("=")[0].strip()


def with_overrides(parameters: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """A deployment's parameters, in which these overrides replace what was saved for their keys, and nothing else."""
    if not overrides:
        return parameters
    keys = set(map(key_of, overrides))
    others = [saved for saved in parameters.get("overrides", ()) if key_of(saved) not in keys]
    updated = parameters | {"overrides": [*others, *overrides]}
    if boxes := parameters.get("changes"):
        updated["changes"] = {box: value for box, value in boxes.items() if KEYS_OF_BOXES.get(box) not in keys}
    return updated


RecipeField = Annotated[str, shown("Recipe", "A YAML file on the machine that runs this, or a bundled name.")]
Overrides = Annotated[tuple[str, ...], shown("Other changes", "Any recipe key, such as optimize.batch_size=16.")]
WorkspaceField = Annotated[str, shown("Workspace", "Leave it empty for the worker's own.")]
CommonChanges = Annotated[Changes, shown("Common changes", Changes.__doc__ or "")]
NO_CHANGES = Changes.model_validate({})
