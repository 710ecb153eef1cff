"""The settings that a round stores when it opens, so that an upgrade does not change it halfway.

The recipe is read again whenever a round resumes, since the user may change it. So what is stored is the rest: the
value of every key that the recipe leaves to its default.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeVar

from pydantic import BaseModel, JsonValue

from rlhf_core.judges.settings import JudgeSettings
from rlhf_core.recipe import Recipe
from rlhf_core.settings import Section

S = TypeVar("S", bound=Section)


class RoundSettings(BaseModel):
    """One round's defaults, by dotted names such as `optimize.epochs`."""

    defaults: dict[str, JsonValue] = {}
    # Only a migration fills these in, so that the round finds the work that it did before an upgrade. In its cache
    # keys, a setting that has the name and the value given here is left out, or is written as null.
    keyed_as_absent: dict[str, JsonValue] = {}
    keyed_as_null: dict[str, JsonValue] = {}

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        """The settings of a round that opens now."""
        return cls(defaults=dict(_defaults_in(recipe, prefix="")))

    def applied_to(self, recipe: Recipe) -> Recipe:
        """The recipe with the stored value for every key that it does not set itself."""
        return _with_defaults(recipe, self.defaults, prefix="")


def _defaults_in(section: Section, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value, as JSON, of each key that the user did not set."""
    for name, value in _fields_of(section):
        if isinstance(value, Section):
            yield from _defaults_in(value, _prefix_of(value, prefix + name))
        elif name not in section.model_fields_set:
            yield prefix + name, list(value) if isinstance(value, tuple) else value


def _with_defaults(section: S, defaults: Mapping[str, Any], prefix: str) -> S:
    changes = {}
    for name, value in _fields_of(section):
        stored = value
        if isinstance(value, Section):
            stored = _with_defaults(value, defaults, _prefix_of(value, prefix + name))
        elif name not in section.model_fields_set:
            stored = defaults.get(prefix + name, value)
        stored = tuple(stored) if isinstance(stored, list) else stored
        if stored != value:
            changes[name] = stored
    return section.model_copy(update=changes)


def _fields_of(section: Section) -> list[tuple[str, Any]]:
    """The declared keys and their values. A plug-in judge's further keys are its own."""
    return [(name, getattr(section, name)) for name in type(section).model_fields]


def _prefix_of(section: Section, name: str) -> str:
    """A judge's prefix holds its kind, so that a judge of another kind does not inherit its defaults."""
    if isinstance(section, JudgeSettings) and hasattr(section, "kind"):  # `revise` has a judge's keys, and no kind
        return f"{name}({section.kind})."
    return f"{name}."
