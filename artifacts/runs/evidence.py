"""Reading the evidence that stages have stored with their runs."""

import re
from collections.abc import Sequence
from typing import Any

from rlhf_core.evaluation.policy_evidence import PolicyEvidence, Training
from rlhf_core.evaluation.rewards.evidence import RewardEvidence
from rlhf_core.migrations import judge_of_test
from rlhf_pipeline.artifacts.runs.run import Run
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.registry import Registry


def reward_evidence(workspace: Workspace, run_id: str) -> RewardEvidence:
    """What the run that measured a reward found."""
    return RewardEvidence.model_validate(Run(workspace, run_id).result())


def training_of(workspace: Workspace, policy: str | None) -> Training | None:
    """The curves of the run that trained a stored policy. None if it is not there, or nothing measured its KL."""
    if policy is None or not Registry(workspace).exists(policy):
        return None
    result = Run(workspace, Registry(workspace).get(policy).origin.run_id).result()
    return Training.model_validate(result) if result else None


def stored_test_evidence(workspace: Workspace, run_id: str | None) -> PolicyEvidence:
    """What a test measured. It is empty for a round that had no test."""
    return PolicyEvidence.model_validate(_test_result(workspace, run_id).get("evidence", {}))


def tests_by_same_judge(workspace: Workspace, run_id: str | None, others: Sequence[str | None]) -> list[PolicyEvidence]:
    """The evidence of those `others` runs that were tested by the same judge as the test in this run."""
    judge = _judge_of(_test_result(workspace, run_id))
    results = [_test_result(workspace, other) for other in others]
    alike = [result for result in results if _judge_of(result) == judge]
    return [PolicyEvidence.model_validate(result.get("evidence", {})) for result in alike]


def _test_result(workspace: Workspace, run_id: str | None) -> dict[str, Any]:
    result = Run(workspace, run_id).result() if run_id else None
    return result or {}


def _judge_of(result: dict[str, Any]) -> str:
    """The name of a test's judge. A `holdout` judge gets a new version in each round, and counts as the same."""
    if not result:
        return ""
    return re.sub(r"(\+gold/reward):\d+", r"\1", judge_of_test(result))
