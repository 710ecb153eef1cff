"""Score a model on the harness's own gsm8k task, through `gold.benchmarks` and through `lm-eval`, and compare.

python benchmarks/harness.py HuggingFaceTB/SmolLM2-360M-Instruct gsm8k/test.jsonl
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import lm_eval
import yaml

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.evaluation.benchmarks import run_task
from rlhf_core.evaluation.settings import HarnessTask
from rlhf_core.models.storage.catalog import ModelCatalog

METRIC, FILTER = "exact_match", "flexible-extract"
OPTIONS = {"limit": 48, "num_fewshot": 1, "batch_size": 24}


def write_task(folder: Path, problems: Path) -> None:
    """The harness's gsm8k, reading a local file. Its solved examples then come from the same file."""
    task = {
        "include": str(Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml"),
        "task": "local_gsm8k",
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"test": str(problems)}},
        "training_split": None,
        "fewshot_split": "test",
    }
    (folder / "task.yaml").write_text(yaml.safe_dump(task))


def main(model: str, problems: str) -> None:
    weights = ModelCatalog().resolve(model).folder
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_task(folder, Path(problems).resolve())
        settings = HarnessTask(include_path=scratch, metric=f"{METRIC},{FILTER}", **OPTIONS)
        hardware = Hardware(HardwareSettings(device="cpu", precision="fp32"))
        ours = run_task("local_gsm8k", settings, weights, hardware, remote_code=False)

        command = [str(Path(sys.executable).with_name("lm-eval")), "run", "--model", "hf", "--device", "cpu"]
        command += ["--model_args", f"pretrained={weights},dtype=float32", "--tasks", str(folder / "task.yaml")]
        command += [f"--{name}={value}" for name, value in OPTIONS.items()]
        subprocess.run([*command, "--log_samples", "--output_path", scratch], check=True)
        own_score = json.loads(next(folder.rglob("results_*.json")).read_text())["results"]["local_gsm8k"][ours.metric]
        samples = map(json.loads, next(folder.rglob("samples_*.jsonl")).read_text().splitlines())
        own = {f"local_gsm8k {one['doc_id']}": one[METRIC] for one in samples if one["filter"] == FILTER}
    print(f"Through gold.benchmarks: {ours.score:.4f}. Through lm-eval: {own_score:.4f}.")
    print(f"The same result on {sum(ours.examples[key] == own[key] for key in own)} of {len(own)} problems.")


if __name__ == "__main__":
    main(*sys.argv[1:])
