"""Write recipe-keys.md from the recipe's own definitions: `make docs`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from rlhf_core.judges.settings import PluginJudge
from rlhf_core.recipe import Recipe
from rlhf_core.settings import Section

PAGE = Path(__file__).with_name("recipe-keys.md")
HEADER = "# Recipe keys\n\nEvery key, with its default. [Recipes](recipes.md) explains how they fit together.\n"
PLUGIN_JUDGES = """
## A judge of your own

`kind` is `FILE.py:CLASS` or `package.module:CLASS`, and the other keys are the arguments of that class. See
[Labels](labels.md#a-judge-of-your-own)."""


def sections_in(annotation: Any) -> list[type[Section]]:
    """Every section class that a type mentions, at any depth."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for argument in get_args(annotation) for section in sections_in(argument)]


def default_of(field: FieldInfo) -> str:
    """The text of a key's Default column."""
    if field.is_required():
        return "required"
    return f"`{json.dumps(field.default)}`"


def choices_of(field: FieldInfo) -> tuple[Any, ...]:
    """The values that a key is limited to, or none if it is not a Literal."""
    for annotation in (field.annotation, *get_args(field.annotation)):
        if get_origin(annotation) is Literal:
            return get_args(annotation)
    return ()


def row(key: str, field: FieldInfo) -> str:
    """One key's row of a Markdown table."""
    meaning = str(field.description)
    choices = [f"`{choice}`" for choice in choices_of(field)]
    if len(choices) > 1:
        meaning += f" One of {', '.join(choices)}."
    return f"| `{key}` | {default_of(field)} | {meaning} |"


def tables(title: str, section: type[Section], path: str, judges: dict[str, type[Section]]) -> Iterator[str]:
    """The lines of a section's table, and then of its subsections' tables.

    A judge can stand in many places, so it gets no table here: each kind that is met is added to `judges`.
    """
    rows = []
    subsections = {}
    kind_first = sorted(section.model_fields.items(), key=lambda item: item[0] != "kind")
    for name, field in kind_first:
        key = field.alias or name
        inner = sections_in(field.annotation)
        if inner and key != "judge":
            subsections[path + key] = inner[0]
            continue
        rows.append(row(key, field))
        for judge in inner:
            if judge is not PluginJudge:
                judges[judge.model_fields["kind"].default] = judge
    if rows:
        yield f"\n## {title}\n\n| Key | Default | Meaning |\n|---|---|---|"
        yield from rows
    for key, subsection in subsections.items():
        yield from tables(f"`{key}`", subsection, f"{key}.", judges)


def page() -> str:
    """The whole text of recipe-keys.md."""
    judges: dict[str, type[Section]] = {}
    lines = [HEADER.rstrip(), *tables("Top level", Recipe, "", judges)]
    for kind, judge in judges.items():
        lines += tables(f"A judge of the kind `{kind}`", judge, f"{kind}: ", {})
    lines.append(PLUGIN_JUDGES)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
