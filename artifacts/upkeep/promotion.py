"""Changing the champion by hand: approving a candidate, or rolling forward or back."""

from dataclasses import replace
from datetime import UTC, datetime

from rlhf_core.data.records import name_key
from rlhf_core.errors import InputError
from rlhf_core.runtime.hashing import digest
from rlhf_pipeline.artifacts.ledger.rounds import Ledger, Promotion, Review, Round
from rlhf_pipeline.artifacts.migrations import upgrade_to_flavours
from rlhf_pipeline.artifacts.runs.display import show_state
from rlhf_pipeline.artifacts.runs.live import is_worse_live, live_finding
from rlhf_pipeline.artifacts.runs.run import Run
from rlhf_pipeline.artifacts.store.lease import exclusive
from rlhf_pipeline.artifacts.store.references import Reference
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.upkeep.repairs import require_ledger
from rlhf_pipeline.artifacts.versions.data import load_split
from rlhf_pipeline.artifacts.versions.registry import Registry, Version

LONGEST_REASON = 500


def review(workspace: Workspace, name: str, by: str, reason: str, *, approved: bool, candidate: str = "") -> Round:
    """Approve or reject the candidate that awaits approval, and return its round.

    `candidate` is the policy that the reviewer has seen, if they say. Another one is not decided on.
    """
    registry = Registry(workspace)
    registry.require_names(name)
    with exclusive(workspace, name):
        require_ledger(workspace, name)
        ledger = Ledger(workspace, name)
        entry = ledger.awaiting_approval()
        if entry is None or entry.policy is None:
            raise InputError(f"No round of '{name}' awaits approval. `rlhf status {name}` shows its rounds.")
        if candidate and candidate.strip() != entry.policy:
            raise InputError(
                f"This review is of {candidate}, but {entry.policy}, of round {entry.round}, now awaits approval. "
                "Nothing was decided. Read that one's report, and review it by its name."
            )
        _require_approver(entry, by, reason)
        if approved and is_worse_live(workspace, entry):
            raise InputError(
                f"{live_finding(workspace, entry)} Nothing was decided. Reject it. To make it the champion all the "
                "same, then use `rlhf promote`."
            )
        if approved:
            registry.fetch(registry.get(entry.policy))  # checks its hash
        decision = Review(approved=approved, by=by.strip(), reason=reason.strip(), time=datetime.now(UTC).isoformat())
        ledger.record_review(entry.round, decision)
        ledger.sync_alias()
        upgrade_to_flavours(registry, entry.policy)
        reviewed = ledger.rounds()[entry.round - 1]
        if reviewed.run_id:
            run = Run(workspace, reviewed.run_id)
            run.tags({"rlhf.outcome": reviewed.outcome, "rlhf.reviewed_by": decision.by})
            run.metrics({"gold/promoted": approved}, step=1)
            show_state(workspace, run.id, reviewed.outcome, *reviewed.explanation(), live_finding(workspace, entry))
    return reviewed


def _require_approver(entry: Round, by: str, reason: str | None) -> None:
    """Raise unless this person may approve, by the recipe as it was in that round, and has given a reason."""
    if not by.strip() or not (reason or "").strip():
        raise InputError("This needs a person's approval. Give their name as `--by`, and a `--reason`.")
    _require_brief(by + (reason or ""))
    if isinstance(entry.approval, tuple) and name_key(by) not in map(name_key, entry.approval):
        raise InputError(f"{by} is not among those who may approve: {', '.join(entry.approval)}. Name one as `--by`.")


def _require_brief(reason: str) -> None:
    if len(reason) > LONGEST_REASON:
        raise InputError(f"The reason has {len(reason):,} characters. Keep it to {LONGEST_REASON}.")


def _require_approval_if_on(ledger: Ledger, policy: str, approver: str, reason: str | None) -> None:
    """Under `approval`, only a rollback needs none."""
    rounds = ledger.rounds()
    if not rounds or not rounds[-1].approval or policy in ledger.former_champions():
        return
    if ledger.awaiting_approval():
        raise InputError(f"Round {rounds[-1].round} awaits approval. Use `rlhf approve` or `rlhf reject` first.")
    _require_approver(rounds[-1], approver, reason)


def promote(workspace: Workspace, ref: str, by: str, reason: str | None, approver: str = "") -> Promotion:
    """Make a stored policy its recipe's champion with no test, and record in the ledger who did it and why.

    `by` is the account or flow run that asks. A named `approver` is recorded in its place.
    """
    _require_brief(reason or "")
    reference = Reference.parse(ref)
    name = reference.name.partition("+")[0]
    is_from_sweep = reference.name != name  # a sweep's versions are under `NAME+sweep`
    registry = Registry(workspace)
    version = registry.get(ref, "policy")
    registry.fetch(version)  # checks its hash: a damaged policy must not become the champion

    with exclusive(workspace, name):
        ledger = Ledger(workspace, name)
        require_ledger(workspace, name)
        _require_approval_if_on(ledger, version.ref, approver, reason)
        if is_from_sweep:
            _require_same_original_and_split(registry, ledger, version)
            version = _republish_under(name, registry, version)
        promotion = Promotion(policy=version.ref, previous=ledger.champion(), by=approver or by, reason=reason)
        if promotion.policy != promotion.previous:
            ledger.record_promotion(promotion)
        ledger.sync_alias()
        upgrade_to_flavours(registry, version.ref)
    return promotion


def _require_same_original_and_split(registry: Registry, ledger: Ledger, version: Version) -> None:
    """Raise unless a sweep's policy comes from the recipe's original policy and never trained on its held-back prompts.

    Later rounds measure the champion against that original, on those prompts.
    """
    inputs = version.origin.inputs
    last_round = next((entry for entry in reversed(ledger.rounds()) if entry.original), None)
    remedy = "Put the sweep's settings in the recipe, and run its round."
    if last_round is None or not last_round.original or not last_round.prompts or "original" not in inputs:
        raise InputError(f"{version.ref} can only follow a round of the recipe's own. {remedy}")

    sweep_original = registry.get(inputs["original"])
    recipe_original = registry.get(last_round.original)
    if sweep_original.files.sha256 != recipe_original.files.sha256:
        raise InputError(f"{version.ref} comes from another model than {last_round.original}. {remedy}")

    sweep_split = load_split(registry, inputs["prompts"])
    recipe_split = load_split(registry, last_round.prompts)
    if recipe_split.holds_back_training_of(sweep_split):
        raise InputError(f"{version.ref} was trained on prompts that {last_round.prompts} holds back. {remedy}")


def _republish_under(name: str, registry: Registry, version: Version) -> Version:
    """Return a version of `NAME/policy` with the files of a sweep's policy, so that the champion alias can name it."""
    key = digest("promoted", version.ref)
    existing = registry.find(name, "policy", key)
    if existing:
        return existing
    origin = replace(version.origin, key=key, inputs=version.origin.inputs | {"sweep": version.ref})
    upgrade_to_flavours(registry, version.ref)
    return registry.publish(name, "policy", version.files, origin)
