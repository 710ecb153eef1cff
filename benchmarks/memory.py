"""Measured memory and disk: of each rank under sharding, and of whole rounds against `rlhf plan`.

    python benchmarks/memory.py ranks FOLDER
    python benchmarks/memory.py plan FOLDER [MODEL...]

Memory is a process's peak resident size, which includes the pages of any file that it has mapped and read.
"""

import json
import os
import shutil
import subprocess
import sys
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers as hf
import yaml
from gpu_checks.models import make_tokenizer, random_texts
from works.stand_ins import model_or_stand_in

from rlhf_core.data.records import PromptRow
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.distributed.sharding import whole
from rlhf_core.distributed.workers.launch import run_across
from rlhf_core.distributed.workers.worker import return_freed_memory
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Request
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.checkpoints import Checkpoints, Progress
from rlhf_core.policy.rollout import Anchors, RolloutSource
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.runtime.reporter import SILENT, Reporter
from rlhf_pipeline.flows.recipes import BUNDLED

LLAMA_300M = hf.LlamaConfig(
    vocab_size=32_000,
    hidden_size=1024,
    intermediate_size=2816,
    num_hidden_layers=21,
    num_attention_heads=16,
    tie_word_embeddings=True,
)
MODELS = ("openai-community/gpt2+lora+long", "distilbert/distilgpt2+critic+long", "random:SmolLM2-360M+lora+grpo")
VARIANTS = {
    "long": {"max_new_tokens": 48},
    "lora": {"lora": {}},
    "grpo": {"algorithm": "grpo"},
    "critic": {"critic": {"kind": "separate"}},
}
RLHF = Path(sys.executable).with_name("rlhf")


def peak_memory(process: int | str = "self") -> float:
    """The most that a process has held so far, in bytes."""
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * float(status.partition("VmHWM:")[2].split()[0])


def checksum(state: dict[str, torch.Tensor]) -> str:
    """Of the weights and the optimiser's state, bit for bit, however they are sharded."""
    total = 0
    for key in sorted(state):
        total = zlib.crc32(whole(state[key]).contiguous().numpy().reshape(-1), total)
    return f"{total:08x}"


class BySpelling:
    """A reward that differs between a random model's answers."""

    def score(self, requests: Sequence[Request]) -> list[float]:
        return [float(sum(map(ord, text)) % 7) for request in requests for text in request.responses]


@dataclass(frozen=True)
class Steps:
    """Load, go on from any checkpoint, take a PPO step and save. Gives each rank's peak, and the step's figures."""

    model: Path
    checkpoints: Path

    def __call__(self, hardware: Hardware, reporter: Reporter) -> dict[str, object]:
        from torch.distributed import checkpoint, fsdp  # noqa: F401 - they count as the interpreter's own

        return_freed_memory()  # as sharded workers do, so that one process is measured alike
        interpreter = peak_memory()
        source = ModelSource("model", self.model, "model")
        settings = OptimizeSettings(batch_size=8, max_new_tokens=8, learning_rate=1e-5, critic={"kind": "shared"})
        sampling = Sampling(max_new_tokens=settings.max_new_tokens)
        policy = Policy.load(source, sampling, hardware, trainable=True)
        reference = Policy.load(source, sampling, hardware)
        rows = [PromptRow(text) for text in random_texts(16, 8, 16)]
        ppo = make_objective(RolloutSource(policy, Anchors(reference, reference), BySpelling(), rows, settings, 0))

        checkpoints = Checkpoints(self.checkpoints)
        progress = checkpoints.restore(ppo) or Progress()
        restored = checksum(ppo.state()) if progress.step else None
        step = ppo.step(progress.step + 1)
        checkpoints.save(ppo, Progress(step=progress.step + 1))
        peaks = hardware.group.join([round((peak_memory() - interpreter) / 1e9, 2)])
        figures = {name: step.metrics[name] for name in ("policy/kl", "policy/grad_norm", "proxy/reward")}
        return {"step": progress.step + 1, "GB": peaks, "restored": restored, "saved": checksum(ppo.state())} | figures


