"""A recipe's rounds, votes, metrics and rollouts, read from the store as pandas tables."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from mlflow.entities import Run as MlflowRun

from rlhf_core.data.export import vote_rows
from rlhf_core.data.in_memory import comparisons_frame, ratings_frame
from rlhf_core.data.preferences import TEST_COLUMN
from rlhf_core.data.records import Comparison
from rlhf_core.data.votes.gathering import VoteSet, gather
from rlhf_core.labelling.queue import LabelQueue
from rlhf_pipeline.artifacts.export.summary import INTERNAL_FIELDS, summarise
from rlhf_pipeline.artifacts.ledger.rounds import Ledger, Round
from rlhf_pipeline.artifacts.runs.opening import runs_of
from rlhf_pipeline.artifacts.runs.run import ROLLOUTS_FOLDER, Run
from rlhf_pipeline.artifacts.store.connection import connect
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.data import import_address, imported_by_hand, load_comparisons, with_withdrawn
from rlhf_pipeline.artifacts.versions.registry import Registry
from rlhf_pipeline.artifacts.versions.vote_sources import whereabouts

OPTIMIZE_STAGE = "optimize"  # the title that is stored with its runs


def rounds_table(workspace: Workspace, name: str) -> pd.DataFrame:
    """Return a row for each round, with the keys that `rlhf run --json` gives a round as its columns."""
    columns = [field for field in Round.model_fields if field not in INTERNAL_FIELDS]
    return pd.DataFrame(summarise(workspace, name)["rounds"], columns=[*columns, "reports"])


def votes_table(workspace: Workspace, name: str) -> pd.DataFrame:
    """Return a row for each vote on a pair of answers: gathered, imported by hand, or given by people in a test.

    `test_of` is empty for a vote that may be trained on. Otherwise it says which test the vote is from.
    """
    parts = {None: _all_votes(workspace, name), **_peoples_tests(workspace, name)}
    frame = comparisons_frame(comparison for comparisons in parts.values() for comparison in comparisons)
    marks = [test for test, comparisons in parts.items() for _ in vote_rows(comparisons)]
    return frame.assign(**{TEST_COLUMN: pd.Series(marks, dtype=object)})


def _peoples_tests(workspace: Workspace, name: str) -> dict[str | None, list[Comparison]]:
    """People's votes that count, on each round's test and on comparisons."""
    if not workspace.labels.exists():
        return {}
    queue = LabelQueue(workspace.labels)
    tests: dict[str | None, list[Comparison]] = {}
    for batch in queue.tests(name):
        test = f"round {batch.round}" if batch.round else "compare"
        tests.setdefault(test, []).extend(queue.labelled(batch).values())
    return tests


def ratings_table(workspace: Workspace, name: str) -> pd.DataFrame:
    """Like `votes_table`, with a row for each lone verdict on one answer."""
    return ratings_frame(_all_votes(workspace, name))


def _all_votes(workspace: Workspace, name: str) -> list[Comparison]:
    registry = Registry(workspace)
    # A round's preferences include those of all earlier rounds, so only the last is read.
    gathered = [entry.preferences for entry in Ledger(workspace, name).rounds() if entry.preferences]
    known = load_comparisons(registry, gathered[-1]) if gathered else []
    earlier = with_withdrawn(registry, gathered[-1]) if gathered else None
    # Imports that a round has already gathered are not added again, or their withdrawn votes would come back.
    seen = registry.get(earlier).origin.inputs.values() if earlier else ()
    new_imports = [registry.get(ref) for ref in imported_by_hand(registry, name) if ref not in seen]
    if not new_imports:
        return known
    # Only a round, which has the recipe, decides what becomes of the rows that a file has lost.
    parts = [
        VoteSet(load_comparisons(registry, one.ref), import_address(one), one.origin.inputs.get("file", ""), "keep")
        for one in new_imports
    ]
    return gather(known, parts, whereabouts(registry, name, earlier, known, parts)).comparisons


def metrics_table(workspace: Workspace, name: str) -> pd.DataFrame:
    """Return a row for each training step of each round, with a column for each metric."""
    rows = []
    metric_names: set[str] = set()
    for round_number, stored in _training_runs(workspace, name).items():
        run = Run(workspace, stored.info.run_id)
        values_by_step: dict[int, dict[str, float]] = {}
        for metric in stored.data.metrics:
            metric_names.add(metric)
            for step, value in run.history(metric).items():
                values_by_step.setdefault(step, {})[metric] = value
        for step in sorted(values_by_step):
            rows.append({"round": round_number, "step": step, **values_by_step[step]})
    return pd.DataFrame(rows, columns=["round", "step", *sorted(metric_names)])


def rollouts_table(workspace: Workspace, name: str) -> pd.DataFrame:
    """Return a row for each answer that was sampled in training, with its round and step."""
    rows = []
    for round_number, stored in _training_runs(workspace, name).items():
        rollouts_by_step = _download_rollouts(workspace, stored.info.run_id)
        for step in sorted(rollouts_by_step):
            rows += [{"round": round_number, "step": step, **rollout} for rollout in rollouts_by_step[step]]
    if not rows:
        return pd.DataFrame(columns=["round", "step", "prompt", "response"])
    return pd.DataFrame(rows)


def _training_runs(workspace: Workspace, name: str) -> dict[int, MlflowRun]:
    """Return, by round number and in that order, the MLflow run in which each round trained its policy.

    A round that was started again with other settings has several. The one that made the round's policy is taken or,
    while there is no such policy, the newest. Sweeps are left out.
    """
    registry = Registry(workspace)
    policies = [entry.policy for entry in Ledger(workspace, name).rounds() if entry.policy]
    made_a_policy = {registry.get(policy).origin.run_id for policy in policies if registry.exists(policy)}

    attempts_by_round: dict[int, list[MlflowRun]] = {}
    for run in runs_of(workspace, name, f"tags.`rlhf.stage` = '{OPTIMIZE_STAGE}'"):
        if run.data.tags["rlhf.name"] == name:
            attempts_by_round.setdefault(int(run.data.tags["rlhf.round"]), []).append(run)

    def precedence(run: MlflowRun) -> tuple[bool, int]:
        return run.info.run_id in made_a_policy, run.info.start_time

    return {number: max(attempts_by_round[number], key=precedence) for number in sorted(attempts_by_round)}


def _download_rollouts(workspace: Workspace, run_id: str) -> dict[int, list[dict[str, object]]]:
    """Return the rows of each of a run's tables `rollouts/step-N.json`, by step."""
    client = connect(workspace)
    if not client.list_artifacts(run_id, ROLLOUTS_FOLDER):
        return {}
    rows_by_step = {}
    with TemporaryDirectory() as scratch:
        folder = Path(client.download_artifacts(run_id, ROLLOUTS_FOLDER, scratch))
        for path in folder.glob("step-*.json"):
            step = int(path.stem.removeprefix("step-"))
            table = json.loads(path.read_text(encoding="utf-8"))
            rows_by_step[step] = [dict(zip(table["columns"], cells, strict=True)) for cells in table["data"]]
    return rows_by_step
