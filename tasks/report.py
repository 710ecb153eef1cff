"""Reporting on the candidate, and finishing the round."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime

from rlhf_core.data.records import Comparison
from rlhf_core.evaluation.curves import BestOf
from rlhf_core.evaluation.rewards.audit import JudgeAudit, audit_voting_models
from rlhf_core.labelling.overview import Overview, overviews
from rlhf_core.labelling.queue import LabelQueue
from rlhf_core.labelling.records import Batch
from rlhf_core.reports.review_panel import Circumstances
from rlhf_core.rounds.decision import Decision
from rlhf_core.runtime.console import say
from rlhf_core.stages import report
from rlhf_core.stages.report import ReportInput, plot_rounds
from rlhf_pipeline.artifacts.ledger.rounds import AWAITING_APPROVAL, Round
from rlhf_pipeline.artifacts.runs.display import show_state
from rlhf_pipeline.artifacts.runs.evidence import (
    reward_evidence,
    stored_test_evidence,
    tests_by_same_judge,
    training_of,
)
from rlhf_pipeline.artifacts.runs.run import Run
from rlhf_pipeline.artifacts.store.workspace import clear_work
from rlhf_pipeline.artifacts.versions.data import load_comparisons
from rlhf_pipeline.tasks.wiring.context import RoundContext, RoundRefs
from rlhf_pipeline.tasks.wiring.reporting import publish_page
from rlhf_pipeline.tasks.wiring.retries import stage_task

# These are copied from the run that trained the candidate to the round's own.
CURVES = ("policy/kl", "policy/length", "policy/entropy", "proxy/reward", "proxy/validation", "gold/score", "gold/kl")
ROUNDS_IN_PLOT = 10
MOST_VOTERS_NAMED = 12


@stage_task
def report_policy(
    context: RoundContext, refs: RoundRefs, candidate: str, decision: Decision, points: Sequence[BestOf]
) -> report.Findings:
    workspace = context.workspace
    reward_run = context.ledger.rounds()[-1].reward_run_id
    earlier_tests = [entry.test_run_id for entry in context.ledger.finished()]
    given = ReportInput(
        candidate=candidate,
        decision=decision,
        test=stored_test_evidence(workspace, decision.test_run_id),
        earlier_tests=tests_by_same_judge(workspace, decision.test_run_id, earlier_tests),
        training=training_of(workspace, candidate),
        reward=reward_evidence(workspace, reward_run) if reward_run else None,
        best_of=points,
        circumstances=_circumstances(context, refs, candidate, decision),
        is_challenger=refs.is_challenger,
    )
    result = report.report_candidate(context.setup, given)
    publish_page(result.page, "policy", context.report_path("policy"), context.run)
    return result.findings


def _circumstances(context: RoundContext, refs: RoundRefs, candidate: str, decision: Decision) -> Circumstances:
    entry = context.ledger.rounds()[-1]
    judge = context.recipe.reward.judge
    models = {
        "Candidate": candidate,
        "Champion": refs.champion,
        "Original": f"{refs.original}, from {context.recipe.policy.model}",
        "Reward": entry.reward or (context.setup.identify(judge).name if judge else "the candidate's implicit one"),
        "Gold": decision.gold or "none",
    }
    voters: Counter[str] = Counter()
    comparisons = load_comparisons(context.registry, entry.preferences) if entry.preferences else []
    for comparison in comparisons:
        voters.update(f"{vote.voter or 'unnamed'} ({vote.voter_kind})" for vote in comparison.votes)
    most = dict(voters.most_common(MOST_VOTERS_NAMED))
    if len(voters) > len(most):
        most[f"{len(voters) - len(most):,} others"] = voters.total() - sum(most.values())

    links = {"This round in MLflow": context.run.link}
    if entry.reward_run_id:
        links["The reward's report"] = context.report_path("reward").name
    if context.round > 1:
        earlier = context.workspace.report(context.name, context.round - 1, "policy")
        links["The round before"] = f"../{earlier.parent.name}/{earlier.name}"
    date = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    return Circumstances(date, models, most, links, _peoples_test(context), _audits(context, decision, comparisons))


def _audits(context: RoundContext, decision: Decision, comparisons: Sequence[Comparison]) -> dict[str, JudgeAudit]:
    """Gold against the people who confirmed, round by round, and each model that voted on pairs that people did."""
    by_round = {entry.round: entry.judge_audit for entry in context.ledger.finished()}
    by_round[context.round] = decision.judge_audit
    audits = {f"Gold, in round {number}": audit for number, audit in by_round.items() if audit}
    if len({vote.voter_kind == "model" for comparison in comparisons for vote in comparison.votes}) > 1:
        voting = audit_voting_models(comparisons, [comparison.prompt for comparison in comparisons])
        audits |= {f"{name}, in the preferences": audit for name, audit in voting.items()}
    return audits


def _peoples_test(context: RoundContext) -> Overview | None:
    """Who decided the round's test, and how, if people did."""
    if context.recipe.people_who_test is None or not context.workspace.labels.exists():
        return None
    batches = overviews(LabelQueue(context.workspace.labels), context.name)
    return next((one for one in batches if one.batch == Batch(context.name, context.round, "gold")), None)


