"""Whole rounds with Prefect and MLflow, each in a process and a workspace of its own."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
import transformers as hf
import yaml
from works.stages import measuring_stages

from rlhf_core.distributed.devices import free_unused_memory
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.evaluation.settings import GuardSettings
from rlhf_core.planning.sizing.memory import LIBRARY_BYTES
from rlhf_core.recipe import load_recipe

from .models import SMALL_SPEAKER, make_speaker, make_tokenizer, random_texts

JUDGE = """
def score(prompts, responses):
    return [response.split().count("w16") / max(8, len(response.split())) for response in responses]
"""
NO_GUARDS = dict.fromkeys(GuardSettings.model_fields)  # they are made for language, and these models know six words
# Each is a small round: these keys, on top of `recipe_for`.
METHODS: dict[str, dict[str, Any]] = {
    "ppo": {},
    "ppo, separate critic": {"optimize": {"critic": {"kind": "separate"}}, "hardware": {"share_prompts": False}},
    "rloo, LoRA": {"optimize": {"algorithm": "rloo", "lora": {}}, "hardware": {"gradient_checkpointing": True}},
    "grpo, offloading": {"optimize": {"algorithm": "grpo"}, "hardware": {"offload": True}},
    "reinforce++, fp32": {"optimize": {"algorithm": "reinforce++"}, "hardware": {"precision": "fp32"}},
    "rejection sampling": {"optimize": {"algorithm": "rejection-sampling"}, "hardware": {"decoding": "shrinking"}},
    "dpo": {"optimize": {"algorithm": "dpo", "learning_rate": 3e-4}},
}


def recipe_for(changes: dict[str, Any]) -> dict[str, Any]:
    """A recipe that sets only a model, a judge and sizes, with `changes` to its sections."""
    recipe: dict[str, Any] = {
        "name": "check",
        "policy": {"model": "policy"},
        "prompts": {"source": "prompts.txt"},
        "collect": {"prompts": 768, "judge": {"kind": "function", "function": "judge.py:score"}},
        "optimize": {"steps": 20, "max_new_tokens": 96},
        "gold": {"every": 10, "guards": NO_GUARDS},
    }
    for section, keys in changes.items():
        recipe[section] = recipe.get(section, {}) | keys
    return recipe


def write_project(folder: Path, config: hf.PreTrainedConfig, changes: dict[str, Any]) -> Path:
    """A policy, prompts, a judge that likes one of its words, and a recipe. Returns the recipe's path."""
    make_speaker(config, Hardware()).to(torch.bfloat16).save_pretrained(folder / "policy")
    make_tokenizer(config.vocab_size).save_pretrained(folder / "policy")
    (folder / "prompts.txt").write_text("\n".join(random_texts(3000, 8, 64)))
    (folder / "judge.py").write_text(JUDGE)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe_for(changes)))
    return folder / "recipe.yaml"


def run_round(config: hf.PreTrainedConfig, changes: dict[str, Any], log: Path) -> tuple[bool, str]:
    """Run one round, with its progress and its stages in `log`. Returns whether it promoted, and its figures."""
    from rlhf_pipeline import flows
    from rlhf_pipeline.artifacts.store.workspace import Workspace
    from rlhf_pipeline.flows.plan import plan_recipe

    with tempfile.TemporaryDirectory() as folder, log.open("w", buffering=1) as progress, redirect_stderr(progress):
        recipe = write_project(Path(folder), config, changes)
        workspace = Path(folder) / "workspace"
        plan = plan_recipe(Workspace(workspace), load_recipe(recipe))
        free_unused_memory()
        start = time.monotonic()
        with measuring_stages() as stages:
            (result,) = flows.run(recipe, workspace=workspace)["rounds"]
        seconds = time.monotonic() - start
        stored = sum(path.stat().st_size for path in workspace.rglob("*") if path.is_file())
        for title, (taken, size) in stages.items():
            print(f"{title}: {taken:.1f} s, {size / 1e9:.2f} GB", file=progress)
        for stage, sizes in plan.memory.stages.items():
            parts = ", ".join(f"{holder} {size / 1e9:.2f}" for holder, size in sizes.items())
            print(f"Planned for {stage}: {plan.seconds.get(stage, 0):.1f} s; GB: {parts}", file=progress)
    peak = max(size for _, size in stages.values())
    planned = plan.memory.peak - LIBRARY_BYTES  # torch counts only its tensors
    return result["promoted"], (
        f"{result['outcome']}; reward accuracy {result['reward_accuracy']:.1%}; wins {result['win_rate']:.1%} at "
        f"KL {result['kl']:.1f}; {seconds:.0f} s; {peak / 1e9:.1f} GB of the GPU, and {planned / 1e9:.1f} planned; "
        f"{stored / 1e9:.1f} GB stored"
    )


def check_rounds(config: hf.PreTrainedConfig, rounds: dict[str, dict[str, Any]], logs: Path) -> None:
    """Each round must promote its candidate. They run side by side, as far as there are two cores for each."""
    logs.mkdir(parents=True, exist_ok=True)
    workers = max(1, multiprocessing.cpu_count() // 2)
    failed = []
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        running = {name: pool.submit(run_round, config, rounds[name], logs / f"{name}.log") for name in rounds}
        for name, future in running.items():
            error = future.exception()
            promoted, figures = (False, f"{error!r}\n{error.__cause__}") if error else future.result()
            print(f"  {name}: {figures}", flush=True)
            if not promoted:
                failed.append(name)
    assert not failed, f"See {logs} for: {'; '.join(failed)}"


def check_methods(logs: Path) -> None:
    """A small round with each algorithm, and with each setting that changes how the GPU is used."""
    check_rounds(SMALL_SPEAKER, METHODS, logs)


def check_whole_round(config: hf.PreTrainedConfig, logs: Path) -> None:
    """One round with the default settings, in which the policy is also the reward model's base."""
    check_rounds(config, {"whole round": {}}, logs)
