"""Having a language model rewrite a policy's answers so that they keep written principles."""

from dataclasses import dataclass, replace

from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.records import Comparison, PromptRow
from rlhf_core.data.splits.sides import Split
from rlhf_core.errors import RlhfError
from rlhf_core.judges.llm.kinds import llm_identity, load_asker
from rlhf_core.judges.llm.revision import revise
from rlhf_core.labelling.collection import Answering, divide_prompts, prompts_to_collect
from rlhf_core.recipe import Recipe
from rlhf_core.rounds.lengths import fit_prompts, settle_cap
from rlhf_core.rounds.setup import Setup, Workdir


@dataclass(frozen=True)
class Revisions:
    demonstrations: list[AnsweredPrompt]  # the final answers, which are model-written
    comparisons: list[Comparison]  # model-labelled: each rewritten answer beats the one that it replaced


def answers_in_a_template(recipe: Recipe) -> bool:
    """Whether a model with no chat template is given one, as it will be when fine-tuning learns these answers."""
    return recipe.sft is not None and recipe.policy.format != "plain"


def revise_answers(setup: Setup, policy: str, split: Split, workdir: Workdir) -> Revisions:
    """Sample one answer to each of `revise.prompts` prompts, and have each criticised and rewritten."""
    recipe = setup.recipe
    settings = recipe.revise
    assert settings is not None
    reviser = load_asker(settings, setup.judge_context(llm_identity(settings, setup.catalog)))
    if settings.affordable_prompts < settings.prompts:
        workdir.reporter.say(f"  `max_calls` covers {settings.affordable_prompts:,} prompts.")
    template = answers_in_a_template(recipe)
    setup = settle_cap(setup, policy, split.pool("train"), workdir, template=template)
    split = fit_prompts(setup, policy, split)
    rows: list[PromptRow] = []
    for side, count in divide_prompts(split, settings.affordable_prompts).items():
        rows += prompts_to_collect(split, side, count, setup.round, recipe.seed)
    source = setup.catalog.resolve(policy)
    answering = Answering(
        policy=source,
        sampling=setup.sampling,
        rows=rows,
        responses=1,
        seed=setup.seed("revise"),
        folder=workdir.folder,
        template=template,
    )
    requests = setup.run(answering, workdir)

    revisions = revise(requests, settings, reviser, setup.seed("principles"), workdir.reporter)
    changed = [revision for revision in revisions if revision.changed]
    workdir.reporter.say(
        f"  Of {len(requests):,} answers, {len(changed):,} were rewritten and {len(revisions) - len(changed):,} "
        f"kept; {len(requests) - len(revisions):,} got no whole reply, and are left out."
    )
    if not changed:
        raise RlhfError(f"{settings.model} rewrote no answer. If its replies were cut off, raise `revise.max_tokens`.")
    demonstrations = [revision.demonstration(settings.model) for revision in revisions]
    comparisons = [revision.comparison(settings.model, policy) for revision in changed]
    return Revisions(
        demonstrations=[replace(answer, prompt=split.whole(answer.prompt)) for answer in demonstrations],
        comparisons=[replace(comparison, prompt=split.whole(comparison.prompt)) for comparison in comparisons],
    )
