"""Reading stored versions of prompts, preferences and demonstrations."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlhf_core.credentials import hide_secrets
from rlhf_core.data.demonstrations import winners
from rlhf_core.data.parquet import (
    ANSWERS_FILE,
    COMPARISONS_FILE,
    SPLIT_FILE,
    read_comparisons,
    read_split,
    read_stored_answers,
)
from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.records import Comparison, PromptRow
from rlhf_core.data.splits.sides import Split
from rlhf_pipeline.artifacts.store.references import Reference
from rlhf_pipeline.artifacts.versions.registry import Registry, Version

IMPORT = "import preferences"  # the title of the stage that stores a file's votes
ALL_VOTES = "all_votes"  # of a version from which votes were withdrawn, the input that still has them


def load_split(registry: Registry, ref: str) -> Split:
    return read_split(registry.fetch(registry.get(ref, "prompts")) / SPLIT_FILE)


def load_comparisons(registry: Registry, ref: str) -> list[Comparison]:
    return read_comparisons(registry.fetch(registry.get(ref, "preferences")) / COMPARISONS_FILE)


def load_demonstrations(registry: Registry, ref: str) -> list[AnsweredPrompt]:
    """The answers in a version of demonstrations, or the winning answers in a version of preferences."""
    if Reference.parse(ref).kind == "preferences":
        return winners(load_comparisons(registry, ref))
    return read_stored_answers(registry.fetch(registry.get(ref, "demonstrations")) / ANSWERS_FILE)


def prompts_in(registry: Registry, ref: str) -> list[PromptRow]:
    """The prompt of each record in a version of preferences or of demonstrations."""
    if Reference.parse(ref).kind == "demonstrations":
        return [PromptRow(answer.prompt, answer.extra) for answer in load_demonstrations(registry, ref)]
    return [PromptRow(comparison.prompt, comparison.extra) for comparison in load_comparisons(registry, ref)]


def newest_imports(registry: Registry, name: str) -> dict[str, Version]:
    """What `rlhf data import` stored under a recipe's name: the newest reading of each file, by the file's identity."""
    stored = registry.versions(name, "preferences")
    return {version.origin.inputs["file"]: version for version in stored if version.origin.details["stage"] == IMPORT}


def imported_by_hand(registry: Registry, name: str) -> list[str]:
    """The references of `newest_imports`."""
    return [version.ref for version in newest_imports(registry, name).values()]


def address_of(source: str, options: Mapping[str, Any]) -> str:
    """A source's full path or Hub id and, after a `#`, the part of it that is read."""
    location = str(Path(source).resolve()) if Path(source).exists() else source
    part = "/".join(
        hide_secrets(options[key])
        for key in ("sheet", "subset", "data_dir", "split", "tracking_uri")
        if options.get(key)
    )
    return f"{location}#{part}" if part else location


def import_address(version: Version) -> str | None:
    """Where a version's file was when it was imported. None for a version that is no import."""
    origin = version.origin
    if origin.details["stage"] != IMPORT:
        return None
    return address_of(origin.settings["source"], json.loads(origin.settings["options"]))


def with_withdrawn(registry: Registry, ref: str) -> str:
    """The version that has these preferences, and also any that were withdrawn from them."""
    return registry.get(ref).origin.inputs.get(ALL_VOTES, ref)
