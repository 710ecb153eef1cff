"""Play seeded rounds of every method with tiny models, and write down all that they computed.

A change that is meant to alter no behaviour must leave the file the same, to the last bit:

    python -m benchmarks.record before.json     # and again after the change
    diff before.json after.json

It holds every metric that is not a time, every stage's cache key, the hashes of stored models and data, and the
verdicts.
"""

import hashlib
import json
import re
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from rlhf_pipeline.flows import run
from rlhf_pipeline.flows.cli.main import main
from tests import tiny

FUNCTION = {"kind": "function", "function": "judge.py:score"}
TRAINING = {"steps": 4, "batch_size": 16, "max_new_tokens": 6, "learning_rate": 0.003, "checkpoint_every": 2}
GOLD = {"judge": FUNCTION, "every": 2, "prompts": 32}
COLLECT = {"prompts": 96, "responses": 4, "judge": FUNCTION}
NO_GATE = {"learning_rate": 0.003, "epochs": 2, "gate": {"enabled": False}}
BY_A_JUDGE = {"collect": None, "reward": {"judge": FUNCTION}}
FROM_A_FILE = {"collect": None, "prompts": None, "preferences": {"sources": ["pairs.jsonl"]}}
SUITE = {"suites": {"late": {"source": "suite.txt", "judge": FUNCTION}}}
ROUNDS: dict[str, dict[str, Any]] = {
    "ppo": {"rounds": 2, "optimize": {"steps": 8}, "gold": GOLD | SUITE | {"guards": tiny.NO_GUARDS}},
    "holdout": FROM_A_FILE | {"gold": {"every": 2, "prompts": 32}, "reward": NO_GATE | {"ensemble": 2}},
    "grpo": BY_A_JUDGE | {"optimize": {"algorithm": "grpo", "ptx": {"source": "prompts.txt", "tokens": 8}}},
    "rloo": BY_A_JUDGE | {"optimize": {"algorithm": "rloo", "overlap": True}},
    "reinforce": BY_A_JUDGE | {"optimize": {"algorithm": "reinforce++"}},
    "rejection": BY_A_JUDGE | {"optimize": {"algorithm": "rejection-sampling"}},
    "dpo": FROM_A_FILE | {"optimize": {"algorithm": "dpo"}, "sft": {"chosen": True}},
    "kto": FROM_A_FILE | {"optimize": {"algorithm": "kto"}},
}
TIMES = re.compile(r"time|second|speed|memory|system/")


def play(name: str, changes: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    """Run one recipe, and return its rounds' verdicts."""
    sections = {"collect": COLLECT, "reward": NO_GATE, "gold": GOLD} | changes
    sections["optimize"] = TRAINING | changes.get("optimize", {})
    recipe = tiny.write_project(folder / name, name=name, **sections)
    tiny.write_pairs(folder / name / "pairs.jsonl", 200)
    (folder / name / "suite.txt").write_text("\n".join(f"new old {word}" for word in tiny.WORDS))
    rounds = run(recipe, workspace=folder / "workspace")["rounds"]
    varying = re.compile(r"run_id|_at$|time|report")
    return [{key: value for key, value in entry.items() if not varying.search(key)} for entry in rounds]


def stored(workspace: Path) -> dict[str, Any]:
    """Each run's cache key and curves, and the hashes of the stored weights and tables."""
    client = import_module("mlflow").MlflowClient(f"sqlite:///{workspace / 'mlflow.db'}")  # with its telemetry off
    runs = {}
    for one in client.search_runs([experiment.experiment_id for experiment in client.search_experiments()]):
        names = sorted(name for name in one.data.metrics if not TIMES.search(name))
        curves = {name: [point.value for point in client.get_metric_history(one.info.run_id, name)] for name in names}
        runs[f"{one.info.run_name} {one.data.tags.get('rlhf.key')}"] = {
            name: repr(values) for name, values in curves.items()
        }
    files = [path for path in workspace.rglob("*") if path.suffix in (".safetensors", ".parquet")]
    return {"runs": runs, "files": sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in files)}


def record(folder: Path, output: Path) -> None:
    torch.set_num_threads(1)
    verdicts = {name: play(name, changes, folder) for name, changes in ROUNDS.items()}
    places = ["--recipe", str(folder / "ppo/recipe.yaml"), "--workspace", str(folder / "workspace")]
    assert main(["compare", "ppo/policy:1", "ppo/policy:2", *places]) == 0
    output.write_text(json.dumps({"verdicts": verdicts} | stored(folder / "workspace"), indent=1, sort_keys=True))


if __name__ == "__main__":
    scratch = Path(tempfile.gettempdir()) / "rlhf-record"  # always the same, since a stored vote holds its file's path
    scratch.mkdir()
    try:
        record(scratch, Path(sys.argv[1]))
    finally:
        shutil.rmtree(scratch)
