"""A person's decisions on the champion, as flow runs: reviewing a candidate, and promoting by hand."""

import getpass
from typing import Any

from prefect.client.schemas.objects import State
from prefect.runtime import deployment, flow_run

from rlhf_core.errors import InputError
from rlhf_pipeline.artifacts.store.references import Reference
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.upkeep import promotion
from rlhf_pipeline.flows.endings import ended
from rlhf_pipeline.flows.standing import show_standing
from rlhf_pipeline.tasks.wiring.prefect_ui import name_flow_run, try_in_prefect


def review(workspace: Workspace, name: str, candidate: str, by: str, reason: str, *, approved: bool) -> State[Any]:
    """Record the decision. A form must say which candidate it showed, since it may have been open for days."""
    name_flow_run(f"review of {candidate or name}")
    if deployment.id and not candidate:
        raise InputError("The form names no candidate. Open it again or, if it stays empty, fill in Candidate.")
    entry = promotion.review(workspace, name, by, reason, approved=approved, candidate=candidate)
    name_flow_run(f"{name} round {entry.round}: review")
    message = entry.explanation()[0]
    try_in_prefect(lambda: show_standing(workspace, name, message))
    result = entry.model_dump(include={"round", "policy", "outcome", "review"})
    return ended("approved" if approved else "rejected", message, result)


def promote(workspace: Workspace, policy: str, reason: str, by: str) -> State[Any]:
    """Make the policy the champion. With no `by`, the ledger names the flow run of a form, or the user's account."""
    name_flow_run(f"promotion of {policy}")
    asker = f"The flow run {flow_run.id}" if deployment.id else _account()
    done = promotion.promote(workspace, policy, asker, reason or None, by)
    previous = "already" if done.previous == done.policy else done.previous
    message = f"The champion is {done.policy}. It was {previous}."
    try_in_prefect(lambda: show_standing(workspace, Reference.parse(done.policy).name))
    return ended("promoted_by_hand", message, done.model_dump())


def _account() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "Someone"
