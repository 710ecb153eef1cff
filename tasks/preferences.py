"""Preferences: imported from files, and gathered into the one version that a round learns from."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rlhf_core.data.parquet import read_comparisons, write_comparisons
from rlhf_core.data.preferences import count_preferences, merge, read_preferences
from rlhf_core.data.records import Comparison
from rlhf_core.data.rows import require_file
from rlhf_core.hashing import hash_file
from rlhf_pipeline.artifacts.references import is_reference
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.tasks.job import Job, Place
from rlhf_pipeline.tasks.stage import OpenStage, Stage, stage_task

FILE = "comparisons.parquet"
IMPORT = "import preferences"


def load_comparisons(registry: Registry, ref: str) -> list[Comparison]:
    return read_comparisons(registry.fetch(registry.get(ref, "preferences")) / FILE)


def publish_comparisons(work: OpenStage, comparisons: Sequence[Comparison], **details: object) -> str:
    counts = count_preferences(comparisons)
    work.reporter.say(f"  {counts.comparisons:,} comparisons: {counts.pairs:,} decided pairs and {counts.ties:,} ties.")
    work.reporter.metrics({f"data/{name}": value for name, value in asdict(counts).items() if value is not None})
    write_comparisons(work.output / FILE, comparisons)
    return work.publish({"stage": work.stage.title, **asdict(counts), **details})


def file_identity(path: Path) -> str:
    return f"sha256:{hash_file(require_file(path))}"


def import_file(place: Place, path: Path, part: str | None = None) -> str:
    settings, inputs = {"source": str(path.resolve())}, {"file": file_identity(path)}
    stage = Stage(place, IMPORT, settings, inputs, "preferences", part, every_round=False)
    if ref := stage.reusable():
        return ref
    reading = read_preferences(path)
    with stage.open() as work:
        if reading.skipped:
            work.reporter.say(f"  {reading.describe_skipped()}")
            work.reporter.table("skipped", [asdict(row) for row in reading.skipped])
        return publish_comparisons(work, reading.records, skipped=len(reading.skipped))


def imported_by_hand(registry: Registry, name: str) -> list[str]:
    """What `rlhf data import` stored under a recipe's name."""
    return [v.ref for v in registry.versions(name, "preferences") if v.origin.details["stage"] == IMPORT]


@stage_task
def import_preferences(job: Job) -> list[str]:
    refs = [
        job.registry.get(source, "preferences").ref if is_reference(source) else import_file(job, Path(source), "files")
        for source in job.recipe.preferences.sources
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
    merged = merge(parts)
    if earlier and len(merged) == len(parts[0]):
        return earlier
    with stage.open() as work:
        return publish_comparisons(work, merged)
