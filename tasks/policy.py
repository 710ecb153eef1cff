"""The tasks that train a candidate, test it, and finish the round."""

from collections.abc import Sequence
from dataclasses import asdict

from rlhf_core.console import say
from rlhf_core.evaluation.curves import BestOf
from rlhf_core.stages import optimize, promote, report
from rlhf_pipeline.artifacts import history
from rlhf_pipeline.artifacts.context import RoundContext, RoundRefs
from rlhf_pipeline.artifacts.ledger import AWAITING_APPROVAL, Round
from rlhf_pipeline.artifacts.stages import policy as specs
from rlhf_pipeline.artifacts.stages.reward import resolve_gold
from rlhf_pipeline.artifacts.workspace import clear_work
from rlhf_pipeline.tasks.live import link_back
from rlhf_pipeline.tasks.reporting import open_stage, publish_page
from rlhf_pipeline.tasks.stage import stage_task
from rlhf_pipeline.tasks.start import start_sample


@stage_task
def optimize_policy(context: RoundContext, refs: RoundRefs, teacher: str | None, holdout: str | None) -> str:
    """`teacher` is the reward model, the preferences for a method that needs no reward, or None for `reward.judge`."""
    request = specs.optimize_request(context, refs, teacher, holdout, start_sample(context, refs))
    stored = request.spec.stored_version()
    if stored:
        return stored
    with open_stage(request.spec) as stage:
        result = optimize.optimize(context.setup, request.given, stage)
        training = optimize.summarise_training(result.progress, stage.run.history)
        if training.points:
            stage.run.store_result(training.model_dump(mode="json"))
        details = specs.candidate_details(result.progress, training)
        return stage.publish_checkpoint(result.folder, result.progress.best_step, details)


@stage_task
def judge_candidate(
    context: RoundContext, refs: RoundRefs, candidate: str, reward: str | None, holdout: str | None
) -> promote.Decision:
    gold = resolve_gold(context, holdout)
    if gold is None:
        kl = context.registry.get(candidate).origin.details["kl"]
        return promote.undecided(kl, *context.ledger.test_prompts_used())
    request = specs.promotion_request(context, refs, candidate, reward, gold)
    finished = request.spec.finished_run()
    if finished:
        say("Test: unchanged")
        return history.stored_decision(finished)
    with open_stage(request.spec) as stage:
        result = promote.judge_candidate(context.setup, request.given, stage)
        return history.store_test(stage.run, result, gold.judge.name)


@stage_task
def report_policy(
    context: RoundContext, refs: RoundRefs, candidate: str, decision: promote.Decision, best_of: Sequence[BestOf]
) -> report.Findings:
    result = report.report_candidate(context.setup, specs.report_input(context, refs, candidate, decision, best_of))
    publish_page(result.page, "policy", context.report_path("policy"), context.run)
    return result.findings


@stage_task
def finish_round(
    context: RoundContext, decision: promote.Decision, findings: report.Findings, fingerprint: str
) -> Round:
    """Freeze the round. The ledger is written last: a run killed before that repeats only what is harmless."""
    fields = asdict(decision) | asdict(findings) | {"fingerprint": fingerprint}
    history.log_round(context, Round(**context.ledger.rounds()[-1].model_dump() | fields))
    link_back(context.workspace, context.run, decision.reason)
    entry = context.ledger.record(context.round, finished=True, **fields)
    clear_work(context.work_folder)
    context.close_labelling()
    headings = {"promoted": "Promoted", AWAITING_APPROVAL: "Awaiting approval:"}
    say(f"{headings.get(entry.outcome, 'Not promoted:')} {entry.policy}. {entry.reason}")
    if entry.diagnosis:
        say(str(entry.diagnosis))
    return entry
