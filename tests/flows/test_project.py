"""`Project`, on archived workspaces. Its tables are compared with the stored files, read with no help from the code."""

import json
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing

import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rlhf_core import InputError
from rlhf_core.data.parquet import write_comparisons
from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_pipeline.artifacts.runs.opening import Runs
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.registry import Origin, Registry
from rlhf_pipeline.flows import Project
from tests import ROOT

ARCHIVES = ROOT / "tests/workspaces"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Round 1 is finished after 6 steps and promoted nothing. Round 2 was killed after step 4."""
    unpacked = tmp_path_factory.mktemp("project")
    with tarfile.open(ARCHIVES / "open" / "b3a1051.tar.xz") as packed:
        packed.extractall(unpacked, filter="data")
    return unpacked / "workspace"


@pytest.fixture(scope="module")
def project(folder):
    return Project("tiny", workspace=folder)


def query(folder, statement, *values):
    with closing(sqlite3.connect(folder / "mlflow.db")) as database:
        return database.execute(statement, values).fetchall()


def training_run_ids(folder):
    return [row[0] for row in query(folder, "SELECT run_uuid FROM runs WHERE name = 'optimize' ORDER BY start_time")]


def stored_files(folder, ref):
    registry = Registry(Workspace(folder))
    return registry.fetch(registry.get(ref))


def test_rounds_are_the_ledgers(project, folder):
    expected = json.loads((folder.parent / "finished.json").read_text())["rounds"][0]
    rounds = project.rounds()
    assert rounds["round"].tolist() == [1, 2]
    assert rounds["outcome"].tolist() == ["not_better", "open"]
    for column in ("policy", "reward", "win_rate", "reward_accuracy"):
        assert rounds.loc[0, column] == expected[column]
    assert "fingerprint" not in rounds


def test_metrics_have_a_row_for_each_step_of_each_round(project, folder):
    metrics = project.metrics()
    assert metrics.columns[:2].tolist() == ["round", "step"]
    assert metrics[metrics["round"] == 1]["step"].tolist() == list(range(7))
    for number, run_id in zip((1, 2), training_run_ids(folder)[:2], strict=True):
        for name in ("policy/kl", "gold/score"):
            logged = query(folder, "SELECT step, value FROM metrics WHERE run_uuid = ? AND key = ?", run_id, name)
            column = metrics[metrics["round"] == number].set_index("step")[name]
            assert logged and column.dropna().to_dict() == dict(logged)


def test_rollouts_are_the_stored_tables(project, folder):
    rollouts = project.rollouts()
    assert rollouts.columns[:4].tolist() == ["round", "step", "prompt", "response"]
    assert len(rollouts) == sum(len(json.loads(path.read_text())["data"]) for path in folder.rglob("rollouts/*.json"))
    path = folder / "artifacts" / training_run_ids(folder)[1] / "artifacts/rollouts/step-000003.json"
    stored = json.loads(path.read_text())
    step = rollouts[(rollouts["round"] == 2) & (rollouts["step"] == 3)]
    assert step[stored["columns"]].to_numpy().tolist() == stored["data"]


def test_votes_of_both_rounds_count_once(project, folder):
    expected = 0
    for ref in ("tiny+collected/preferences:1", "tiny+collected/preferences:2"):
        for comparison in pq.read_table(stored_files(folder, ref) / "comparisons.parquet").to_pylist():
            answers = len(comparison["responses"])
            expected += len(comparison["votes"]) * answers * (answers - 1) // 2
    votes = project.votes()
    assert len(votes) == expected > 0
    assert votes.columns[:4].tolist() == ["prompt", "response_a", "response_b", "winner"]


def test_a_name_with_only_imported_votes(project, folder, tmp_path):
    workspace = Workspace(folder)
    with Runs(workspace, "imported", "imported").open("key", "import preferences", {}) as run:
        for file, prompt in [("a.csv", "replaced"), ("b.csv", "kept"), ("a.csv", "read again")]:
            comparison = Comparison(prompt, (Response("yes"), Response("no")), (Vote((0, 1)),))
            write_comparisons(tmp_path / "comparisons.parquet", [comparison])
            origin = Origin(
                prompt, {"source": file, "options": "{}"}, {"file": file}, {"stage": "import preferences"}, run.id
            )
            Registry(workspace).publish("imported", "preferences", run.store_data(tmp_path), origin)

    imported = Project("imported", workspace=folder)
    assert sorted(imported.votes()["prompt"]) == ["kept", "read again"]
    assert imported.rounds().empty and imported.rounds().columns.equals(project.rounds().columns)
    assert imported.metrics()["step"].empty and imported.rollouts()["response"].empty
    assert "No round has begun" in imported._repr_html_()


def test_sweeps_and_attempts_that_made_no_rounds_policy_are_left_out(project, folder):
    before = project.metrics()
    for name, number in [("tiny", "1"), ("tiny+sweep", "2")]:
        tags = {"rlhf.stage": "optimize", "rlhf.round": number}
        with Runs(Workspace(folder), name, "tiny").open("a later attempt", "optimize", tags) as run:
            run.metrics({"policy/kl": 99.0}, step=1)
    assert project.metrics().equals(before)


def test_a_loaded_policy_generates(project):
    for reference in ("policy@champion", project.rounds().loc[0, "policy"]):
        answers = project.load(reference).generate(["a play", "a book"], max_new_tokens=3)
        assert [type(answer) for answer in answers] == [str, str]


def test_a_loaded_reward_model_scores_as_plain_transformers_does(project, folder):
    files = stored_files(folder, "tiny/reward:1")
    notes = json.loads((files / "rlhf.json").read_text())["reward"]
    tokens = AutoTokenizer.from_pretrained(files)("a play was good", return_tensors="pt")
    with torch.no_grad():
        raw = AutoModelForSequenceClassification.from_pretrained(files)(**tokens).logits.item()
    (score,) = project.load("reward:1").score(["a play"], [" was good"])
    assert score == pytest.approx((raw - notes["mean"]) / notes["std"], abs=0.05)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("policy", "such as policy@champion"),
        ("policy:9", "The newest is tiny/policy:2"),
        ("preferences:1", "a model is needed"),
    ],
)
def test_a_bad_reference_is_explained(project, reference, message):
    with pytest.raises(InputError, match=message):
        project.load(reference)


def test_an_unknown_name_or_workspace_is_explained_and_nothing_is_made(folder, tmp_path):
    with pytest.raises(InputError, match=r"Nothing is stored as 'tinny'.*tiny"):
        Project("tinny", workspace=folder)
    with pytest.raises(InputError, match="there is no such folder"):
        Project("tiny", workspace=tmp_path / "absent")
    with pytest.raises(InputError, match="nothing has been stored in it"):
        Project("tiny", workspace=tmp_path)
    assert not list(tmp_path.iterdir())


def test_it_prints_well(project, folder):
    assert repr(project) == f"Project('tiny', workspace='{folder}')"
    page = project._repr_html_()
    assert "Champion: <code>tiny/policy:1</code>" in page and "<td>not_better</td>" in page


def test_importing_it_loads_nothing_heavy():
    script = "import sys; from rlhf_pipeline.flows import Project; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "rlhf_pipeline.flows.project" in loaded
    assert not {"mlflow", "prefect", "pandas", "torch"} & set(loaded)
