"""Tasks of lm-evaluation-harness."""

import json
import subprocess

import pytest

from rlhf_core import InputError
from rlhf_core.evaluation.benchmarks import TaskResult, check_benchmark, run_task
from rlhf_core.evaluation.settings import HarnessTask
from tests import tiny
from tests.servers import PROGRAMS

# A tiny model solves nothing, so it only says which of two words follows a problem. Its score is then not 0.
ON_GSM8K = """
task: gsm8k_choice
dataset_path: json
dataset_kwargs: {data_files: {test: "PROBLEMS"}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{question[:80]}}"
doc_to_choice: [good, bad]
doc_to_target: "{{question | length % 2}}"
metric_list: [{metric: acc}, {metric: acc_norm}]
"""


@pytest.mark.long
def test_a_task_has_the_score_that_the_harnesss_own_command_gives(tmp_path, reference_data):
    model = tiny.save(tmp_path / "model", tiny.model())
    (tmp_path / "task.yaml").write_text(ON_GSM8K.replace("PROBLEMS", str(reference_data / "gsm8k/test.jsonl")))
    settings = HarnessTask(include_path=str(tmp_path), limit=200, num_fewshot=1, metric="acc_norm")
    ours = run_task("gsm8k_choice", settings, model, tiny.cpu(), remote_code=False)

    options = f"--model hf --model_args pretrained={model} --device cpu --limit 200 --num_fewshot 1".split()
    command = [PROGRAMS / "lm-eval", "run", "--tasks", tmp_path / "task.yaml", "--output_path", tmp_path, *options]
    subprocess.run(command, check=True, capture_output=True)
    (written,) = tmp_path.rglob("results_*.json")
    assert 0 < ours.score == json.loads(written.read_text())["results"]["gsm8k_choice"]["acc_norm,none"] < 1
    assert (len(ours.examples), sum(ours.examples.values()) / 200) == (200, ours.score)
    with pytest.raises(InputError, match="It has acc,none; acc_norm,none"):
        run_task("gsm8k_choice", settings.model_copy(update={"metric": "f1"}), model, tiny.cpu(), remote_code=False)


def right_on(examples):
    return TaskResult("acc,none", len(examples) / 100, {str(n): float(n in examples) for n in range(100)})


def test_a_drop_fails_only_past_both_the_limit_and_noise():
    before = right_on(range(60))
    assert "fell from 0.600 to 0.500" in check_benchmark("t", before, right_on(range(50)), 0.05).failure
    assert check_benchmark("t", before, right_on(range(50)), 0.1).failure is None
    other_examples = check_benchmark("t", before, right_on(range(50, 100)), 0.05)
    assert other_examples.failure is None and "within noise" in other_examples.name
