"""Freezing a round, and what is shown of it."""

from pathlib import Path
from typing import Any

from rlhf_core.atomic import atomic_path, remove
from rlhf_core.console import say
from rlhf_core.evaluation.curves import Curve, plot_curves
from rlhf_core.judges.queue import LabelQueue
from rlhf_pipeline.artifacts.ledger import Round
from rlhf_pipeline.artifacts.runs import Run
from rlhf_pipeline.tasks.job import Job
from rlhf_pipeline.tasks.stage import stage_task


@stage_task
def finish_round(job: Job, fields: dict[str, Any]) -> Round:
    """The ledger is written last: a run killed before that repeats only what is harmless to repeat."""
    rounds = job.ledger.rounds()
    entry = Round(**rounds[-1].model_dump() | fields)
    assert job.run_id is not None
    run = Run(job.workspace, job.run_id)
    run.params(job.recipe.model_dump(mode="json") | {"round": job.round})
    values = {"reward_model/accuracy": entry.reward_accuracy, "gold/win_rate": entry.win_rate, "policy/kl": entry.kl}
    values |= {"gold/champion_win_rate": entry.champion_win_rate, "gold/promoted": entry.promoted}
    run.metrics({name: value for name, value in values.items() if value is not None})
    shown = entry.model_dump(include={"outcome", "prompts", "preferences", "reward", "policy"}, exclude_none=True)
    run.tags({f"rlhf.{name}": value for name, value in shown.items()} | {"mlflow.note.content": entry.reason or ""})
    if plot := _plot(job, rounds):
        run.file(plot)
    entry = job.ledger.record(job.round, finished=True, **fields)
    remove(job.workspace.work(job.name))
    if job.workspace.labels.exists():
        LabelQueue(job.workspace.labels).close(job.name)
    say(f"{'Promoted' if entry.promoted else 'Not promoted:'} {entry.policy}. {entry.reason}")
    return entry


def _plot(job: Job, rounds: list[Round]) -> Path | None:
    curves = []
    for entry in rounds:
        origin = job.registry.get(entry.policy or "").origin
        run = Run(job.workspace, origin.run_id)
        kl, proxy, gold = (run.history(key) for key in ("gold/kl", "proxy/validation", "gold/score"))
        if origin.details["step"] in gold:
            x, left, right = ([values[step] for step in gold] for values in (kl, proxy, gold))
            curves.append(Curve(f"Round {entry.round}", x, left, right, list(gold).index(origin.details["step"])))
    if not curves:
        return None
    path = job.workspace.plot(job.name)
    with atomic_path(path) as draft:
        plot_curves(curves, f"{job.name}, on validation prompts").savefig(draft, format="png")
    return path
