"""The stored split: which side each prompt is on."""

from collections import Counter
from collections.abc import Iterator

from rlhf_core.console import say
from rlhf_core.data.parquet import ANSWERS_FILE, SPLIT_FILE, read_split, read_stored_answers, write_split
from rlhf_core.data.prompts import read_prompts
from rlhf_core.data.records import PromptRow
from rlhf_core.data.settings import PromptSettings
from rlhf_core.data.solutions import read_solutions
from rlhf_core.data.sources import reading_identity
from rlhf_core.data.splits import Split, extend_split
from rlhf_core.errors import InputError
from rlhf_core.evaluation.intervals import FEW_FAMILIES
from rlhf_core.hashing import digest
from rlhf_core.recipe import Recipe
from rlhf_pipeline.artifacts.references import Reference, is_reference
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.tasks.compatibility import require_checkable
from rlhf_pipeline.tasks.job import Job
from rlhf_pipeline.tasks.preferences import load_comparisons, report_reading
from rlhf_pipeline.tasks.stage import Stage, stage_task

_PURPOSES = {"heldout": "measure the reward model", "validation": "pick a checkpoint", "test": "decide a promotion"}


def load_split(registry: Registry, ref: str) -> Split:
    return read_split(registry.fetch(registry.get(ref, "prompts")) / SPLIT_FILE)


def prompts_identity(settings: PromptSettings) -> str:
    if is_reference(settings.source):
        raise InputError(f"`prompts.source` is {settings.source}. Give a file or a Hub data set.")
    return "sha256:" + digest([repr(row) for row in read_prompts(settings).records])


@stage_task
def split_prompts(job: Job, imported: list[str], others: list[str]) -> str:
    """Give every prompt a side. `others` are preferences or demonstrations, whose prompts are not answered."""
    recipe, registry = job.recipe, job.registry
    rules = {"split": recipe.split.model_dump(), "split_seed": recipe.split_seed}
    newest = next(reversed(registry.versions(job.name, "prompts")), None)
    # Until a round has finished nothing depends on the sides, so new shares may still redraw them.
    kept = newest if newest and (job.ledger.finished() or rules.items() <= newest.origin.settings.items()) else None
    if kept and not rules.items() <= kept.origin.settings.items():
        say("The split's settings have changed. A round has finished, so they apply only to new prompts.")
    earlier = load_split(registry, kept.ref) if kept else Split()

    reading = read_prompts(recipe.prompts) if recipe.prompts else None
    own, rest = ([row for ref in refs for row in _prompts_in(registry, ref)] for refs in (imported, others))
    if recipe.reward.steps:
        rest += [PromptRow(row.prompt, row.extra) for row in read_solutions(recipe.reward.steps).records]
    pool = reading.records if reading else own
    inputs = {"pool": "sha256:" + digest([repr(row) for row in pool])}
    if kept and kept.origin.inputs["pool"] == inputs["pool"] and all(row.prompt in earlier for row in own + rest):
        return kept.ref

    inputs |= {"earlier": kept.ref} if kept else {}
    inputs |= {f"{Reference.parse(ref).kind}_{number}": ref for number, ref in enumerate(imported + others, 1)}
    inputs |= {"steps": reading_identity(recipe.reward.steps)} if recipe.reward.steps else {}
    settings = rules | {"prompts": recipe.prompts and recipe.prompts.model_dump()}
    stage = Stage(job, "split prompts", settings, inputs, "prompts")
    if job.trial and (ref := stage.reusable()):  # a recipe's own newest version must always be the one in force
        return ref
    with stage.open() as work:
        if reading:
            report_reading(work, reading)
        split = extend_split(earlier, pool, own + rest, recipe.split, recipe.split_seed)
        write_split(work.output / SPLIT_FILE, split)
        return work.publish({"sides": Counter(row.side for row in split.prompts)})


def _prompts_in(registry: Registry, ref: str) -> list[PromptRow]:
    if Reference.parse(ref).kind == "demonstrations":
        return [
            PromptRow(own.prompt, own.extra)
            for own in read_stored_answers(registry.fetch(registry.get(ref)) / ANSWERS_FILE)
        ]
    return [PromptRow(own.prompt, own.extra) for own in load_comparisons(registry, ref)]


def describe_split(job: Job, ref: str) -> None:
    """Print every share's size, and warn of those too small for their purpose."""
    split = load_split(job.registry, ref)
    sizes = Counter(row.side for row in split.prompts)
    aside = f", {sizes['aside']:,} set aside" if sizes["aside"] else ""
    say(
        f"Prompts in {ref}: {sizes['train']:,} to train on, {sizes['heldout']:,} held out, "
        f"{sizes['validation']:,} for validation, {sizes['test']:,} for the test{aside}."
    )
    for warning in shortages(job.recipe, split):
        say(f"  {warning}")


def shortages(recipe: Recipe, split: Split) -> Iterator[str]:
    measures = recipe.has_votes or recipe.reward.steps
    for side, purpose in _PURPOSES.items():
        families = len({row.family for row in split.prompts if row.side == side})
        if families < FEW_FAMILIES and (measures if side == "heldout" else recipe.gold_judge):
            yield f"Warning: too few prompt families ({families}) to {purpose}. Add prompts, or raise `split.{side}`."
    tests = sum(row.side == "test" for row in split.prompts)
    if recipe.gold_judge and tests < recipe.gold.prompts:
        yield f"Warning: `gold.prompts` is {recipe.gold.prompts}, and only {tests} test prompts exist."


def require_prompts_for_rl(job: Job, ref: str) -> None:
    split = load_split(job.registry, ref)
    require_checkable(job.recipe, [row for row in split.prompts if row.in_pool])
    for side in ("train", "validation", "test") if job.recipe.gold_judge else ("train",):
        if not split.pool(side):
            families = len({row.family for row in split.prompts if row.in_pool})
            raise InputError(
                f"No prompt is on the {side} side: the prompts form {families} famil{'y' if families == 1 else 'ies'}. "
                "Add different prompts or change the shares in `split`. If a shared template makes them "
                "near-duplicates, set `split.similarity` to 1."
            )
