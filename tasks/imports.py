"""Storing files of votes and of demonstrations as versions."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from rlhf_core.data.demonstrations import read_demonstrations
from rlhf_core.data.formats.sources import READER_VERSION, reading_identity, source_identity
from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.records import Comparison
from rlhf_core.data.rows import Reading
from rlhf_core.data.settings import PreferenceSource, PromptSettings
from rlhf_core.rounds.outputs import report_reading
from rlhf_core.runtime.console import say
from rlhf_pipeline.artifacts.store.references import is_reference
from rlhf_pipeline.artifacts.versions.data import IMPORT, imported_by_hand, load_comparisons, newest_imports
from rlhf_pipeline.tasks.wiring.context import Destination, RoundContext
from rlhf_pipeline.tasks.wiring.retries import stage_task
from rlhf_pipeline.tasks.wiring.stage import OpenStage, Stage


@stage_task
def import_preferences(context: RoundContext) -> list[str]:
    """Store the recipe's preference files. Returns their references, after those that `rlhf data import` stored."""
    refs = imported_by_hand(context.registry, context.name)
    for source in context.recipe.preferences.sources:
        if is_reference(source.source):
            refs.append(context.registry.get(source.source, "preferences").ref)
        else:
            refs.append(_import(file_stage(context, source), partial(read_preferences, source)))
    return list(dict.fromkeys(refs))


def import_by_hand(destination: Destination, source: PreferenceSource) -> str:
    """For `rlhf data import`. A file replaces its earlier import if its options have changed or it reads otherwise."""
    stage = file_stage(destination, source, None)
    read = cache(partial(read_preferences, source))
    earlier = newest_imports(destination.registry, destination.name).get(stage.inputs["file"])
    if earlier is None:
        return _import(stage, read)

    before = earlier.origin.settings
    if before["options"] != stage.settings["options"]:
        cause = f"with other options: {before['options'] or 'the defaults'}"
    elif before.get("reader") == READER_VERSION:
        return earlier.ref
    elif _unsourced(read().records) == _unsourced(load_comparisons(destination.registry, earlier.ref)):
        return earlier.ref  # a new version would make an open round start again
    else:
        cause = "as an earlier release did"
    say(f"This replaces {earlier.ref}, which read {before['source']} {cause}.")
    # Gathering replaces and withdraws votes by their address, so that stays even if the file has moved.
    settings = stage.settings | {"source": before["source"], "replaces": earlier.ref}
    return _import(replace(stage, settings=settings), read)


def _unsourced(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """The comparisons without the file's name on each vote."""
    return [replace(each, votes=tuple(replace(vote, source=None) for vote in each.votes)) for each in comparisons]


def file_stage(destination: Destination, source: PreferenceSource, part: str | None = "files") -> Stage:
    """The import of a file of preferences. One that a recipe lists is stored under `NAME+files`."""
    path = Path(source.source)
    location = str(path.resolve()) if path.exists() else source.source
    settings = {"source": location, "options": json.dumps(source.options), "reader": READER_VERSION}
    selection = [source.options.get(key, "") for key in ("sheet", "subset", "split")]
    selection += [source.data_dir] if source.data_dir else []
    inputs = {"file": " ".join([source_identity(source), *selection]).strip()}
    return Stage(destination, IMPORT, settings, inputs, "preferences", part, every_round=False)


@stage_task
def import_demonstrations(context: RoundContext) -> list[str]:
    assert context.recipe.sft is not None
    return list(dict.fromkeys(_import_answers(context, source) for source in context.recipe.sft.sources))


def _import_answers(context: RoundContext, source: PromptSettings) -> str:
    if is_reference(source.source):
        return context.registry.get(source.source, "demonstrations").ref
    settings = {"source": source.source, "reader": READER_VERSION}
    inputs = {"file": reading_identity(source)}
    stage = Stage(context, "import demonstrations", settings, inputs, "demonstrations", every_round=False)
    return _import(stage, partial(read_demonstrations, source))


def _import(importing: Stage, read: Callable[[], Reading[Any]]) -> str:
    """The file is read before the stage opens, so that one which is refused leaves no run behind."""
    readings: list[Reading[Any]] = []

    def work(stage: OpenStage) -> str:
        (reading,) = readings
        report_reading(reading, stage.reporter)
        if stage.kind == "demonstrations":
            return stage.publish_demonstrations(reading.records)
        return stage.publish_comparisons(reading.records, skipped=len(reading.skipped))

    return importing.version(work, before=lambda: readings.append(read()))
