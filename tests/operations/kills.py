"""Kill a two-round run at seeded random moments, with the same command after each, and compare it with an unbroken one.

    make kills   # 30 times, in about a quarter of an hour

Moments are drawn evenly over the unbroken run's time, start-up included. Each is found again in the broken run by
how many rows MLflow had at that time, and the delay since the last of them.
"""

import argparse
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.hashing import hash_version
from rlhf_pipeline.artifacts.versions.registry import Registry
from tests import tiny

RLHF = Path(sys.executable).with_name("rlhf")
TABLES = "runs", "metrics", "logged_models", "model_versions", "tags"
LAST_MOMENT = 0.97  # of the time until the last row, so that every kill finds a process


def query(database, sql):
    with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True, timeout=30)) as connection:
        return connection.execute(sql).fetchall()


def rows(workspace):
    with suppress(sqlite3.OperationalError):
        return query(workspace.database, "SELECT " + " + ".join(f"(SELECT count(*) FROM {t})" for t in TABLES))[0][0]
    return 0


def start(recipe, workspace, log):
    with log.open("w") as output:
        return subprocess.Popen([RLHF, "run", recipe, "--workspace", workspace.root], stdout=output, stderr=output)


def run_through(recipe, workspace, log):
    """When each count of rows was first seen."""
    process, began, seen = start(recipe, workspace, log), time.monotonic(), {0: 0.0}
    while process.poll() is None:
        seen.setdefault(rows(workspace), time.monotonic() - began)
        time.sleep(0.03)
    assert process.returncode == 0, log.read_text()
    return seen


def kill_at(recipe, workspace, log, count, delay):
    with start(recipe, workspace, log) as process:
        while process.poll() is None and count and (rows(workspace) < count or "\nRound" not in log.read_text()):
            time.sleep(0.02)
        time.sleep(delay)
        assert process.poll() is None, f"It ended before it was killed:\n{log.read_text()}"
        process.kill()
    return (log.read_text().strip().splitlines() or ["(starting)"])[-1].strip()


def contents(workspace):
    registry, database = Registry(workspace), workspace.database
    names = [name.rpartition(".") for (name,) in query(database, "SELECT DISTINCT name FROM model_versions")]
    versions = [version for name, _, kind in names for version in registry.versions(name, kind)]
    runs = "runs JOIN tags ON tags.run_uuid = runs.run_uuid AND tags.key = 'rlhf.key'"
    steps = f"SELECT tags.value, metrics.key, step FROM {runs} JOIN metrics ON metrics.run_uuid = runs.run_uuid"
    still_open = "WHERE state_type IN ('RUNNING', 'PENDING')"
    return {
        "versions and their files": sorted(
            (version.ref, hash_version(registry.fetch(version))) for version in versions
        ),
        "runs": Counter(query(database, f"SELECT name, tags.value FROM {runs}")),
        "checkpoints": Counter(query(database, "SELECT name, status FROM logged_models")),
        "metric steps": Counter(query(database, steps)),
        "open MLflow runs": query(database, "SELECT name FROM runs WHERE status = 'RUNNING'"),
        "open Prefect runs": query(workspace.prefect_home / "prefect.db", f"SELECT name FROM flow_run {still_open}"),
    }


def check(folder, kills, seed):
    optimize = {"steps": 12, "max_new_tokens": 6, "learning_rate": 0.003, "checkpoint_every": 2}
    recipe, log = tiny.write_project(folder, rounds=2, optimize=optimize), folder / "log"
    unbroken, broken = Workspace(folder / "unbroken"), Workspace(folder / "broken")
    seen, draw = run_through(recipe, unbroken, log), random.Random(seed)
    for number, moment in enumerate(sorted(draw.uniform(0, LAST_MOMENT * max(seen.values())) for _ in range(kills)), 1):
        count = max(count for count, at in seen.items() if at <= moment)
        where = kill_at(recipe, broken, log, count, moment - seen[count])
        print(f"Kill {number}, at {moment:.1f} s of the unbroken run, after: {where[:80]}", flush=True)
    run_through(recipe, broken, log)
    expected, found = contents(unbroken), contents(broken)
    for what in expected:
        assert found[what] == expected[what], what
        print(f"The same {len(found[what]):,} {what}.")
    assert "tiny/policy:3" in dict(found["versions and their files"])
    assert set(found["metric steps"].values()) == {1}
    assert found["open MLflow runs"] == found["open Prefect runs"] == []


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(scratch).resolve(), options.kills, options.seed)
