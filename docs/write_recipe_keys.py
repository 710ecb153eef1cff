"""Write recipe-keys.md from the recipe's own definitions: `make docs`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from rlhf_core.recipe import Recipe
from rlhf_core.settings import Section

PAGE = Path(__file__).with_name("recipe-keys.md")
HEADER = "# Recipe keys\n\nEvery key, with its default. [Recipes](recipes.md) explains how they fit together.\n"


def sections_in(annotation: Any) -> list[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for argument in get_args(annotation) for section in sections_in(argument)]


def row(key: str, field: FieldInfo) -> str:
    if field.default_factory:
        default = "depends"  # on other keys, as its description says
    else:
        default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
    kinds = (field.annotation, *get_args(field.annotation))
    choices = next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())
    listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
    return f"| `{key}` | {default} | {field.description}{listed} |"


def tables(title: str, section: type[Section], path: str, judges: dict[str, type[Section]]) -> Iterator[str]:
    rows, nested = [], {}
    for name, field in sorted(section.model_fields.items(), key=lambda item: item[0] != "kind"):
        key, inner = field.alias or name, sections_in(field.annotation)
        if inner and key != "judge":
            nested[path + key] = inner[0]
        else:
            judges |= {judge.model_fields["kind"].default: judge for judge in inner}
            rows.append(row(key, field))
    if rows:
        yield from (f"\n## {title}\n\n| Key | Default | Meaning |\n|---|---|---|", *rows)
    for key, child in nested.items():
        yield from tables(f"`{key}`", child, f"{key}.", judges)


def page() -> str:
    judges: dict[str, type[Section]] = {}
    lines = [HEADER.rstrip(), *tables("Top level", Recipe, "", judges)]
    for kind, judge in judges.items():
        lines += tables(f"A judge of the kind `{kind}`", judge, "", {})
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
