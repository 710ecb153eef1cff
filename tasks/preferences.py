"""Preferences: imported from files, and gathered into the one version that a round learns from."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlhf_core.console import say
from rlhf_core.data.description import describe
from rlhf_core.data.merging import merge_sets
from rlhf_core.data.parquet import read_comparisons, write_comparisons
from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.records import Comparison
from rlhf_core.data.rows import Reading
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.data.sources import source_identity
from rlhf_pipeline.artifacts.references import is_reference
from rlhf_pipeline.artifacts.registry import Registry, Version
from rlhf_pipeline.tasks.job import Job, Place
from rlhf_pipeline.tasks.stage import OpenStage, Stage, stage_task

FILE = "comparisons.parquet"
IMPORT = "import preferences"
_PARTS = ("sheet", "subset", "split")


def load_comparisons(registry: Registry, ref: str) -> list[Comparison]:
    return read_comparisons(registry.fetch(registry.get(ref, "preferences")) / FILE)


def publish_comparisons(work: OpenStage, comparisons: Sequence[Comparison], **details: object) -> str:
    found = describe(comparisons)
    work.reporter.say(f"  {found.comparisons:,} comparisons: {found.pairs:,} decided pairs and {found.ties:,} ties.")
    if found.contradictions:
        work.reporter.say(f"  {found.contradictions:,} pair(s) have votes for both sides.")
    if not found.pairs:
        work.reporter.say("  Warning: every vote is a tie, so there is nothing to learn. Check the judge or the file.")
    numbers = {name: value for name, value in vars(found).items() if isinstance(value, int | float)}
    work.reporter.metrics({f"data/{name}": value for name, value in numbers.items()})
    write_comparisons(work.output / FILE, comparisons)
    return work.publish({"stage": work.stage.title, **numbers, "voters": found.voters, **details})


def report_reading(work: OpenStage, reading: Reading[Any]) -> None:
    for remark in reading.remarks():
        work.reporter.say(f"  {reading.source}: {remark}")
    if reading.skipped:
        work.reporter.table("skipped", [asdict(row) for row in reading.skipped])


def import_source(place: Place, source: PreferenceSource, part: str | None = None) -> str:
    where = str(path.resolve()) if (path := Path(source.source)).exists() else source.source
    settings = {"source": where, "options": json.dumps(source.options)}
    inputs = {"file": " ".join([source_identity(source), *(source.options.get(key, "") for key in _PARTS)]).strip()}
    if part is None and (before := _imports(place.registry, place.name).get(inputs["file"])):
        if before.origin.settings["options"] == settings["options"]:
            return before.ref
        say(f"This replaces {before.ref}, which read the same file with other options.")
        settings["replaces"] = before.ref
    stage = Stage(place, IMPORT, settings, inputs, "preferences", part, every_round=False)
    if ref := stage.reusable():
        return ref
    reading = read_preferences(source)
    with stage.open() as work:
        report_reading(work, reading)
        return publish_comparisons(work, reading.records, skipped=len(reading.skipped))


def _imports(registry: Registry, name: str) -> dict[str, Version]:
    stored = registry.versions(name, "preferences")
    return {version.origin.inputs["file"]: version for version in stored if version.origin.details["stage"] == IMPORT}


def imported_by_hand(registry: Registry, name: str) -> list[str]:
    """What `rlhf data import` stored under a recipe's name: of each file, its newest reading."""
    return [version.ref for version in _imports(registry, name).values()]


@stage_task
def import_preferences(job: Job) -> list[str]:
    refs = [
        job.registry.get(s.source, "preferences").ref if is_reference(s.source) else import_source(job, s, "files")
        for s in job.recipe.preferences.sources
    ]
    return list(dict.fromkeys(imported_by_hand(job.registry, job.name) + refs))


@stage_task
def gather_preferences(job: Job, new: list[str]) -> str | None:
    """The last finished round's preferences, with these added."""
    earlier = next((entry.preferences for entry in job.ledger.finished()[::-1] if entry.preferences), None)
    inputs = ({"earlier": earlier} if earlier else {}) | {f"added_{n}": ref for n, ref in enumerate(new, 1)}
    if not new:
        return earlier
    stage = Stage(job, "gather preferences", {}, inputs, "preferences")
    if ref := stage.reusable():
        return ref
    parts = [load_comparisons(job.registry, ref) for ref in inputs.values()]
    merged = merge_sets(parts)
    if earlier and sum(len(c.votes) for c in merged) == sum(len(c.votes) for c in parts[0]):
        return earlier
    with stage.open() as work:
        if earlier:
            work.reporter.say(f"  All votes in {earlier} stay, even if their file has been changed or dropped since.")
        return publish_comparisons(work, merged)