def in_a_fresh_process(folder: Path, checkpoints: str, processes: int) -> None:
    subprocess.run([sys.executable, __file__, "step", folder, checkpoints, str(processes)], check=True)


def take_step(folder: Path, checkpoints: str, processes: str) -> None:
    from memory import Steps  # by the name under which workers find it

    settings = HardwareSettings(processes=int(processes), strategy="fsdp")
    result = run_across(settings, folder / "processes", Steps(folder / "model", folder / checkpoints), SILENT)
    print(f"{processes} process(es): {result}", flush=True)


def measure_ranks(folder: Path) -> None:
    """One step on four ranks and on one. Then the four ranks' checkpoint is resumed on two and on four."""
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(LLAMA_300M, dtype=torch.bfloat16)
    print(f"{model.num_parameters():,} parameters")
    model.save_pretrained(folder / "model")
    make_tokenizer(LLAMA_300M.vocab_size).save_pretrained(folder / "model")
    del model
    in_a_fresh_process(folder, "alone", 1)
    shutil.rmtree(folder / "alone")
    in_a_fresh_process(folder, "four", 4)
    for processes in (2, 4):
        shutil.copytree(folder / "four", folder / "resumed", copy_function=lambda old, new: Path(new).hardlink_to(old))
        in_a_fresh_process(folder, "resumed", processes)
        shutil.rmtree(folder / "resumed")


def size_of(folder: Path) -> int:
    total = 0
    with suppress(FileNotFoundError):  # it is being written to
        for path in folder.rglob("*"):
            total += path.stat().st_size if path.is_file() else 0
    return total


def measure_plan(folder: Path, *models: str) -> None:
    """A short round on each model. What follows a `+` is one of `VARIANTS`."""
    judge = {"kind": "function", "function": f"{BUNDLED['chat'].with_name('chat_judge.py')}:score"}
    for name in models or MODELS:
        model, *variants = name.split("+")
        optimize = {"steps": 2, "checkpoint_every": 1, "max_new_tokens": 16, "loop_penalty": 0}
        for variant in variants:
            optimize |= VARIANTS[variant]
        recipe = {
            "name": "sized",
            "policy": {"model": model_or_stand_in(model), "serving": {"max_new_tokens": optimize["max_new_tokens"]}},
            "prompts": yaml.safe_load(BUNDLED["chat"].read_text())["prompts"],
            "reward": {"judge": judge},
            "optimize": optimize,
            "gold": {"judge": judge, "prompts": 16, "max_prompts": 16, "best_of": None},
        }
        recipe["prompts"]["source"] = str(BUNDLED["chat"].parent / recipe["prompts"]["source"])
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        workspace = folder / "workspace"
        options = [folder / "recipe.yaml", "--workspace", workspace, "--json"]
        plan = json.loads(subprocess.run([RLHF, "plan", *options], capture_output=True, check=True).stdout)

        memory = disk = 0.0
        with (
            (folder / "log").open("w") as log,
            subprocess.Popen([RLHF, "run", *options], stdout=log, stderr=log) as run,
        ):
            while run.poll() is None:
                with suppress(IndexError):  # it has just ended
                    memory = peak_memory(run.pid)
                disk = max(disk, size_of(workspace))
                time.sleep(0.1)
        assert run.returncode == 0, (folder / "log").read_text()
        shutil.rmtree(workspace)
        for what, planned, measured in [("memory", plan["peak"], memory), ("disk", plan["disk_peak"], disk)]:
            print(f"{name}, {what}: {planned / 1e9:.2f} GB planned, {measured / 1e9:.2f} measured", end=" ")
            print(f"({planned / measured - 1:+.0%})", flush=True)


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    command = {"ranks": measure_ranks, "step": take_step, "plan": measure_plan}[sys.argv[1]]
    Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
    command(Path(sys.argv[2]).resolve(), *sys.argv[3:])
