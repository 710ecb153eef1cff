"""What all sections of a recipe share."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, serialize_by_alias=True, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in values if isinstance(values, dict) else ():
            if key not in known:
                nearest = difflib.get_close_matches(str(key), known, n=1, cutoff=0.5)
                hint = f"Did you mean '{nearest[0]}'?" if nearest else f"The keys here are {', '.join(known)}."
                raise ValueError(f"unknown key '{key}'. {hint}")
        return values


def describe_errors(error: ValidationError) -> str:
    return "\n  ".join(_describe(each) for each in error.errors() if each["type"] != "default_factory_not_called")


def _describe(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"`{key}` is required."
    if error["type"] == "value_error":
        return (f"in `{key}`, " if key else "") + str(error["ctx"]["error"])
    section = "Input should be a section with keys: `{key: value}`, or `{}` for its defaults"
    wanted = {"model_type": section, "tuple_type": "Input should be a list"}
    return f"`{key}` is {error['input']!r:.60}. {wanted.get(error['type'], error['msg']).replace('Input', 'It')}."


def require_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}", name):
        raise ValueError(f"{name!r:.90} cannot be a name. Use up to 80 letters, digits, '-', '_' and '.'.")
    return name


def locate(value: str, info: ValidationInfo) -> str:
    """Make a path absolute. What is not on disk stays as it is: it may be a Hub id or a reference."""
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


Location = Annotated[str, Field(min_length=1), AfterValidator(locate)]
Share = Annotated[float, Field(ge=0, le=1)]
