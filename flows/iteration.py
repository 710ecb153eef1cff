"""Which rounds are left to play, whether the next has anything to learn from, and how the flow run ends."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from prefect.client.schemas.objects import State

from rlhf_core.checks.compatibility import require_workable
from rlhf_core.errors import WaitingForLabels
from rlhf_core.runtime.console import say
from rlhf_pipeline.artifacts.export.summary import summarise
from rlhf_pipeline.artifacts.ledger.rounds import WAITING, Ledger, Round
from rlhf_pipeline.artifacts.versions.models import WorkspaceCatalog
from rlhf_pipeline.artifacts.versions.registry import Registry
from rlhf_pipeline.flows.endings import ended
from rlhf_pipeline.flows.locking import LockedRecipe
from rlhf_pipeline.flows.preparation import open_round
from rlhf_pipeline.flows.round import play_round
from rlhf_pipeline.flows.standing import show_standing, verdict
from rlhf_pipeline.tasks.wiring.fingerprint import fingerprint
from rlhf_pipeline.tasks.wiring.prefect_ui import name_flow_run, try_in_prefect

ROUNDS_IN_A_NAME = 3


class Obstacle(NamedTuple):
    """Why no further round is played."""

    outcome: str  # names the state of a flow run that plays none
    title: str  # names that flow run
    note: str


def play_rounds(locked: LockedRecipe, more: int | None, *, at_least_one: bool = False) -> State[Any]:
    """Play until the recipe's `rounds` are finished, or `more` further ones, or one does not finish.

    The state's result is what `rlhf run --json` prints.
    """
    recipe = locked.recipe
    ledger = Ledger(locked.workspace, recipe.name)
    done = len(ledger.finished())
    target = max(recipe.rounds, len(ledger.rounds())) if more is None else done + more
    if at_least_one:
        target = max(target, done + 1)
    obstacle = _all_finished(locked) if done >= target else None
    for number in range(done + 1, target + 1):
        if obstacle := _obstacle(locked):
            break
        _play_one(locked, earlier=ledger.finished()[done:])
        if len(ledger.finished()) < number:
            break
    return _end(locked, ledger.rounds()[done:], obstacle)


def _all_finished(locked: LockedRecipe) -> Obstacle:
    recipe = locked.recipe
    finished = Ledger(locked.workspace, recipe.name).finished()
    note = f"{len(finished)} round(s) of '{recipe.name}' are finished, and finished rounds are frozen. "
    if finished[-1].fingerprint != fingerprint(Registry(locked.workspace), recipe):
        note += "The recipe or its data has changed since; that applies from the next round. "
    note += "Use `--more 1` for another round, or a new `name` to start again."
    return Obstacle("nothing_new", "its rounds are finished", note)


def _obstacle(locked: LockedRecipe) -> Obstacle | None:
    recipe = locked.recipe
    ledger = Ledger(locked.workspace, recipe.name)
    if pending := ledger.awaiting_approval():
        note = f"Stopped: round {pending.round} awaits approval. Use `rlhf approve` or `rlhf reject` first."
        return Obstacle("blocked", f"blocked by the review of round {pending.round}", note)
    registry = Registry(locked.workspace)
    require_workable(WorkspaceCatalog(registry), recipe)
    rounds = ledger.rounds()
    gets_new_votes = recipe.collect or recipe.revise
    # Only a finished round has a fingerprint, so an open one is always taken up.
    last = rounds[-1].fingerprint if rounds else None
    if last and not gets_new_votes and last == fingerprint(registry, recipe):
        note = "Stopped: with no `collect` and no new data, another round has nothing to learn from."
        return Obstacle("nothing_new", f"no new data since round {len(rounds)}", note)
    return None


def _play_one(locked: LockedRecipe, earlier: Sequence[Round]) -> None:
    """Play the next round. `earlier` are those that this flow run has finished."""
    current = fingerprint(Registry(locked.workspace), locked.recipe)
    # Waiting is no failure: the flow ends, and a later run takes the round up again.
    with suppress(WaitingForLabels), open_round(locked.recipe, locked.workspace) as context:
        _name_after(context.name, earlier, context.round)
        play_round(context, current)


def _name_after(name: str, earlier: Sequence[Round], last: int) -> None:
    """Name the flow run after its rounds. Its state tells only of the last, so the others' outcomes are in the name."""
    titles = [f"round {entry.round} ({entry.outcome.replace('_', ' ')})" for entry in earlier]
    name_flow_run(f"{name} {', '.join([*titles, f'round {last}'][-ROUNDS_IN_A_NAME:])}")


def _end(locked: LockedRecipe, played: Sequence[Round], obstacle: Obstacle | None) -> State[Any]:
    """Write the Summary, and return the state of the last round that was played, or else of the obstacle."""
    name = locked.recipe.name
    note = obstacle.note if obstacle else None
    if note:
        say(note)
    waits = any(entry.outcome == WAITING for entry in played)
    try_in_prefect(lambda: show_standing(locked.workspace, name, note or "", ends_waiting=waits))
    result = summarise(locked.workspace, name) | {"note": note}
    if obstacle and not played:
        name_flow_run(f"{name}: {obstacle.title}")
        return ended(obstacle.outcome, obstacle.note, result)
    return ended(played[-1].outcome, "\n".join(map(verdict, reversed(played))), result)
