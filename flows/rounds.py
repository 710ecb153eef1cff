"""Which rounds are left to play, and whether the next has anything to learn from."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rlhf_core.advice import Diagnosis
from rlhf_core.console import say
from rlhf_core.errors import WaitingForLabels
from rlhf_core.reports.page import Table, markdown_table, plain, shown
from rlhf_pipeline.artifacts.ledger import WAITING, Ledger
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.artifacts.summary import summarise
from rlhf_pipeline.flows.round import open_round, play_round
from rlhf_pipeline.flows.turn import Turn
from rlhf_pipeline.tasks.compatibility import require_workable
from rlhf_pipeline.tasks.fingerprint import fingerprint
from rlhf_pipeline.tasks.live import name_subflow, show_summary


def play_rounds(turn: Turn, more: int | None, next_round: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Until the recipe's `rounds` are finished, or `more` further ones."""
    recipe, ledger = turn.recipe, Ledger(turn.workspace, turn.recipe.name)
    done, note = len(ledger.finished()), None
    target = max(recipe.rounds, len(ledger.rounds())) if more is None else done + more
    if done >= target:
        changed = ledger.finished()[-1].fingerprint != fingerprint(Registry(turn.workspace), recipe)
        note = f"{done} round(s) of '{recipe.name}' are finished, and finished rounds are frozen. "
        note += "The recipe or its data has changed since; that applies from the next round. " * changed
        say(note := note + "Use `--more 1` for another round, or a new `name` to start again.")
    for number in range(done + 1, target + 1):
        note = next_round()["note"]
        if len(ledger.finished()) < number:
            break
    return _summary(turn, note)


def play_next(turn: Turn) -> dict[str, Any]:
    recipe, ledger = turn.recipe, Ledger(turn.workspace, turn.recipe.name)
    require_workable(Registry(turn.workspace), recipe)
    current, rounds = fingerprint(Registry(turn.workspace), recipe), ledger.rounds()
    # Only a finished round has a fingerprint, so an open one is always taken up.
    if not (recipe.collect or recipe.revise) and rounds and rounds[-1].fingerprint == current:
        say(note := "Stopped: with no `collect` and no new data, another round has nothing to learn from.")
        return _summary(turn, note)
    # Waiting is no failure: the flow ends, and a later run takes the round up again.
    with suppress(WaitingForLabels), open_round(recipe, turn.workspace) as job:
        name_subflow(f"{job.name} round {job.round}")
        play_round(job, current)
    return _summary(turn, None)


def _why(entry: dict[str, Any]) -> str | None:
    return f"{entry['reason']} {Diagnosis(**entry['diagnosis'])}" if entry["diagnosis"] else entry["reason"]


def _summary(turn: Turn, note: str | None) -> dict[str, Any]:
    summary = summarise(turn.workspace, name := turn.recipe.name)
    rows = [
        (e["round"], e["policy"], shown(e["win_rate"], ".1%"), shown(e["kl"], "z.1f"), e["outcome"], _why(e))
        for e in summary["rounds"]
    ]
    table = markdown_table(Table(["Round", "Policy", "Wins over the original", "KL", "Outcome", "Why"], rows))
    waiting = "Serve the labelling page with `rlhf label`." if rows and rows[-1][4] == WAITING else ""
    text = f"The champion is **{plain(summary['champion'])}**. {plain(note or '')}{waiting}\n\n{table}"
    show_summary(text, f"{name}-rounds", "Summary")
    return summary | {"note": note}
