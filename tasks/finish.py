"""The round's policy report, and freezing the round."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rlhf_core.atomic import atomic_path, remove
from rlhf_core.console import say
from rlhf_core.diagnosis import diagnose
from rlhf_core.evaluation.curves import BestOf
from rlhf_core.evaluation.head_to_head import fit_ratings
from rlhf_core.evaluation.policy_evidence import PolicyEvidence, Training
from rlhf_core.hashing import digest
from rlhf_core.labelling.queue import LabelQueue
from rlhf_core.reports.figures import Curve, all_rounds, sweep
from rlhf_core.reports.page import Tone
from rlhf_core.reports.policy_page import policy_page
from rlhf_pipeline.artifacts.ledger import Round
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.artifacts.runs import Run
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.tasks.job import Job
from rlhf_pipeline.tasks.live import link_back
from rlhf_pipeline.tasks.measure import stored_evidence
from rlhf_pipeline.tasks.pages import publish_round_page
from rlhf_pipeline.tasks.stage import stage_task

VERDICTS = {
    "promoted": "is better than the champion, and is promoted",
    "better": "is better than the champion; a sweep promotes nothing",
    "not_better": "is not shown to be better than the champion, and is not promoted",
    "guard_failed": "fails a guard, and is not promoted",
    "gold_unreliable": "has no judge that can be trusted, and is not promoted",
    "no_gold": "has no independent judge, and is not promoted",
}


@stage_task
def report_policy(job: Job, fields: dict[str, Any], best_of: Sequence[BestOf]) -> dict[str, Any]:
    """Returns what the round's evidence adds to the ledger: the alarms of training and of the test, and a diagnosis."""
    *earlier, entry = job.ledger.rounds()
    entry = Round(**entry.model_dump() | fields)
    tests = [_test_evidence(job, each) for each in [*earlier, entry] if _judge_of(each) == _judge_of(entry)]
    evidence = tests[-1].model_copy(update={"gold": entry.gold, "training": _training(job, entry), "best_of": best_of})
    if evidence.matches:
        evidence.ratings = fit_ratings([game for test in tests for own in test.matches for game in own.games()])
    alarms = list(dict.fromkeys(raised.alarm.name for raised in evidence.all_alarms))
    hacked = "; training went on to over-optimise the reward" if "over_optimisation" in alarms else ""
    tone: Tone = "neutral"
    if entry.outcome == "guard_failed" or (entry.outcome in ("promoted", "better") and not alarms):
        tone = "bad" if entry.outcome == "guard_failed" else "good"
    verdict, title = f"{entry.policy} {VERDICTS[entry.outcome]}{hacked}.", f"{job.name}, round {job.round}: the policy"
    diagnosis = diagnose(job.recipe, entry.outcome, evidence)
    notes = [entry.reason, diagnosis and str(diagnosis), _about_the_reward(job, entry)]
    publish_round_page(job, "policy", policy_page(evidence, title, verdict, tone, [note for note in notes if note]))
    return {"alarms": alarms, "diagnosis": diagnosis and asdict(diagnosis)}


def _about_the_reward(job: Job, entry: Round) -> str:
    """Its accuracy, with any weakness beside it."""
    accuracy = "" if entry.reward_accuracy is None else f"It picks the winner of {entry.reward_accuracy:.1%} of pairs."
    weakness = stored_evidence(job, entry.reward_run_id).weakness if entry.reward_run_id else ""
    return f"The reward: {accuracy} {weakness}".strip() if accuracy or weakness else ""


def _judge_of(entry: Round) -> str:
    """A `holdout` judge is trained again in each round, and still counts as the same."""
    return re.sub(r"(\+gold/reward):\d+", r"\1", entry.gold or "").partition(", ")[0]


def _test_evidence(job: Job, entry: Round) -> PolicyEvidence:
    result = Run(job.workspace, entry.test_run_id).result() if entry.test_run_id else None
    return PolicyEvidence.model_validate((result or {}).get("evidence", {}))


def _training(job: Job, entry: Round) -> Training | None:
    return _training_of(job.workspace, entry.policy or "")


def _training_of(workspace: Workspace, policy: str) -> Training | None:
    result = Run(workspace, Registry(workspace).get(policy).origin.run_id).result()
    return Training.model_validate(result) if result else None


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
    values |= {"gold/length_controlled_win_rate": entry.length_controlled_win_rate, "gold/alarms": len(entry.alarms)}
    run.metrics({name: value for name, value in values.items() if value is not None})
    shown = entry.model_dump(include={"outcome", "prompts", "preferences", "reward", "policy"}, exclude_none=True)
    run.tags({f"rlhf.{name}": value for name, value in shown.items()})
    link_back(job.workspace, run, entry.reason or "")
    for point in training.points if (training := _training(job, entry)) else ():
        if point.gold is not None:  # on the round's own run too, so that the compare view has curves to overlay
            run.metrics({"gold/score": point.gold, "gold/kl": point.kl, "proxy/validation": point.proxy}, point.step)
    _plot(job, rounds, run)
    entry = job.ledger.record(job.round, finished=True, **fields)
    remove(job.work)
    if job.workspace.labels.exists() and not job.trial:
        LabelQueue(job.workspace.labels).close(job.name)
    say(f"{'Promoted' if entry.promoted else 'Not promoted:'} {entry.policy}. {entry.reason}")
    if entry.diagnosis:
        say(str(entry.diagnosis))
    return entry


def _plot(job: Job, rounds: list[Round], run: Run) -> None:
    curves = []
    for entry in rounds:
        if (training := _training(job, entry)) and training.original_gold is not None:
            steps, kl, proxy, gold = zip(
                *((p.step, p.kl, p.proxy, p.gold or 0.0) for p in training.points), strict=True
            )
            curves.append(Curve(f"Round {entry.round}", kl, proxy, gold, steps.index(training.chosen)))
    if curves:
        path = job.workspace.plot(job.folder_name)
        with atomic_path(path) as draft:
            all_rounds(curves, f"{job.name}, on validation prompts").savefig(draft, format="png")
        run.files({path.name: path.read_bytes()})


def plot_sweep(workspace: Workspace, name: str, policies: dict[str, str]) -> str | None:
    """`policies` are by the settings that made them. Returns the picture's path, if gold watched any."""
    every = {label: _training_of(workspace, policy) for label, policy in policies.items()}
    if not (watched := {label: own for label, own in every.items() if own and own.original_gold is not None}):
        return None
    curves, chosen = {label: own.points for label, own in watched.items()}, [own.chosen for own in watched.values()]
    with atomic_path(path := workspace.reports(name) / f"sweep-{digest(policies)[:8]}.png") as draft:
        sweep(curves, chosen, f"{name}, on validation prompts").savefig(draft, format="png")
    return str(path)
