"""The round's reward report, and the gate."""

from collections.abc import Sequence

from rlhf_core.console import say
from rlhf_core.errors import GateError
from rlhf_core.evaluation.curves import BestOf
from rlhf_core.evaluation.gate import DPO_REMEDY, REMEDY, gate_failures, gate_tests_anything
from rlhf_core.evaluation.reward_evidence import RewardEvidence
from rlhf_core.reports.reward_page import reward_page
from rlhf_pipeline.tasks.job import Job
from rlhf_pipeline.tasks.measure import stored_evidence
from rlhf_pipeline.tasks.pages import publish_round_page
from rlhf_pipeline.tasks.stage import stage_task


def failures_at_gate(job: Job, evidence: RewardEvidence) -> list[str]:
    return gate_failures(evidence, job.recipe.reward.gate, learned=job.recipe.reward.judge is None)


def _is_tested(job: Job, evidence: RewardEvidence) -> bool:
    return gate_tests_anything(evidence, job.recipe.reward.gate, learned=job.recipe.reward.judge is None)


@stage_task
def report_reward(job: Job, evidence: RewardEvidence, best_of: Sequence[BestOf]) -> None:
    earlier = {}
    for entry in job.ledger.finished():
        found = stored_evidence(job, entry.reward_run_id) if entry.reward_run_id else None
        if found and len(found.anchor_gaps) == len(evidence.anchor_gaps):
            earlier[found.name] = found.anchor_gaps
    failures, gate = failures_at_gate(job, evidence), job.recipe.reward.gate
    notes = ["The gate is off, so it is used all the same."] if failures and not gate.enabled else []
    page = reward_page(
        evidence,
        f"{job.name}, round {job.round}: the reward",
        failures if _is_tested(job, evidence) else None,
        notes,
        earlier,
        best_of,
    )
    publish_round_page(job, "reward", page)


@stage_task
def gate(job: Job, evidence: RewardEvidence) -> None:
    failures = "; ".join(failures_at_gate(job, evidence))
    if failures and job.recipe.reward.gate.enabled:
        reason = f"The gate refused {evidence.name}: {failures}."
        job.ledger.record(job.round, outcome="gate_refused", reason=reason)
        raise GateError(f"{reason} {DPO_REMEDY if job.recipe.optimize.algorithm == 'dpo' else REMEDY}")
    job.ledger.record(job.round, outcome="open", reason=None)
    if failures:
        say(f"Gate: off. It would have refused {evidence.name}: {failures}.")
    elif _is_tested(job, evidence):
        say("Gate: passed.")
    else:
        say(f"Gate: {evidence.name} is not held to any preferences, so it is taken on trust.")
