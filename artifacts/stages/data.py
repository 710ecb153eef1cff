"""What the stages that store data are made from: imports, the split of the prompts, and the gathered preferences."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from rlhf_core.console import say
from rlhf_core.data.prompts import AnsweredPrompt, read_prompts
from rlhf_core.data.records import Comparison, PromptRow
from rlhf_core.data.rows import Reading
from rlhf_core.data.settings import PreferenceSource, PromptSettings
from rlhf_core.data.solutions import read_solutions
from rlhf_core.data.sources import reading_identity, source_identity
from rlhf_core.data.splits import Split, distinct_rows
from rlhf_core.stages.prompts import SplitInput
from rlhf_core.stages.records import numbers_in, save_comparisons, save_demonstrations
from rlhf_pipeline.artifacts.context import Destination, RoundContext
from rlhf_pipeline.artifacts.references import Reference
from rlhf_pipeline.artifacts.registry import Version
from rlhf_pipeline.artifacts.stages.cache_keys import rows_identity
from rlhf_pipeline.artifacts.stages.spec import OpenStage, StageSpec
from rlhf_pipeline.artifacts.stored_data import IMPORT, load_split, newest_imports, prompts_in

READER_VERSION = 2  # raise it when a file may read differently, so that the next round reads each again


def publish_comparisons(stage: OpenStage, comparisons: Sequence[Comparison], **details: object) -> str:
    counts = save_comparisons(comparisons, stage)
    return stage.publish({"stage": stage.spec.title, **numbers_in(counts), "voters": counts.voters, **details})


def publish_demonstrations(stage: OpenStage, answers: Sequence[AnsweredPrompt]) -> str:
    return stage.publish(asdict(save_demonstrations(answers, stage)))


def recipe_file_spec(destination: Destination, source: PreferenceSource) -> StageSpec:
    """For a file of preferences that a recipe lists."""
    spec = _import_spec(destination, source, "files")
    return replace(spec, settings=spec.settings | {"reader": READER_VERSION})


def import_by_hand_spec(destination: Destination, source: PreferenceSource) -> StageSpec:
    """For `rlhf data import`. A file that was last imported with other options replaces that version."""
    spec = _import_spec(destination, source, None)
    earlier = newest_imports(destination.registry, destination.name).get(spec.inputs["file"])
    if earlier is None:
        return spec
    if earlier.origin.settings["options"] == spec.settings["options"]:
        return replace(spec, settings=earlier.origin.settings)  # which finds that version again
    say(f"This replaces {earlier.ref}, which read the same file with other options.")
    return replace(spec, settings=spec.settings | {"replaces": earlier.ref})


def _import_spec(destination: Destination, source: PreferenceSource, part: str | None) -> StageSpec:
    path = Path(source.source)
    location = str(path.resolve()) if path.exists() else source.source
    settings = {"source": location, "options": json.dumps(source.options)}
    selection = [source.options.get(key, "") for key in ("sheet", "subset", "split")]
    selection += [source.data_dir] if source.data_dir else []
    inputs = {"file": " ".join([source_identity(source), *selection]).strip()}
    return StageSpec(destination, IMPORT, settings, inputs, "preferences", part, every_round=False)


def demonstrations_spec(context: RoundContext, source: PromptSettings) -> StageSpec:
    settings = {"source": source.source}
    inputs = {"file": reading_identity(source)}
    return StageSpec(context, "import demonstrations", settings, inputs, "demonstrations", every_round=False)


def last_preferences(context: RoundContext) -> str | None:
    """The preferences of the last finished round that had any."""
    return next((entry.preferences for entry in reversed(context.ledger.finished()) if entry.preferences), None)


@dataclass(frozen=True)
class SplitRequest:
    spec: StageSpec
    given: SplitInput
    reading: Reading[PromptRow] | None  # of the recipe's `prompts`, if it has that section
    stored: str | None  # a version that already gives every prompt its side


def split_request(context: RoundContext, imported: Sequence[str], others: Sequence[str]) -> SplitRequest:
    """The pool is the recipe's `prompts`, or else the prompts of the `imported` preferences.

    `others` are further preferences or demonstrations, whose prompts need a side and are never answered.
    """
    recipe = context.recipe
    registry = context.registry
    rules = {"split": recipe.split.model_dump(), "split_seed": recipe.split_seed}
    kept = _split_to_extend(context, rules)
    earlier = load_split(registry, kept.ref) if kept else Split()

    reading = read_prompts(recipe.prompts) if recipe.prompts else None
    voted_on = [row for ref in imported for row in prompts_in(registry, ref)]
    unanswered = voted_on + [row for ref in others for row in prompts_in(registry, ref)]
    if recipe.reward.steps:
        unanswered += [PromptRow(row.prompt, row.extra) for row in read_solutions(recipe.reward.steps).records]
    pool = reading.records if reading else voted_on

    inputs = {"pool": rows_identity(pool)}
    if kept:
        inputs["earlier"] = kept.ref
    for number, ref in enumerate([*imported, *others], 1):
        inputs[f"{Reference.parse(ref).kind}_{number}"] = ref
    if recipe.reward.steps:
        inputs["steps"] = reading_identity(recipe.reward.steps)
    settings = rules | {"prompts": recipe.prompts.model_dump() if recipe.prompts else None}
    spec = StageSpec(context, "split prompts", settings, inputs, "prompts")

    stored = None
    if reading is None:  # the other columns of votes are about each vote, so one row stands for its prompt
        pool = list({row.prompt: row for row in reversed(pool)}.values())
    has_every_row = sum(row.in_pool for row in earlier.prompts) == len(distinct_rows(pool))
    has_every_row &= all(row.prompt in earlier for row in unanswered)
    if kept and kept.origin.inputs["pool"] == inputs["pool"] and has_every_row:
        stored = kept.ref
    elif context.may_reuse_older_split:
        stored = spec.stored_version()
    return SplitRequest(spec, SplitInput(earlier, pool, unanswered), reading, stored)


def _split_to_extend(context: RoundContext, rules: dict[str, Any]) -> Version | None:
    """The newest split. Until a round has finished nothing depends on the sides, so new rules may still redraw them."""
    versions = context.registry.versions(context.name, "prompts")
    if not versions:
        return None
    newest = versions[-1]
    if rules.items() <= newest.origin.settings.items():
        return newest
    if not context.ledger.finished():
        return None
    say("The split's settings have changed. A round has finished, so they apply only to new prompts.")
    return newest