@stage_task
def finish_round(context: RoundContext, decision: Decision, findings: report.Findings, fingerprint: str) -> Round:
    """Freeze the round. The ledger is written last: a run killed before that repeats only what is harmless."""
    fields = asdict(decision) | asdict(findings) | {"fingerprint": fingerprint}
    _log_round(context, Round(**context.ledger.rounds()[-1].model_dump() | fields))
    entry = context.ledger.record(context.round, finished=True, **fields)
    clear_work(context.work_folder)
    context.close_labelling()
    headings = {"promoted": "Promoted", AWAITING_APPROVAL: "Awaiting approval:"}
    say(f"{headings.get(entry.outcome, 'Not promoted:')} {entry.policy}. {entry.reason}")
    if entry.diagnosis:
        say(str(entry.diagnosis))
    return entry


def _log_round(context: RoundContext, entry: Round) -> None:
    """Put the round's results and curves on its own run, where MLflow compares rounds."""
    run = context.run
    assert entry.policy is not None
    training_run = Run(context.workspace, context.registry.get(entry.policy).origin.run_id)
    for key in CURVES:
        run.copy_curve(training_run, key)
    values = {
        "reward_model/accuracy": entry.reward_accuracy,
        "gold/win_rate": entry.win_rate,
        "gold/test_kl": entry.kl,
        "policy/kl": None if run.history("policy/kl") else entry.kl,  # a method that samples nothing has no such curve
        "gold/champion_win_rate": entry.champion_win_rate,
        "gold/confirm_win_rate": entry.confirm_win_rate,
        "gold/agreement_with_people": entry.judge_audit.agreement.value if entry.judge_audit else None,
        **{f"gold/rival/{name}": win_rate for name, win_rate in entry.rivals.items()},
        **{f"gold/benchmark/{name}": scores["candidate"] for name, scores in entry.benchmarks.items()},
        "gold/promoted": entry.promoted,
        "gold/length_controlled_win_rate": entry.length_controlled_win_rate,
        "gold/alarms": len(entry.alarms),
    }
    run.metrics({name: value for name, value in values.items() if value is not None})

    trainings = {
        other.round: training_of(context.workspace, other.policy) for other in context.ledger.rounds()[-ROUNDS_IN_PLOT:]
    }
    path = context.workspace.plot(context.folder_name)
    if plot_rounds(context.name, {number: curves for number, curves in trainings.items() if curves}, path):
        run.files({path.name: path.read_bytes()})
    # The outcome comes last, so that a round which fails before this is not shown as promoted.
    shown = entry.model_dump(
        include={"outcome", "prompts", "preferences", "reward", "policy", "rests_on"}, exclude_none=True
    )
    run.tags({f"rlhf.{name}": value for name, value in shown.items()})
    show_state(context.workspace, run.id, entry.outcome, *entry.explanation())
