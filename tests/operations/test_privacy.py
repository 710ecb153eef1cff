"""A round among planted secrets, stray files and private text, in a workspace that is the user's own folder."""

import json
import os
import stat
import subprocess
from unittest.mock import patch

import httpx2
import pytest

from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.store.lease import exclusive
from rlhf_pipeline.artifacts.store.workspace import Workspace
from tests import tiny
from tests.core.judges.scripted import scripted_server

SECRET = "Zq8SECRET"  # each planted one starts so
PRIVATE = "Zq8private"
STRAY_FILES = (
    *("policy/service-account.json", "policy/notes.txt", "policy/train.py", "policy/data.safetensors"),
    *("cache/mine.bin", "cache/merged-by-me/weights.bin", "work/private/draft.txt", "work/private/old/draft.txt"),
    *("logs/mine.log", "reports/mine.html", "artifacts/mine.txt", "reserve", "work/private/2026010112000000/draft.txt"),
)
JUDGE = """
from dataclasses import dataclass, field
from pydantic import SecretStr

@dataclass
class Likes:
    api_key: str
    token: str
    database: str
    opaque: SecretStr
    headers: dict[str, str] = field(default_factory=dict)
    fails: bool = False

    def score(self, requests):
        assert all("Zq8SECRET" in text for text in (self.api_key, self.token, self.database, self.headers["X-Team"]))
        if self.fails:
            raise ValueError(f"{self.database} refused {self.api_key} and {self.token}")
        return [text.split().count("good") for request in requests for text in request.responses]
"""


def files_with(text, *folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert files
    return {path for path in files if text.encode() in path.read_bytes()}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return tmp_path_factory.mktemp("project")


@pytest.fixture(scope="module")
def played(rlhf, project, tmp_path_factory):
    """Fails once, plays a round, collects garbage and exports. Returns what was printed, and the exports' folder."""
    plugin = {"kind": "likes.py:Likes", "api_key": f"{SECRET}-in-the-recipe", "headers": {"X-Team": f"{SECRET}-header"}}
    plugin["database"] = f"postgres://ann:{SECRET}-password@db.example/votes"
    suite = {"source": "suite.jsonl", "judge": {"kind": "regex", "pattern": PRIVATE}, "must_pass": "critical"}
    exports = tmp_path_factory.mktemp("exports")
    with scripted_server() as server, patch.dict(os.environ, JUDGE_KEY=f"{SECRET}-in-the-environment"):
        hosted = {"kind": "llm", "model": "judge", "base_url": f"{server.url}/{PRIVATE}", "api_key_env": "JUDGE_KEY"}
        gold = {"judge": hosted | {"rubric": PRIVATE}, "every": 6, "prompts": 32, "max_prompts": 32, "best_of": None}
        recipe = tiny.write_project(
            project,
            name="private",
            collect={"prompts": 128, "responses": 4, "judge": plugin},
            preferences={"sources": [f"{PRIVATE}.jsonl"]},
            optimize={"steps": 6, "max_new_tokens": 6, "learning_rate": 0.01, "checkpoint_every": 2},
            gold=gold | {"guards": tiny.NO_GUARDS, "allow_longer": True, "suites": {PRIVATE: suite}},
        )
        vote = {"prompt": PRIVATE, "chosen": " good", "rejected": f" {PRIVATE}", "annotator": PRIVATE, PRIVATE: PRIVATE}
        (project / f"{PRIVATE}.jsonl").write_text(json.dumps(vote))
        (project / "suite.jsonl").write_text(json.dumps({"prompt": f"old new {PRIVATE}", "critical": True}))
        (project / "likes.py").write_text(JUDGE)
        for name in STRAY_FILES:
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text(f"{SECRET}-stray")

        here = "--workspace", project
        run = "run", recipe, "--set", f"collect.judge.token={SECRET}-on-the-command-line", *here
        run += "--set", f"collect.judge.opaque={SECRET}-known-by-its-type"
        results = [rlhf(*run, "--set", "collect.judge.fails=true", code=2), rlhf(*run), rlhf("gc", "--yes", *here)]
        results += [rlhf("status", *here, "--json"), rlhf("lineage", "private/policy:2", *here, "--json")]
        assert "must-pass" in results[1].err and SECRET in server.seen[0]["key"]
        for number, ref in enumerate(["private/policy:1", "private/policy:2", "private/reward:1"]):
            results.append(rlhf("export", ref, exports / str(number), *here))
    return "".join(result.out + result.err for result in results), exports


def test_no_secret_is_stored_or_printed(played, project, prefect_workspace):
    printed, exports = played
    assert SECRET not in printed and "[hidden]" in printed
    planted = {project / name for name in (*STRAY_FILES, "recipe.yaml", "likes.py")}
    assert files_with(SECRET, project, exports, prefect_workspace.root) == planted


def test_an_export_holds_no_private_text(played, project):
    _, exports = played
    assert project / "mlflow.db" in files_with(PRIVATE, project) or project / "mlflow.db-wal" in files_with(
        PRIVATE, project
    )
    assert not files_with(PRIVATE, exports) and not files_with("127.0.0.1", exports)
    assert "It failed a guard, a suite or a benchmark" in (exports / "1/README.md").read_text()


def test_no_file_of_the_users_is_gone_or_changed(played, project):
    assert {(project / name).read_text() for name in STRAY_FILES} == {f"{SECRET}-stray"}


def test_git_ignores_the_private_text_that_a_round_puts_in_the_users_own_folders(played, project):
    subprocess.run(["git", "init", "--quiet"], cwd=project, check=True)
    seen = subprocess.check_output(["git", "ls-files", "-z", "--others", "--exclude-standard"], cwd=project, text=True)
    with_text = files_with(PRIVATE, project) & {project / name for name in seen.split("\0")}
    assert {path.name for path in with_text} == {"recipe.yaml", "suite.jsonl", f"{PRIVATE}.jsonl"}


@pytest.mark.parametrize("fault", [None, httpx2.ConnectError("no network")])
def test_a_push_to_a_public_repository_is_refused_unless_asked_for(rlhf, played, project, tmp_path, fault):
    def push(folder, *flags, code):
        return rlhf(
            "export", "private/policy:2", tmp_path / folder, "--push", "a/b", *flags, "--workspace", project, code=code
        )

    with patch("rlhf_pipeline.artifacts.export.folders.HfApi", autospec=True) as hub:
        hub().repo_info.return_value.private = False
        hub().create_repo.side_effect = fault
        assert ("Check the network" if fault else "--public") in push("unasked", code=1 if fault else 2).err
        assert not hub().upload_folder.called
        push("asked", "--public", code=1 if fault else 0)
        assert hub().upload_folder.called == (fault is None)


def test_a_new_workspace_is_hidden_from_other_accounts_and_from_git(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    Workspace(tmp_path / "workspace").prepare()
    assert stat.S_IMODE((tmp_path / "workspace").stat().st_mode) == 0o700
    assert subprocess.run(["git", "status", "--porcelain"], cwd=tmp_path, capture_output=True, check=True).stdout == b""


def test_an_event_of_any_length_fits_the_tags_of_every_database(rlhf):
    ledger = Ledger(rlhf.workspace, "wordy")
    with exclusive(rlhf.workspace, "wordy"):
        ledger.record(1, run_id="a", reason="é" * 4000)
    assert max(map(len, rlhf.mlflow.get_registered_model("wordy.ledger").tags.values())) <= 5000
    assert Ledger(rlhf.workspace, "wordy").rounds()[0].reason == "é" * 4000
