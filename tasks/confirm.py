"""Having the judge of `gold.confirm` test a candidate, and saying on whose word a verdict rests."""

from typing import Any

from rlhf_core.evaluation.authority import Word
from rlhf_core.evaluation.policy_evidence import Confirmation
from rlhf_core.judges.kind import Judge
from rlhf_core.rounds.decision import Decision
from rlhf_core.stages import confirm
from rlhf_core.stages.confirm import ConfirmInput
from rlhf_pipeline.artifacts.runs.audits import agreement_with_people, note_audit
from rlhf_pipeline.tasks.reward import holdout_report, load_gold
from rlhf_pipeline.tasks.wiring.cache_keys import generator_settings, in_one_role
from rlhf_pipeline.tasks.wiring.context import RoundContext, RoundRefs
from rlhf_pipeline.tasks.wiring.retries import stage_task
from rlhf_pipeline.tasks.wiring.stage import OpenStage, Stage


@stage_task
def confirm_candidate(
    context: RoundContext, refs: RoundRefs, candidate: str, reward: str | None, holdout: str | None, position: int
) -> Confirmation:
    """`position` is how far the test prompts have been used, by gold's test too."""
    recipe = context.recipe
    gold = load_gold(context, holdout)
    assert recipe.gold.confirm is not None and gold is not None
    judge = context.setup.identify(recipe.gold.confirm.judge)
    pool = context.unseen_prompts(refs, "test", reward)

    def work(stage: OpenStage) -> dict[str, Any]:
        attempt = context.ledger.confirmations_on(refs.champion) + 1
        split = context.load_split(refs)
        given = ConfirmInput(candidate, refs, judge, gold.judge, split, pool.prompts, position, attempt)
        confirmation = confirm.confirm_candidate(context.setup, given, stage)
        note_audit(stage.run, gold.judge.identity, confirmation.audit)
        return confirmation.model_dump(mode="json")

    settings = {"seed": recipe.seed, "sampling": context.setup.sampling.model_dump(mode="json")}
    inputs = {"candidate": candidate, "champion": refs.champion, "prompts": refs.prompts, "judge": judge.identity}
    inputs |= in_one_role("unseen_by", list(pool.ruled_out))
    stage = Stage(context, "confirm", settings | generator_settings(recipe), inputs)
    return Confirmation.model_validate(stage.result(work).values)


def with_its_word(context: RoundContext, decision: Decision, holdout: str | None) -> Decision:
    """The decision, with the firmest word among the judges that took part in it."""
    gold = load_gold(context, holdout)
    if gold is None:
        return decision
    words = [word_of(context, gold.judge, holdout)]
    if context.recipe.gold.confirm and decision.confirm_prompts:
        words.append(word_of(context, context.setup.identify(context.recipe.gold.confirm.judge)))
    return decision.resting_on(min(words, key=lambda word: word.rank))


def word_of(context: RoundContext, judge: Judge, holdout: str | None = None) -> Word:
    """A `holdout` judge has been checked against people if all the votes that it was measured on are theirs."""
    if not judge.settings.is_a_model:
        return Word.of(judge.settings)
    agreement = agreement_with_people(context.workspace, context.name, judge.identity)
    if holdout and agreement is None and (report := holdout_report(context, holdout)):
        preferences = context.registry.get(context.registry.get(holdout).origin.inputs["preferences"])
        if set(preferences.origin.details.get("voters", ())) == {"person"}:
            agreement = report.accuracy
    return Word.of(judge.settings, agreement)
