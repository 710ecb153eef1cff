"""Demonstrations, and the fine-tuning that makes a recipe's original policy from its base."""

from collections.abc import Sequence

from rlhf_core.data.demonstrations import read_demonstrations, winners
from rlhf_core.data.parquet import ANSWERS_FILE, read_stored_answers, write_answers
from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.records import Prompt
from rlhf_core.data.settings import PromptSettings
from rlhf_core.data.sources import reading_identity
from rlhf_core.data.splits import Side, Split
from rlhf_core.errors import InputError
from rlhf_core.policy.checkpoints import Checkpoints
from rlhf_core.policy.sft import FineTuning
from rlhf_pipeline.artifacts.models import resolve_model
from rlhf_pipeline.artifacts.references import Reference, is_reference
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.artifacts.reporter import checkpoint_name
from rlhf_pipeline.tasks.job import Job
from rlhf_pipeline.tasks.preferences import load_comparisons, report_reading
from rlhf_pipeline.tasks.prompts import load_split
from rlhf_pipeline.tasks.stage import OpenStage, Stage, stage_task


def load_demonstrations(registry: Registry, ref: str) -> list[AnsweredPrompt]:
    """Of preferences, the winning answers."""
    if Reference.parse(ref).kind == "preferences":
        return winners(load_comparisons(registry, ref))
    return read_stored_answers(registry.fetch(registry.get(ref, "demonstrations")) / ANSWERS_FILE)


def publish_demonstrations(work: OpenStage, answers: Sequence[AnsweredPrompt]) -> str:
    work.reporter.say(f"  {len(answers):,} answers to learn.")
    write_answers(work.output / ANSWERS_FILE, answers)
    return work.publish({"answers": len(answers), "model_written": sum("written_by_model" in a.extra for a in answers)})


@stage_task
def import_demonstrations(job: Job) -> list[str]:
    assert job.recipe.sft is not None
    return list(dict.fromkeys(_import(job, source) for source in job.recipe.sft.sources))


def _import(job: Job, source: PromptSettings) -> str:
    if is_reference(source.source):
        return job.registry.get(source.source, "demonstrations").ref
    inputs = {"file": reading_identity(source)}
    stage = Stage(job, "import demonstrations", {"source": source.source}, inputs, "demonstrations", every_round=False)
    if ref := stage.reusable():
        return ref
    reading = read_demonstrations(source)
    with stage.open() as work:
        report_reading(work, reading)
        return publish_demonstrations(work, reading.records)


@stage_task
def fine_tune(job: Job, base: str, prompts: str, sources: list[str]) -> str:
    """Only answers to training prompts are learned."""
    recipe, registry = job.recipe, job.registry
    assert recipe.sft is not None
    settings = recipe.model_dump(mode="json", include={"sft", "policy", "seed"})
    settings |= {"precision": recipe.hardware.precision, "sampling": recipe.sampling.model_dump(mode="json")}
    inputs = {"base": base, "prompts": prompts} | {f"demonstrations_{n}": ref for n, ref in enumerate(sources, 1)}
    stage = Stage(job, "fine-tune", settings, inputs, "policy")
    if ref := stage.reusable():
        return ref
    split, every = load_split(registry, prompts), [own for ref in sources for own in load_demonstrations(registry, ref)]
    train, heldout = ([own for own in every if _side(split, own.prompt) == side] for side in ("train", "heldout"))
    if not train:
        raise InputError(f"None of the {len(every):,} demonstration(s) has a training prompt. Add some.")
    with stage.open() as work:
        work.reporter.say(
            f"  {len(train):,} answers to train on and {len(heldout):,} held out; "
            f"{len(every) - len(train) - len(heldout):,} are left out, since gold uses their prompts."
        )
        source = resolve_model(registry, base)
        steps = work.across(
            FineTuning(source, recipe.sampling, recipe.sft, train, heldout, job.seed("sft"), work.folder)
        )
        files = work.run.store_model(checkpoint_name(steps), Checkpoints(work.folder).policy_folder(steps), steps)
        return work.publish({"demonstrations": len(train), "steps": steps}, files)


def _side(split: Split, prompt: Prompt) -> Side:
    """A winner may have turns of its own after its comparison's prompt."""
    return next(split[prompt[:end]].side for end in range(len(prompt), 0, -1) if prompt[:end] in split)
