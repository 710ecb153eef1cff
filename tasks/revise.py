"""Having a language model rewrite the policy's answers, which makes preferences and demonstrations."""

from dataclasses import dataclass, replace

from rlhf_core.judges.llm.kinds import llm_identity
from rlhf_core.stages import revise
from rlhf_core.stages.revise import answers_in_a_template
from rlhf_pipeline.artifacts.versions.data import load_split
from rlhf_pipeline.tasks.wiring.cache_keys import sampling_settings
from rlhf_pipeline.tasks.wiring.context import RoundContext
from rlhf_pipeline.tasks.wiring.retries import stage_task
from rlhf_pipeline.tasks.wiring.stage import OpenStage, Stage

REVISED = "revised"  # both are stored as `NAME+revised`


@dataclass(frozen=True)
class RevisedRefs:
    demonstrations: str
    preferences: str


@stage_task
def revise_answers(context: RoundContext, prompts: str, policy: str) -> RevisedRefs:
    context = replace(context, sampling=None)  # it may come before fine-tuning, and so settles a cap of its own
    recipe = context.recipe
    assert recipe.revise is not None
    settings = {"revise": recipe.revise.model_dump(mode="json"), "template": answers_in_a_template(recipe)}
    settings |= sampling_settings(context)
    inputs = {"policy": policy, "prompts": prompts, "reviser": llm_identity(recipe.revise, context.setup.catalog)}
    revising = Stage(context, "revise answers", settings, inputs, "preferences", REVISED)
    keeping = Stage(context, "keep the revisions", settings, inputs, "demonstrations", REVISED)

    def work(stage: OpenStage) -> str:
        revisions = revise.revise_answers(context.setup, policy, load_split(context.registry, prompts), stage)
        keeping.version(lambda inner: inner.publish_demonstrations(revisions.demonstrations))
        return stage.publish_comparisons(revisions.comparisons)

    preferences = revising.version(work) if keeping.stored_version() else revising.carry_out(work)  # both are needed
    demonstrations = keeping.stored_version()
    assert demonstrations
    return RevisedRefs(demonstrations, preferences)
