"""Write recipe-keys.md from the recipe's own definitions: `make docs`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from rlhf_core.data.settings import PreferenceSource, PromptSettings, Source
from rlhf_core.judges.capabilities import JudgeSettings
from rlhf_core.judges.llm_settings import LanguageModel
from rlhf_core.judges.settings import PluginJudge
from rlhf_core.models.settings import Lora
from rlhf_core.recipe import Recipe
from rlhf_core.settings import Section

PAGE = Path(__file__).with_name("recipe-keys.md")
HEADER = """# Recipe keys

A recipe needs a `name`, a `policy.model`, prompts and a source of reward. [Recipes](recipes.md) shows whole ones.
This page has the twenty keys that most people need, and then every key, by its section. A key that is "required" is so
only if the recipe has its section."""
MOST_NEEDED = """name policy.model prompts.source preferences.sources collect.judge collect.prompts reward.model
reward.from reward.judge optimize.algorithm optimize.steps optimize.batch_size optimize.max_new_tokens optimize.kl.beta
optimize.lora gold.judge gold.prompts rounds approval hardware.processes""".split()
# Keys that several sections share are described once, under these titles. A subclass comes before its base.
SHARED = {
    PromptSettings: "A source of texts",
    PreferenceSource: "A source of votes",
    Source: "Any source",
    Lora: "Adapters",
    LanguageModel: "A language model",
    JudgeSettings: "Any judge",
}
PLUGIN_JUDGES = """
## A judge of your own

`kind` is `FILE.py:CLASS` or `package.module:CLASS`, and the other keys are the arguments of that class. See
[Labels](labels.md#a-judge-of-your-own)."""
COLUMNS = "\n| Key | Default | Meaning |\n|---|---|---|"


def sections_in(annotation: Any) -> list[type[Section]]:
    """Every section class that a type mentions, at any depth."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for argument in get_args(annotation) for section in sections_in(argument)]


def keys_of(section: type[Section]) -> dict[str, FieldInfo]:
    """A section's fields by the names that a recipe gives them, with `kind` first."""
    fields = sorted(section.model_fields.items(), key=lambda item: item[0] != "kind")
    return {field.alias or name: field for name, field in fields}


def field_at(dotted_name: str) -> FieldInfo:
    section = Recipe
    *path, key = dotted_name.split(".")
    for name in path:
        section = sections_in(keys_of(section)[name].annotation)[0]
    return keys_of(section)[key]


def row(key: str, field: FieldInfo) -> str:
    """One key's row of a Markdown table."""
    default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
    literals = [one for one in (field.annotation, *get_args(field.annotation)) if get_origin(one) is Literal]
    choices = [f"`{choice}`" for literal in literals for choice in get_args(literal)]
    listed = f" Choose from {', '.join(choices)}." if len(choices) > 1 else ""
    return f"| `{key}` | {default} | {field.description}{listed} |"


def tables(
    title: str, section: type[Section], path: str, judges: dict[str, type[Section]], about: str | None = None
) -> Iterator[str]:
    """The lines of a section's table, and then of its subsections' tables.

    A judge can stand in many places, so it gets no table here: each kind that is met is added to `judges`.
    """
    base = next((base for base, name in SHARED.items() if issubclass(section, base) and name != title), None)
    rows = []
    subsections = {}
    for key, field in keys_of(section).items():
        inner = sections_in(field.annotation)
        if base and key in keys_of(base) and keys_of(base)[key].description == field.description:
            continue
        if inner and key != "judge":
            subsections[path + key] = field
            continue
        rows.append(row(key, field))
        judges |= {judge.model_fields["kind"].default: judge for judge in inner if judge is not PluginJudge}

    own_summary = (section.__doc__ or "").partition("`: ")[2].partition("\n")[0]  # from "`NAME`: what it is"
    sentences = [about or own_summary[:1].upper() + own_summary[1:]] if about or own_summary else []
    if base and base is not JudgeSettings:
        link = f"[{SHARED[base].lower()}](#{SHARED[base].lower().replace(' ', '-')})"
        sentences.append(f"It has the keys of {link}{', and these' if rows else ''}.")
    yield f"\n## {title}"
    if sentences:
        yield "\n" + " ".join(sentences)
    if rows:
        yield from [COLUMNS, *rows]
    for key, field in subsections.items():
        kinds = sections_in(field.annotation)
        if len(kinds) == 1:
            yield from tables(f"`{key}`", kinds[0], f"{key}.", judges, field.description)
            continue
        for kind in kinds:  # of a rival
            name = (kind.__doc__ or "").rstrip(".")
            yield from tables(f"`{key}`: {name[0].lower()}{name[1:]}", kind, f"{key}.", judges, field.description)


def page() -> str:
    """The whole text of recipe-keys.md."""
    judges: dict[str, type[Section]] = {}
    lines = [HEADER, "\n## The twenty that most people need", COLUMNS]
    lines += [row(name, field_at(name)) for name in MOST_NEEDED]
    lines += tables("Top level", Recipe, "", judges)
    for shared, title in SHARED.items():
        lines += tables(title, shared, "", {})
    for kind, judge in judges.items():
        lines += tables(f"A judge of the kind `{kind}`", judge, f"{kind}: ", {})
    return "\n".join([*lines, PLUGIN_JUDGES]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
