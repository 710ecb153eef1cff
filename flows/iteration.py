"""Which rounds are left to play, and whether the next has anything to learn from."""

from contextlib import suppress
from typing import Any

from rlhf_core.checks.compatibility import require_workable
from rlhf_core.errors import WaitingForLabels
from rlhf_core.reports.page import Table, escape_markdown, format_optional, markdown_table
from rlhf_core.runtime.console import say
from rlhf_pipeline.artifacts.export.summary import summarise
from rlhf_pipeline.artifacts.ledger.rounds import WAITING, Ledger, Round
from rlhf_pipeline.artifacts.runs.run import Run
from rlhf_pipeline.artifacts.versions.models import WorkspaceCatalog
from rlhf_pipeline.artifacts.versions.registry import Registry
from rlhf_pipeline.flows.locking import LockedRecipe
from rlhf_pipeline.flows.preparation import open_round
from rlhf_pipeline.flows.round import play_round
from rlhf_pipeline.tasks.wiring.fingerprint import fingerprint
from rlhf_pipeline.tasks.wiring.live import name_flow_run, show_summary


def play_rounds(locked: LockedRecipe, more: int | None, *, at_least_one: bool = False) -> dict[str, Any]:
    """Play until the recipe's `rounds` are finished, or `more` further ones, or one does not finish.

    Returns what `rlhf run --json` prints.
    """
    recipe = locked.recipe
    ledger = Ledger(locked.workspace, recipe.name)
    done = len(ledger.finished())
    target = max(recipe.rounds, len(ledger.rounds())) if more is None else done + more
    if at_least_one:
        target = max(target, done + 1)
    note = None
    if done >= target:
        note = f"{done} round(s) of '{recipe.name}' are finished, and finished rounds are frozen. "
        if ledger.finished()[-1].fingerprint != fingerprint(Registry(locked.workspace), recipe):
            note += "The recipe or its data has changed since; that applies from the next round. "
        note += "Use `--more 1` for another round, or a new `name` to start again."
        say(note)
    for number in range(done + 1, target + 1):
        note = _play_one(locked)
        if len(ledger.finished()) < number:
            break
    return _summary(locked, note)


def play_next(locked: LockedRecipe) -> dict[str, Any]:
    """Finish the open round, or play a new one unless it would only repeat the last."""
    return _summary(locked, _play_one(locked))


def _play_one(locked: LockedRecipe) -> str | None:
    """Play the next round, or return why not."""
    recipe = locked.recipe
    pending = Ledger(locked.workspace, recipe.name).awaiting_approval()
    if pending:
        note = f"Stopped: round {pending.round} awaits approval. Use `rlhf approve` or `rlhf reject` first."
        say(note)
        return note
    registry = Registry(locked.workspace)
    require_workable(WorkspaceCatalog(registry), recipe)
    current = fingerprint(registry, recipe)
    rounds = Ledger(locked.workspace, recipe.name).rounds()
    gets_new_votes = recipe.collect or recipe.revise
    # Only a finished round has a fingerprint, so an open one is always taken up.
    if not gets_new_votes and rounds and rounds[-1].fingerprint == current:
        note = "Stopped: with no `collect` and no new data, another round has nothing to learn from."
        say(note)
        return note
    # Waiting is no failure: the flow ends, and a later run takes the round up again.
    with suppress(WaitingForLabels), open_round(recipe, locked.workspace) as context:
        name_flow_run(f"{context.name} round {context.round}")
        play_round(context, current)
    return None


def _summary(locked: LockedRecipe, note: str | None) -> dict[str, Any]:
    """Show a table of the recipe's rounds in Prefect, and return the same as plain data."""
    name = locked.recipe.name
    ledger = Ledger(locked.workspace, name)
    rounds = ledger.rounds()
    columns = ["Round", "Policy", "Wins over the original", "KL", "Outcome", "Why"]
    table = markdown_table(Table(columns, [_row(entry) for entry in rounds]))
    text = f"The champion is **{escape_markdown(ledger.champion())}**. {escape_markdown(note or '')}"
    if rounds and rounds[-1].outcome == WAITING:
        text += "Serve the labelling page with `rlhf label`."
    if ledger.awaiting_approval():
        text += "Approve or reject its challenger with the deployment `rlhf-review`."
    links = [
        f"[Round {entry.round} in MLflow, with its reports]({Run(locked.workspace, entry.run_id).link})"
        for entry in rounds[-1:]
        if entry.run_id
    ]
    show_summary("\n\n".join([text, *links, table]), f"{name}-rounds", "Summary")
    return summarise(locked.workspace, name) | {"note": note}


def _row(entry: Round) -> tuple[object, ...]:
    why = f"{entry.reason} {entry.diagnosis}" if entry.diagnosis else entry.reason
    return (
        entry.round,
        entry.policy,
        format_optional(entry.win_rate, ".1%"),
        format_optional(entry.kl, "z.1f"),
        entry.outcome,
        why,
    )
