"""The evidence that a round's stages store with their runs, and the summary on the round's own run."""

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rlhf_core.atomic import atomic_path
from rlhf_core.evaluation.policy_evidence import PolicyEvidence, Training
from rlhf_core.evaluation.reward_evidence import RewardEvidence
from rlhf_core.reports.page import Page
from rlhf_core.stages.promote import Decision, PromotionResult
from rlhf_core.stages.report import plot_rounds
from rlhf_pipeline.artifacts.context import RoundContext
from rlhf_pipeline.artifacts.ledger import Round
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.artifacts.runs import Run
from rlhf_pipeline.artifacts.workspace import Workspace

# These are copied from the run that trained the candidate to the round's own.
CURVES = ("policy/kl", "policy/length", "policy/entropy", "proxy/reward", "proxy/validation", "gold/score", "gold/kl")
ROUNDS_IN_PLOT = 10


def reward_evidence(workspace: Workspace, run_id: str) -> RewardEvidence:
    """What the run that measured a reward found."""
    return RewardEvidence.model_validate(Run(workspace, run_id).result())


def earlier_rewards(context: RoundContext) -> list[RewardEvidence]:
    """The evidence on the reward of each finished round."""
    run_ids = [entry.reward_run_id for entry in context.ledger.finished()]
    return [reward_evidence(context.workspace, run_id) for run_id in run_ids if run_id]


def training_of(workspace: Workspace, policy: str | None) -> Training | None:
    """The curves of the run that trained a stored policy. None if it is not there, or nothing measured its KL."""
    if policy is None or not Registry(workspace).exists(policy):
        return None
    result = Run(workspace, Registry(workspace).get(policy).origin.run_id).result()
    return Training.model_validate(result) if result else None


def store_test(run: Run, result: PromotionResult, judge_name: str) -> Decision:
    """Store a test's result with its run. Returns the decision, which now names that run."""
    decision = replace(result.decision, test_run_id=run.id)
    stored = {
        "round": asdict(decision),
        "samples": result.samples,
        "evidence": result.evidence.model_dump(mode="json"),
        "judge": judge_name,
    }
    run.store_result(stored)
    return decision


def stored_decision(run: Run) -> Decision:
    """The decision of a finished test."""
    result = run.result()
    assert result is not None
    return Decision(**result["round"])


def stored_test_evidence(workspace: Workspace, run_id: str | None) -> PolicyEvidence:
    """What a test measured. It is empty for a round that had no test."""
    return PolicyEvidence.model_validate(_test_result(workspace, run_id).get("evidence", {}))


def earlier_tests(context: RoundContext, run_id: str | None) -> list[PolicyEvidence]:
    """The evidence of the finished rounds that were tested by the same judge as the test in this run."""
    judge = _judge_of(_test_result(context.workspace, run_id))
    results = [_test_result(context.workspace, entry.test_run_id) for entry in context.ledger.finished()]
    return [
        PolicyEvidence.model_validate(result.get("evidence", {})) for result in results if _judge_of(result) == judge
    ]


def log_round(context: RoundContext, entry: Round) -> None:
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
    shown = entry.model_dump(include={"outcome", "prompts", "preferences", "reward", "policy"}, exclude_none=True)
    run.tags({f"rlhf.{name}": value for name, value in shown.items()})


def store_page(page: Page, kind: str, path: Path, run: Run) -> None:
    """Write a report to `path`, and store it and its figures with the run."""
    html = page.html().encode()
    with atomic_path(path) as draft:
        draft.write_bytes(html)
    figures = {f"{kind}-figures/{picture.name}.png": picture.png for picture in page.pictures()}
    run.files({f"{kind}.html": html, **figures})


def _test_result(workspace: Workspace, run_id: str | None) -> dict[str, Any]:
    result = Run(workspace, run_id).result() if run_id else None
    return result or {}


def _judge_of(result: dict[str, Any]) -> str:
    """The name of a test's judge. A `holdout` judge gets a new version in each round, and counts as the same."""
    if not result:
        return ""
    # Format 1 has the name only at the start of the judge's description.
    name = result.get("judge") or result["round"]["gold"].partition(", ")[0]
    return re.sub(r"(\+gold/reward):\d+", r"\1", name)
