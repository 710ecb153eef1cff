"""A year of weekly rounds on a tiny model, with new files, kills, a deleted version, a rollback and an exclusion.

`make soak` runs it, and prints each quarter's time and disk for a round.
"""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from rlhf_pipeline.artifacts.ledger.alias import aliased_policy
from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.launch import prefect_server
from tests import tiny
from tests.commands import Command

FUNCTION = {"kind": "function", "function": "judge.py:score"}
ROUNDS = 52
VOTES_A_WEEK = 40
BACKLOG = 120  # further votes in the first week, so that its test has enough prompts to promote
CARELESS_WEEKS = (3, 4)
KILLED_WEEKS = (7, 30)
WEEK_OF_DELETION = 12
WEEK_OF_EXCLUSION = 20
WEEK_OF_ROLLBACK = 35


def write_week(folder, week):
    draw = random.Random(week)
    count = VOTES_A_WEEK + (BACKLOG if week == 1 else 0)
    prompts = [" ".join(draw.choices(tiny.WORDS[2:11], k=8)) for _ in range(count)]
    voter = "Careless" if week in CARELESS_WEEKS else f"voter {week % 3}"
    rows = [{"prompt": prompt, "chosen": " good", "rejected": " bad", "annotator": voter} for prompt in prompts]
    path = folder / "votes" / str(week) / "votes.jsonl"
    path.parent.mkdir(parents=True)
    path.write_text("\n".join(map(json.dumps, rows)))


def kill_in_training(rlhf, arguments):
    command = [Path(sys.executable).with_name("rlhf"), *arguments, "--workspace", rlhf.workspace.root]
    environment = os.environ | {"PREFECT_API_URL": rlhf.url}
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, env=environment) as process:
        assert any("Step 0" in line for line in process.stderr), "it ended before training"
        process.kill()


def stored_bytes(workspace):
    return sum(path.stat().st_size for path in workspace.root.rglob("*") if path.is_file())


def play_year(rlhf, folder):
    """Returns each week's seconds, new bytes and votes."""
    sections = {
        "collect": None,
        "prompts": None,
        "preferences": {"sources": ["votes"]},
        "reward": {"learning_rate": 0.003, "epochs": 3, "harden": False, "gate": {"enabled": False}},
        "optimize": {"steps": 4, "batch_size": 32, "max_new_tokens": 4, "learning_rate": 0.003},
        "gold": {"judge": FUNCTION, "prompts": 32, "max_prompts": 32, "best_of": None, "guards": tiny.NO_GUARDS},
    }
    recipe = tiny.write_project(folder, name="year", **sections)
    ledger = Ledger(rlhf.workspace, "year")
    weeks = []
    for week in range(1, ROUNDS + 1):
        write_week(folder, week)
        arguments = ["run", recipe, "--more", 1]
        if week == 1:  # it trains long enough to win, so that there is a champion to roll back
            arguments += ["--set", "optimize.steps=16"]
        withdrawn = 0
        if week >= WEEK_OF_EXCLUSION:
            arguments += ["--set", "preferences.exclude.annotators=[careless]"]
            withdrawn = len(CARELESS_WEEKS) * VOTES_A_WEEK
        if week == WEEK_OF_DELETION:
            old = next(entry.policy for entry in ledger.finished() if entry.policy != ledger.champion())
            rlhf.mlflow.delete_model_version("year.policy", old.rpartition(":")[2])
        if week == WEEK_OF_ROLLBACK:
            rlhf("promote", "year/policy:1", "--reason", "A rollback.")
        bytes_before = stored_bytes(rlhf.workspace)
        if week in KILLED_WEEKS:
            kill_in_training(rlhf, arguments)

        start = time.monotonic()
        entry = rlhf(*arguments, "--json").json["rounds"][-1]
        seconds = time.monotonic() - start
        votes = rlhf.registry.get(entry["preferences"]).origin.details["votes"]
        assert (entry["round"], entry["finished"], votes) == (week, True, BACKLOG + week * VOTES_A_WEEK - withdrawn)
        assert week > 1 or entry["promoted"], f"there will be nothing to roll back: {entry['reason']}"
        assert aliased_policy(rlhf.workspace, "year") == ledger.champion()
        weeks.append((seconds, stored_bytes(rlhf.workspace) - bytes_before, votes))
        print(f"Round {week}: {entry['outcome']}, {seconds:.1f} s", flush=True)
    return weeks


def check_ledger(rlhf):
    rounds = Ledger(rlhf.workspace, "year").rounds()
    assert [entry.round for entry in rounds if entry.finished] == list(range(1, ROUNDS + 1))
    assert len({entry.policy for entry in rounds}) == ROUNDS
    positions = [entry.test_position for entry in rounds]
    assert positions == sorted(positions)
    assert "RUNNING" not in {run.info.status for run in rlhf.runs("year")}


def main():
    with TemporaryDirectory() as scratch, prefect_server(Workspace(Path(scratch, "prefect"))) as address:
        rlhf = Command(Workspace(Path(scratch, "workspace")), address())
        weeks = play_year(rlhf, Path(scratch))
        check_ledger(rlhf)
    for start in range(0, ROUNDS, ROUNDS // 4):
        seconds, size, votes = map(median, zip(*weeks[start : start + ROUNDS // 4], strict=True))
        print(f"From round {start + 1}, medians: {votes:,.0f} votes, {seconds:.1f} s, {size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
