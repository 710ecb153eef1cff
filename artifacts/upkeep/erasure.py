"""Erasing one user from the store and the workspace, and finding the models that have learned from them.

What quotes the user's text goes first, and the data that says which text is theirs goes last. So after an
interruption, the same command finishes the job.
"""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow.entities import ViewType
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.tracing.client import TracingClient

from rlhf_core.data.erasing import Erasure, turns_of
from rlhf_core.data.logs.records import decoded
from rlhf_core.data.privacy.screening import Users
from rlhf_core.evaluation.live import CHAMPION_TAG
from rlhf_core.judges.llm.calls import CallLog
from rlhf_core.labelling.queue import LabelQueue
from rlhf_core.runtime.atomic import atomic_path, remove
from rlhf_pipeline.artifacts.runs import mirror
from rlhf_pipeline.artifacts.store.connection import connect, every_page, files_at, is_shared, overwrite, tracking_uri
from rlhf_pipeline.artifacts.store.erased import note_erased
from rlhf_pipeline.artifacts.store.references import Reference
from rlhf_pipeline.artifacts.store.workspace import Workspace, clear_work
from rlhf_pipeline.artifacts.traces.experiments import Experiment
from rlhf_pipeline.artifacts.traces.outbox import Outbox
from rlhf_pipeline.artifacts.versions.data import load_split
from rlhf_pipeline.artifacts.versions.lineage import SHAPING_ROLES
from rlhf_pipeline.artifacts.versions.registry import Registry, Version

# The kinds of data, from those that are made of others to those that are read from outside.
DATA_KINDS = ("prompts", "demonstrations", "preferences", "traces")


@dataclass
class Erased:
    """Where a user's text was found."""

    versions: dict[str, int] = field(default_factory=dict)  # how many records of each
    traces: int = 0
    files: int = 0  # tables and reports
    items: int = 0  # on the labelling page, and judges' replies
    models: list[str] = field(default_factory=list)  # that may have learned from it


def erase_user(workspace: Workspace, pseudonym: str, *, delete: bool) -> Erased:
    """Find a user's text and, with `delete`, remove it. The caller must hold every recipe's `lease.exclusive`."""
    registry = Registry(workspace)
    versions = registry.all_versions()
    data = [one for kind in DATA_KINDS for one in versions if Reference.parse(one.ref).kind == kind]
    erasure = Erasure(Users({pseudonym}))
    for version in data:
        erasure.study(registry.fetch(version))

    erased = Erased(models=_models_that_learned(registry, versions, erasure))
    erased.traces = _erase_traces(workspace, erasure.users, delete=delete)
    if erasure.prompts:
        erased.files = _scrub_runs(workspace, erasure, delete=delete) + _scrub_reports(
            workspace, erasure, delete=delete
        )
        erased.items = _erase_items(workspace, erasure, delete=delete)
    if delete:
        note_erased(workspace, pseudonym)
        for backup in workspace.root.glob("mlflow.db.before-*"):  # of an upgrade of MLflow, with the traces of its day
            remove(backup)
        for work in (workspace.root / "work").glob("*") if erasure.prompts else ():
            clear_work(work)  # checkpoints hold rollouts and evaluations
    for version in data:
        with TemporaryDirectory() as output:
            if changed := erasure.rewritten(registry.fetch(version), Path(output)):
                erased.versions[version.ref] = changed
                if delete:
                    registry.replace_files(version, Path(output))
                    remove(workspace.root / "cache" / version.files.sha256)
    if delete and not is_shared():
        _compact(workspace.database)
    return erased


def _models_that_learned(registry: Registry, versions: Sequence[Version], erasure: Erasure) -> list[str]:
    """Return the models whose training prompts had any of the user's, and all that were shaped by those."""
    splits = {one.origin.inputs["prompts"] for one in versions if one.files.model_id and "prompts" in one.origin.inputs}
    trained_on = {
        ref
        for ref in splits
        if registry.exists(ref)
        and any(
            row.side == "train" and turns_of(row.prompt) in erasure.prompts for row in load_split(registry, ref).prompts
        )
    }
    models = [one for one in versions if one.files.model_id]
    learned = {one.ref for one in models if one.origin.inputs.get("prompts") in trained_on}
    while True:
        shaped = {
            one.ref
            for one in models
            if any(
                source.partition(" (")[0] in learned
                for role, source in one.origin.inputs.items()
                if role in SHAPING_ROLES
            )
        }
        if shaped <= learned:
            return sorted(learned)
        learned |= shaped


