"""A policy's answers, rewritten to keep written principles: model-written demonstrations and model-labelled pairs."""

from dataclasses import dataclass

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import RlhfError
from rlhf_core.judges.llm.revision import revise
from rlhf_core.labelling.collection import Answering, prompts_to_collect, share_out
from rlhf_pipeline.artifacts.models import resolve_model
from rlhf_pipeline.tasks.job import Job
from rlhf_pipeline.tasks.judges import account_of, language_identity, load_asker
from rlhf_pipeline.tasks.preferences import publish_comparisons
from rlhf_pipeline.tasks.prompts import load_split
from rlhf_pipeline.tasks.sft import publish_demonstrations
from rlhf_pipeline.tasks.stage import Stage, stage_task

PART = "revised"


@dataclass(frozen=True)
class Revised:
    demonstrations: str
    preferences: str


@stage_task
def revise_answers(job: Job, prompts: str, policy: str) -> Revised:
    recipe, own = job.recipe, job.recipe.revise
    assert own is not None
    template = recipe.sft is not None and recipe.policy.format != "plain"  # as fine-tuning will learn the answers
    settings = {"revise": own.model_dump(mode="json"), "seed": recipe.seed, "template": template}
    settings["sampling"] = recipe.sampling.model_dump(mode="json")
    inputs = {"policy": policy, "prompts": prompts, "reviser": language_identity(job.registry, own)}
    pairs = Stage(job, "revise answers", settings, inputs, "preferences", PART)
    answers = Stage(job, "keep the revisions", settings, inputs, "demonstrations", PART)
    if (preferences := pairs.reusable()) and (demonstrations := answers.reusable()):
        return Revised(demonstrations, preferences)
    with pairs.open() as work:
        asker = load_asker(job.registry, own, Hardware(recipe.hardware), account_of(job, inputs["reviser"]))
        split, source = load_split(job.registry, prompts), resolve_model(job.registry, policy)
        counts = share_out(split, own.prompts).items()
        rows = [row for side, count in counts for row in prompts_to_collect(split, side, count, job.round, recipe.seed)]
        answering = Answering(source, recipe.sampling, rows, 1, job.seed("revise"), work.folder, template=template)
        requests = work.across(answering)
        revisions = revise(requests, own, asker, job.seed("principles"), work.reporter)
        changed = [each for each in revisions if each.changed]
        work.reporter.say(
            f"  Of {len(requests):,} answers, {len(changed):,} were rewritten and {len(revisions) - len(changed):,} "
            f"kept; {len(requests) - len(revisions):,} got no whole reply, and are left out."
        )
        if not changed:
            raise RlhfError(f"{own.model} rewrote no answer. If its replies were cut off, raise `revise.max_tokens`.")
        demonstrations = answers.reusable()
        if demonstrations is None:
            with answers.open() as kept:
                demonstrations = publish_demonstrations(kept, [each.demonstration(own.model) for each in revisions])
        return Revised(
            demonstrations, publish_comparisons(work, [each.comparison(own.model, policy) for each in changed])
        )
