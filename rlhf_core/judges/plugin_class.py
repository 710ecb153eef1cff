"""Importing a judge class that a user wrote, and checking a recipe's keys against its constructor."""

import inspect
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import JsonValue, PydanticUserError, SecretStr, create_model

from rlhf_core.credentials import remember_secrets
from rlhf_core.errors import InputError, brief
from rlhf_core.plugins import Plugin, load_plugin
from rlhf_core.settings import Section

_NAMES_AN_OUTPUT = re.compile(r"(^|_)(logs?|cache|out|output|db)(_|$)")


@dataclass(frozen=True)
class JudgeClass:
    """A user's class with a `score` or a `compare` method. Its constructor's typed parameters are its settings."""

    plugin: Plugin
    schema: type[Section]  # one field for each parameter of the constructor

    @classmethod
    def load(cls, target: str) -> Self:
        """Import the class at `FILE.py:CLASS` or `package.module:CLASS`. No instance is made."""
        plugin = load_plugin(target, "class")
        if not inspect.isclass(plugin.value):
            raise InputError(
                f"The judge {plugin.name} is not a class. Give a function with `kind: function` and `function`."
            )
        if not (hasattr(plugin.value, "score") or hasattr(plugin.value, "compare")):
            raise InputError(
                f"The judge {plugin.name} needs a method `score(requests)` or `compare(requests, reporter)`."
            )
        return cls(plugin, _schema_of(plugin))

    @property
    def gives_scores(self) -> bool:
        """Whether the class is a scorer. One that has both methods is."""
        return hasattr(self.plugin.value, "score")

    def checked_options(self, options: dict[str, Any], context: Any = None) -> dict[str, JsonValue]:
        """The recipe's keys as JSON values. Raises ValidationError for one that is unknown, missing or ill-typed."""
        remember_secrets(options)
        for name, value in options.items():
            if isinstance(value, str) and re.fullmatch(r"\$\{[A-Z_][A-Z\d_]*\}", value):
                raise InputError(f"`{name}` is {value}, but only `--set` reads the environment. Give it there.")
        typed = self.schema.model_validate(options, context=context)
        secrets = {name: value.get_secret_value() for name, value in typed if isinstance(value, SecretStr)}
        remember_secrets({"secrets": secrets})
        return typed.model_dump(mode="json", exclude_unset=True) | secrets  # pydantic writes those as stars

    def changed_options(self, options: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """The keys whose values differ from the class's defaults."""
        return self.schema.model_validate(options).model_dump(mode="json", exclude_defaults=True)

    def input_files(self, options: dict[str, JsonValue]) -> dict[str, Path]:
        """The files that its settings of type `Path` name, but for those whose names say that the judge writes them."""
        typed = self.schema.model_validate(options)
        paths = {name: value for name, value in typed if isinstance(value, Path) and value.is_file()}
        return {name: path for name, path in paths.items() if not _NAMES_AN_OUTPUT.search(name)}

    def arguments(self, options: dict[str, JsonValue]) -> dict[str, Any]:
        """The keyword arguments for the constructor, in the types that it declares."""
        typed = self.schema.model_validate(options)
        return {name: getattr(typed, name) for name in options}


def _schema_of(plugin: Plugin) -> type[Section]:
    """A section with the constructor's parameters as its keys, so that they are checked like any others."""
    try:
        parameters = inspect.signature(plugin.value, eval_str=True).parameters
        fields: dict[str, Any] = {}
        for name, parameter in parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            annotation = JsonValue if parameter.annotation is parameter.empty else parameter.annotation
            default = ... if parameter.default is parameter.empty else parameter.default  # pydantic's "required"
            fields[name] = (annotation, default)
        if "kind" in fields:
            raise InputError(
                f"The judge {plugin.name} has a setting `kind`, which is the key that names it. Rename it."
            )
        return create_model(plugin.value.__name__, __base__=Section, **fields)
    except (PydanticUserError, NameError, TypeError, ValueError) as error:
        raise InputError(
            f"The settings of the judge {plugin.name} cannot be read from its constructor ({brief(error)}). "
            "Give each a type that YAML can hold, such as int, str or list[str]."
        ) from error