def _erase_traces(workspace: Workspace, users: Users, *, delete: bool) -> int:
    """Delete the user's traces, and their feedback on others'. On a shared server, only `rlhf serve`'s."""
    for path in workspace.outbox("*").parent.glob("*.db"):
        Outbox(workspace, path.stem).deliver()
    client = TracingClient(tracking_uri(workspace))
    condition = f"tags.`{CHAMPION_TAG}` IS NOT NULL" if is_shared() else None
    found = 0
    for stored in every_page(partial(connect(workspace).search_experiments, ViewType.ALL)):
        theirs, their_feedback = [], []
        for summary in Experiment(client, stored.experiment_id).summaries(condition=condition):
            if summary.trace_metadata.get("mlflow.trace.user") in users:
                theirs.append(summary)
            else:
                their_feedback += [one for one in summary.assessments if one.source.source_id in users]
        found += len(theirs) + len({one.trace_id for one in their_feedback})
        for one in their_feedback if delete else ():
            client.store.delete_assessment(one.trace_id, one.assessment_id)
        for summary in theirs if delete else ():
            if summary.tags.get("mlflow.trace.spansLocation") != "TRACKING_STORE":  # MLflow would leave its file
                files_at(workspace, summary.tags["mlflow.artifactLocation"]).delete_artifacts()
            client.delete_traces(stored.experiment_id, trace_ids=[summary.trace_id])
    return found


def _scrub_runs(workspace: Workspace, erasure: Erasure, *, delete: bool) -> int:
    """Rewrite the tables, results and reports of this product's runs. Returns how many quote the user."""
    client = connect(workspace)
    experiments = [one.experiment_id for one in every_page(partial(client.search_experiments, ViewType.ALL))]
    found = 0
    for run in every_page(partial(client.search_runs, experiments, "tags.`rlhf.name` LIKE '%'", ViewType.ALL)):
        if delete and run.data.tags.get(mirror.TAG):
            mirror.Mirror(workspace, run.info.run_id).clear()
        files = files_at(workspace, run.info.artifact_uri)
        for path in _text_files(files, None):
            with TemporaryDirectory() as folder:
                content = Path(files.download_artifacts(path, folder)).read_text(encoding="utf-8")
            scrubbed = erasure.scrubbed(path, content)
            found += scrubbed != content
            if delete and scrubbed != content:
                overwrite(workspace, run.info.artifact_uri, path, scrubbed.encode())
    return found


def _text_files(files: ArtifactRepository, folder: str | None) -> Iterator[str]:
    for entry in files.list_artifacts(folder):
        if entry.is_dir and entry.path != mirror.FOLDER:
            yield from _text_files(files, entry.path)
        elif entry.path.endswith((".json", ".html")):
            yield entry.path


def _scrub_reports(workspace: Workspace, erasure: Erasure, *, delete: bool) -> int:
    found = 0
    for path in workspace.root.glob("reports/*/*.html"):
        content = path.read_text(encoding="utf-8")
        scrubbed = erasure.scrubbed(path.name, content)
        found += scrubbed != content
        if delete and scrubbed != content:
            with atomic_path(path) as draft:
                draft.write_text(scrubbed, encoding="utf-8")
    return found


def _erase_items(workspace: Workspace, erasure: Erasure, *, delete: bool) -> int:
    """Delete the labelling page's items on the user's prompts, with their votes, and judges' replies that quote it."""
    found = 0
    if workspace.labels.exists():
        with LabelQueue(workspace.labels).transaction() as db:
            rows = db.execute("SELECT id, prompt, extra FROM items").fetchall()
            theirs = [
                (row["id"],)
                for row in rows
                if erasure.is_quoted_in(json.loads(row["prompt"])) or erasure.users.wrote(json.loads(row["extra"]))
            ]
            found += len(theirs)
            for table, column in (("marks", "item"), ("leases", "item"), ("items", "id")) if delete else ():
                db.executemany(f"DELETE FROM {table} WHERE {column} = ?", theirs)
    if workspace.judge_calls.exists():
        with CallLog(workspace.judge_calls).transaction() as db:
            theirs = [
                (row["key"],)
                for row in db.execute("SELECT * FROM replies")
                if erasure.is_quoted_in(decoded(row["reply"]))
            ]
            found += len(theirs)
            db.executemany("DELETE FROM replies WHERE key = ?", theirs if delete else [])
    for path in (workspace.labels, workspace.judge_calls):
        if delete and path.exists():
            _compact(path)
    return found


def _compact(database: Path) -> None:
    """SQLite keeps deleted rows in its file until that is written anew."""
    with closing(sqlite3.connect(database, timeout=60, isolation_level=None)) as connection:
        connection.execute("VACUUM")
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
