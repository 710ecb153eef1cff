"""Running a task of lm-evaluation-harness on a model, and checking that a policy's score on it has not dropped."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import InputError, brief
from rlhf_core.evaluation.settings import HarnessTask
from rlhf_core.evaluation.statistics.intervals import clearly_above
from rlhf_core.evaluation.suites import ROUNDING, Check
from rlhf_core.models.storage.loading import quietly
from rlhf_core.runtime.hashing import digest, hash_file

FALSE_REFUSALS = 0.05  # the chance that noise alone is taken for a drop


@dataclass(frozen=True)
class TaskResult:
    metric: str  # as the harness names it: `METRIC,FILTER`
    score: float  # as the harness reports it
    examples: dict[str, float]  # the metric on each example, by its task and number


def task_identity(name: str, settings: HarnessTask) -> str:
    """The task's name, with a hash of the definitions in the user's folder of tasks."""
    if settings.include_path is None:
        return name
    files = [path for suffix in ("yaml", "py") for path in sorted(Path(settings.include_path).rglob(f"*.{suffix}"))]
    return f"{name} ({digest([hash_file(path) for path in files])[:8]})"


def run_task(name: str, settings: HarnessTask, model: Path, hardware: Hardware, *, remote_code: bool) -> TaskResult:
    """Have the harness load the model in this folder and score it, as its own command would."""
    try:
        import lm_eval
    except ImportError:
        raise InputError("`gold.benchmarks` needs an extra: pip install 'rlhf-pipeline[benchmarks]'.") from None
    tasks = _task_manager(name, settings.include_path)
    loading = {"pretrained": str(model), "dtype": hardware.dtype, "trust_remote_code": remote_code}
    options = settings.model_dump(include={"limit", "num_fewshot", "apply_chat_template", "batch_size"})
    try:
        with quietly():
            results = lm_eval.simple_evaluate(
                "hf", loading, [name], device=str(hardware.device), task_manager=tasks, bootstrap_iters=0, **options
            )
    except (OSError, ValueError, LookupError, AssertionError) as error:
        raise InputError(f"lm-evaluation-harness cannot run the task {name}: {brief(error)}") from error
    return _read_results(name, settings.metric, results)


def _task_manager(name: str, own_folder: str | None) -> Any:
    """The harness's list of tasks. Its own thousands take seconds to list, and a task of the user's needs none."""
    from lm_eval.tasks import TaskManager

    if own_folder and not Path(own_folder).is_dir():
        raise InputError(f"`gold.benchmarks.{name}.include_path` is {own_folder}, which is no folder.")
    tasks = TaskManager(include_path=own_folder, include_defaults=False)
    if name not in tasks.all_subtasks:
        tasks = TaskManager(include_path=own_folder)
    if name not in tasks.all_tasks:
        nearest = difflib.get_close_matches(name, tasks.all_tasks, n=1)
        hint = f"Did you mean '{nearest[0]}'?" if nearest else "`lm-eval ls tasks` lists them."
        raise InputError(f"lm-evaluation-harness has no task '{name}'. {hint}")
    return tasks


def _read_results(name: str, wanted: str | None, results: Mapping[str, Any]) -> TaskResult:
    """Pick a metric in which higher is better, and that has a number for each example, which shows its noise."""
    by_metric: dict[str, dict[str, float]] = {}
    for task, samples in results["samples"].items():
        for sample in samples:
            for metric in sample["metrics"]:
                if isinstance(sample[metric], Real) and results["higher_is_better"][task].get(metric):
                    examples = by_metric.setdefault(f"{metric},{sample['filter']}", {})
                    examples[f"{task} {sample['doc_id']}"] = float(sample[metric])
    chosen = next((metric for metric in by_metric if wanted in (None, metric, metric.partition(",")[0])), None)
    if chosen is None:
        usable = f"It has {'; '.join(by_metric)}." if by_metric else "Choose another task."
        what = f"metric '{wanted}'" if wanted else "metric"
        raise InputError(f"The task {name} has no {what} that scores each example, with higher as better. {usable}")
    examples = by_metric[chosen]
    # A tag, and some groups, have no figure of their own.
    score = results["results"].get(name, {}).get(chosen, fmean(examples.values()))
    return TaskResult(chosen, float(score), examples)


def check_benchmark(
    name: str, before: TaskResult, after: TaskResult, max_drop: float, *, against_champion: bool = False
) -> Check:
    """Fail a drop that is larger than `max_drop`, and that a paired test over the examples tells from noise."""
    shared = [example for example in after.examples if example in before.examples]
    old, new = ([result.examples[example] for example in shared] for result in (before, after))
    title = f"Benchmark {name} ({after.metric})" + (", against the champion" if against_champion else "")
    if before.score - after.score <= max_drop + ROUNDING:
        return Check(title, before.score, after.score, None)
    if not clearly_above(old, new, shared, FALSE_REFUSALS):
        return Check(f"{title}, past its limit but within noise", before.score, after.score, None)
    whose = "the champion's " if against_champion else ""
    failure = f"the benchmark {name} fell from {whose}{before.score:.3f} to {after.score:.3f}"
    return Check(title, before.score, after.score, f"{failure}, and its `max_drop` is {max_drop:g}")
