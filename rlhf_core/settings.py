"""What all sections of a recipe share: their base class, common field types, and readable validation errors."""

import difflib
import re
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator

from rlhf_core.credentials import without_secrets

# Wordings that replace pydantic's, by its type of error.
_EXPECTED = {
    "model_type": "Input should be a section with keys: `{key: value}`, or `{}` for its defaults",
    "tuple_type": "Input should be a list",
}

ABBREVIATIONS = {"lr": "learning_rate", "bs": "batch_size"}  # by spelling alone, "lr" is nearest to "lora"


class Section(BaseModel):
    """The base of every section of a recipe. It is frozen, and refuses an unknown key with a hint at the right one."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, serialize_by_alias=True, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        """Also drops a subsection that is null, which so gets its defaults, unless null turns it off."""
        if not isinstance(values, dict):
            return values
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in values:
            if key not in known:
                nearest = difflib.get_close_matches(ABBREVIATIONS.get(key, str(key)), known, n=1, cutoff=0.5)
                hint = f"Did you mean '{nearest[0]}'?" if nearest else f"The keys here are {', '.join(known)}."
                raise ValueError(f"unknown key '{key}'. {hint}")
        sections = [
            name
            for name, field in cls.model_fields.items()
            if isinstance(field.default, Section) and NoneType not in get_args(field.annotation)
        ]
        return {key: value for key, value in values.items() if not (value is None and key in sections)}

    def sets(self, key: str) -> bool:
        """Whether the user gave this key a value. It may be a dotted path, such as `kl.beta`."""
        name, _, inner_key = key.partition(".")
        value = getattr(self, name)
        if name not in self.model_fields_set or value is None:
            return False
        return value.sets(inner_key) if inner_key else True


def is_none(value: object) -> bool:
    """For `exclude_if`: a key that is not given then leaves cache keys and stored settings as they are without it."""
    return value is None


def describe_errors(error: ValidationError) -> str:
    """Return a line for each problem that pydantic found, naming the key as a recipe spells it."""
    return "\n  ".join(_describe(problem) for problem in error.errors())


def _describe(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"`{key}` is required."
    if error["type"] == "value_error":
        message = str(error["ctx"]["error"])
        return f"in `{key}`, {message}" if key else message
    expected = _EXPECTED.get(error["type"], error["msg"]).replace("Input", "It")
    given = without_secrets({key: error["input"]})[key]
    return f"`{key}` is {given!r:.60}. {expected}."


def require_name(name: str) -> str:
    """Return a name if it is safe for a folder and a registry entry, and raise `ValueError` if not."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}", name):
        raise ValueError(f"{name!r:.90} cannot be a name. Use up to 80 letters, digits, '-', '_' and '.'.")
    return name


def locate(value: str, info: ValidationInfo) -> str:
    """Return a recipe's path made absolute. What is not on disk stays as it is: it may be a Hub id or a reference.

    The validation context gives the recipe's `folder`, to which paths are relative, and the command line's
    `overrides`. A path from one of those is first looked for in the working directory.
    """
    if not info.context:
        return value
    folders = [info.context["folder"]]
    if any(value in override for override in info.context["overrides"]):
        folders.insert(0, Path.cwd())
    for folder in folders:
        path = folder / Path(value).expanduser()
        if path.exists():
            return str(path.resolve())
    # A path that happens to exist under the working directory must not stand in for a missing one.
    return str(folders[-1] / value) if Path(value).exists() else value


Location = Annotated[str, Field(min_length=1), AfterValidator(locate)]  # a path, a Hub id or a reference
Share = Annotated[float, Field(ge=0, le=1)]
