"""One round, from prompts to promotion, and the steps that the flows of single stages share with it."""

from dataclasses import dataclass

from rlhf_core.evaluation.curves import BestOf
from rlhf_core.evaluation.rewards.evidence import RewardEvidence
from rlhf_core.planning.countdown import Countdown
from rlhf_core.rounds.gold import trains_gold_judge
from rlhf_core.runtime.console import say
from rlhf_core.stages.gate import decide_gate
from rlhf_pipeline.artifacts.ledger.rounds import Round
from rlhf_pipeline.artifacts.runs.evidence import reward_evidence
from rlhf_pipeline.artifacts.store.references import Reference
from rlhf_pipeline.artifacts.versions.merged_copies import temporary_copies
from rlhf_pipeline.flows.preparation import check_training, prepare, store_inputs
from rlhf_pipeline.tasks.benchmark import score_benchmarks
from rlhf_pipeline.tasks.checks import check_start, start_countdown
from rlhf_pipeline.tasks.collect import collect_preferences
from rlhf_pipeline.tasks.confirm import confirm_candidate, with_its_word
from rlhf_pipeline.tasks.gather import gather_preferences
from rlhf_pipeline.tasks.imports import import_preferences
from rlhf_pipeline.tasks.measure import gate, measure_reward, report_reward, try_best_of
from rlhf_pipeline.tasks.optimize import optimize_policy
from rlhf_pipeline.tasks.promote import judge_candidate
from rlhf_pipeline.tasks.report import finish_round, report_policy
from rlhf_pipeline.tasks.revise import revise_answers
from rlhf_pipeline.tasks.reward import adopt_reward, train_gold_judge, train_reward
from rlhf_pipeline.tasks.start import settle_lengths
from rlhf_pipeline.tasks.wiring.context import RoundContext, RoundRefs

NO_COUNTDOWN = Countdown({})


@dataclass(frozen=True)
class Candidate:
    policy: str
    holdout: str | None  # the gold judge, if one was trained to watch it
    best_of: list[BestOf]


def play_round(context: RoundContext, fingerprint: str) -> Round:
    """Prompts, preferences, reward, gate, training, test, and then promote or keep."""
    with temporary_copies(context.workspace):
        imported = import_preferences(context)
        inputs = store_inputs(context, imported)
        context = check_training(context, inputs)
        refs = prepare(context, inputs, imported)
        context = settle_lengths(context, refs)
        check_start(context, refs)
        if context.recipe.gold.benchmarks:  # now, so that a task which cannot run costs no training
            score_benchmarks(context, [refs.original, refs.champion])
        countdown = start_countdown(context, refs, imported)

        if context.recipe.collect:
            countdown.announce("collect")
            context.note_collected(collect_preferences(context, refs, refs.best_of_base))
            context.note_going_on()
        preferences = gather(context, refs, imported)

        countdown.announce("train-reward")
        reward = make_reward(context, refs, preferences) if context.recipe.optimize.needs_reward else None
        candidate = train_candidate(context, refs, reward, preferences, countdown)

        countdown.announce("test")
        decision = judge_candidate(context, refs, candidate.policy, reward, candidate.holdout)
        if decision.promoted and context.asks_to_confirm:
            used = decision.test_position
            decision = decision.after(
                confirm_candidate(context, refs, candidate.policy, reward, candidate.holdout, used)
            )
        decision = context.conclude(with_its_word(context, decision, candidate.holdout))
        findings = report_policy(context, refs, candidate.policy, decision, candidate.best_of)
        return finish_round(context, decision, findings, fingerprint)


def gather(context: RoundContext, refs: RoundRefs, imported: list[str]) -> str | None:
    """Join the imported, collected and revised votes to the earlier rounds'. None if the recipe has no votes."""
    if under_test := context.under_test():
        say("People are judging the final test, so new data and changes to who is excluded train from the next round.")
        return under_test.preferences
    added = imported + context.collected_votes()
    if context.recipe.revise:
        added.append(revise_answers(context, refs.prompts, refs.revised).preferences)
    preferences = gather_preferences(context, added)
    context.ledger.record(context.round, preferences=preferences)
    return preferences


def make_reward(context: RoundContext, refs: RoundRefs, preferences: str | None) -> str | None:
    """Adopt or train the round's reward model. None if the reward is a judge, or there is nothing to train on."""
    settings = context.recipe.reward
    if settings.existing:
        return adopt_reward(context, refs, settings.existing)
    if settings.trains_a_model and (preferences or settings.steps):
        return train_reward(context, refs, preferences)
    return None


def examine_reward(
    context: RoundContext, refs: RoundRefs, reward: str | None, preferences: str | None
) -> RewardEvidence:
    """Measure the reward, note the result in the ledger, and write its report."""
    run_id = measure_reward(context, refs, reward, preferences)
    evidence = reward_evidence(context.workspace, run_id)
    is_a_reward_model = reward is not None and Reference.parse(reward).kind == "reward"
    context.ledger.record(
        context.round,
        reward=reward if is_a_reward_model else None,
        reward_accuracy=evidence.heldout.report.accuracy.value if evidence.heldout else None,
        reward_weaknesses=evidence.weaknesses,
        reward_run_id=run_id,
    )
    # Best-of-n is not worth its time for a reward that is refused, and cannot run before gold is trained.
    best_of = []
    if not decide_gate(context.recipe, evidence).refused and not trains_gold_judge(context.recipe):
        best_of = try_best_of(context, refs, reward, None)
    report_reward(context, evidence, best_of)
    return evidence


def train_candidate(
    context: RoundContext,
    refs: RoundRefs,
    reward: str | None,
    preferences: str | None,
    countdown: Countdown = NO_COUNTDOWN,
) -> Candidate:
    """Pass the gate and train.

    A method that learns straight from preferences has no reward until it is trained. Its implicit reward then faces the
    gate after training.
    """
    needs_reward = context.recipe.optimize.needs_reward
    if needs_reward:
        gate(context, examine_reward(context, refs, reward, preferences))
    holdout = None
    if trains_gold_judge(context.recipe) and preferences:
        holdout = train_gold_judge(context, refs, preferences)
    best_of = try_best_of(context, refs, reward, holdout) if needs_reward else []

    countdown.announce("optimize")
    policy = optimize_policy(context, refs, reward, preferences, holdout)
    context.ledger.record(context.round, policy=policy)
    if not needs_reward:
        gate(context, examine_reward(context, refs, policy, preferences))
    return Candidate(policy, holdout, best_of)
