"""Workspaces from elsewhere and from earlier. A change to a stored format adds an archive to `tests/workspaces`.

Each archive holds `tiny.write_project` and its workspace after `rlhf run`, as the commit in its name wrote them.
"""

import json
import shutil
import tarfile
from collections import Counter

import pytest

from rlhf_core.rounds.outputs import count_votes
from rlhf_pipeline.artifacts.store.connection import connect
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.data import load_comparisons
from rlhf_pipeline.artifacts.versions.registry import Registry
from tests import ROOT
from tests.core.data.reading import verdicts

WORKSPACES = ROOT / "tests/workspaces"
ARCHIVES = sorted(WORKSPACES.glob("*.tar.xz"))
LAST_KL = {"b3a1051": -0.002286, "c92807a": 6.917}  # of the last rollout, when each commit finished its own open round


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_an_earlier_commits_workspace_opens_goes_on_and_can_be_copied(rlhf, tmp_path, archive):
    with tarfile.open(archive) as packed:
        packed.extractall(tmp_path, filter="data")
    then, here = json.loads((tmp_path / "result.json").read_text()), ("--workspace", tmp_path / "workspace", "--json")
    (now,) = rlhf("status", *here).json["recipes"]
    assert now["champion"] == then["champion"] and now["rounds"][0].items() >= then["rounds"][0].items()
    assert list((tmp_path / "workspace").glob("mlflow.db.before-*"))
    for number, ref in enumerate(rlhf("lineage", "tiny/policy@champion", *here).json["versions"]):
        rlhf("export", ref, tmp_path / f"export-{number}", *here)
    registry = Registry(Workspace(tmp_path / "workspace"))
    first_votes = registry.get(now["rounds"][0]["preferences"]).origin.details["votes"]
    assert count_votes(load_comparisons(registry, now["rounds"][0]["preferences"])) == first_votes
    second = rlhf("run", tmp_path / "recipe.yaml", "--more", 1, *here).json["rounds"][1]
    assert (
        rlhf("lineage", second["policy"], *here).json["versions"][second["policy"]]["inputs"]["start"]
        == then["champion"]
    )
    before, after = (load_comparisons(registry, entry["preferences"]) for entry in (now["rounds"][0], second))
    assert Counter(verdicts(before)) < Counter(verdicts(after))

    shutil.copytree(tmp_path / "workspace", copy := tmp_path / "a copy, 100% whole")
    registry = Registry(Workspace(copy))
    for ref in (then["champion"], second["policy"], second["preferences"]):
        assert registry.fetch(registry.get(ref)).is_relative_to(copy)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [("workspace.json", '{"format": 2}', "Upgrade rlhf-pipeline"), ("mlflow.version", "99.0.0", "Upgrade MLflow")],
)
def test_a_workspace_from_the_future_is_refused(rlhf, tmp_path, file, content, message):
    (tmp_path / "mlflow.db").touch()
    (tmp_path / file).write_text(content)
    assert message in rlhf("status", "--workspace", tmp_path, code=2).err


@pytest.mark.parametrize("commit", ["b3a1051", "c92807a"])
def test_a_round_left_open_by_a_release_keeps_its_defaults_its_votes_and_its_checkpoint(rlhf, tmp_path, commit):
    """Round 1 is finished, and round 2 was killed after step 4 of 6. `finished.json` is what that commit made of it.

    The first recipe gives no learning rate. The second gives one, which then also chose the epochs and the critic.
    """
    with tarfile.open(WORKSPACES / "open" / f"{commit}.tar.xz") as packed:
        packed.extractall(tmp_path, filter="data")
    here = "--workspace", tmp_path / "workspace", "--json"
    expected = json.loads((tmp_path / "finished.json").read_text())["rounds"]
    resumed = rlhf("run", tmp_path / "recipe.yaml", *here)
    assert "Resuming after step 4" in resumed.err
    assert resumed.json["rounds"][0]["win_rate"] == expected[0]["win_rate"]
    for entry, then in zip(resumed.json["rounds"], expected, strict=True):
        for key in ("preferences", "reward", "policy"):
            assert entry[key] == then[key]
    kl = connect(Workspace(tmp_path / "workspace")).get_metric_history(entry["run_id"], "policy/kl")[-1]
    assert (kl.step, kl.value) == (6, pytest.approx(LAST_KL[commit], rel=0.02))
    assert entry["alpha"] == pytest.approx(0.025 if expected[0]["promoted"] else 0.05 / 6)
    assert "has changed" not in rlhf("run", tmp_path / "recipe.yaml", *here).json["note"]

    third = rlhf("run", tmp_path / "recipe.yaml", "--more", 1, *here).json["rounds"][2]
    versions = rlhf("lineage", third["policy"], *here).json["versions"]
    settings = versions[third["policy"]]["settings"]["optimize"]
    assert (settings["epochs"], settings["critic"]["kind"]) == (1, "shared")
    assert versions[third["reward"]]["settings"]["reward"]["harden"]
