"""Time one PPO iteration here and in TRL 1.12, the last TRL with PPO, on the same work and the same machine.

    make benchmark

Both sides get the same weights, prompts, precision, torch, transformers and allocator settings. Each is a process
of its own, whose first iteration warms up and is not counted. They take turns, an iteration at a time, so that drift
in the machine's speed hits all alike. TRL is tried at several micro-batch sizes, and its best is the one compared.
"""

import argparse
import gc
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

from rlhf_core.data.records import PromptRow
from rlhf_core.judges.model import ModelScorer
from rlhf_core.models.hardware import Hardware
from rlhf_core.models.policy import Policy
from rlhf_core.models.settings import Sampling
from rlhf_core.models.source import find_model
from rlhf_core.policy.critic import Critic
from rlhf_core.policy.ppo import PPO
from rlhf_core.policy.rollout import Anchors, RolloutSource
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.reward.model import RewardModel, Scoring


@dataclass(frozen=True)
class Work:
    """A reward model and a separate critic of the policy's size, two epochs, and every answer at full length."""

    model: str
    prompts: int
    prompt_tokens: tuple[int, int]
    new_tokens: int


WORKS = {
    "A": Work("distilbert/distilgpt2", 32, (4, 16), 24),
    "B": Work("HuggingFaceTB/SmolLM2-135M-Instruct", 16, (24, 96), 32),
}
WORDS = ["the", "film", "was", "a", "long", "story", "about", "two", "people", "and", "their", "old", "house"]
MARK = "iteration: "
EPOCHS, LEARNING_RATE = 2, 1e-6
# glibc otherwise returns each large tensor to the system and faults it in again, which costs TRL the most.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**33)}


def make_prompts(work: Work) -> list[str]:
    """Each word is one token."""
    draw = random.Random(0)
    return [" ".join(draw.choices(WORDS, k=draw.randint(*work.prompt_tokens))) for _ in range(work.prompts)]


def run_ours(work: Work, reward_folder: str, iterations: int) -> None:
    hardware, source = Hardware(), find_model(work.model)
    sampling = Sampling(format="plain", max_new_tokens=work.new_tokens)
    policy, reference = (Policy.load(source, sampling, hardware, trainable=flag) for flag in (True, False))
    policy.stop_tokens = []
    reward = RewardModel.load(find_model(reward_folder), hardware)
    settings = OptimizeSettings(batch_size=work.prompts, epochs=EPOCHS, learning_rate=LEARNING_RATE)
    rows = [PromptRow(prompt) for prompt in make_prompts(work)]
    rollouts = RolloutSource(policy, Anchors(reference, reference), ModelScorer(reward), rows, settings, seed=0)
    ppo, clock = PPO(rollouts, Critic.create(policy, reward, shared=False)), Clock()
    for number in range(1, iterations + 2):
        assert ppo.step(number).metrics["policy/length"] == work.new_tokens
        clock.on_step_end()


def run_trl(work: Work, reward_folder: str, iterations: int, micro_batch: int) -> None:
    from datasets import Dataset
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    folder, gpu = find_model(work.model).folder, torch.cuda.is_available()
    bf16 = os.environ["ACCELERATE_MIXED_PRECISION"] == "bf16"
    frozen = torch.bfloat16 if bf16 else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(reward_folder, padding_side="left")
    prompts = Dataset.from_dict({"input_ids": tokenizer(make_prompts(work))["input_ids"]})
    settings = PPOConfig(
        output_dir=f"{reward_folder}/trl",
        total_episodes=work.prompts * (iterations + 1),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=work.prompts // micro_batch,
        local_rollout_forward_batch_size=work.prompts,
        num_mini_batches=1,
        num_ppo_epochs=EPOCHS,
        learning_rate=LEARNING_RATE,
        response_length=work.new_tokens,
        temperature=1.0,
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        num_sample_generations=0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=not gpu,
        bf16=bf16,
    )
    PPOTrainer(
        args=settings,
        processing_class=tokenizer,
        model=AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        ref_model=AutoModelForCausalLM.from_pretrained(folder, dtype=frozen),
        reward_model=AutoModelForSequenceClassification.from_pretrained(reward_folder, dtype=frozen),
        value_model=AutoModelForSequenceClassification.from_pretrained(reward_folder, dtype=torch.float32),
        train_dataset=prompts,
        eval_dataset=prompts,
        callbacks=[Clock()],
    ).train()


def compare(name: str, work: Work, iterations: int, splits: list[int]) -> None:
    hardware = Hardware()
    precision = "bf16" if hardware.dtype == torch.bfloat16 else "no"
    environment = os.environ | ALLOCATOR | {"ACCELERATE_MIXED_PRECISION": precision}
    print(f"Work {name} on {hardware.device}, {torch.get_num_threads()} threads, {hardware.dtype}", flush=True)
    sides = {f"TRL, micro-batches of {work.prompts // split}": str(work.prompts // split) for split in splits}
    sides["rlhf-pipeline"] = "ours"
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        RewardModel.from_base(find_model(work.model), Scoring("plain", 1024), hardware, seed=0).save(Path(folder))
        workers = {}
        for label, side in sides.items():
            command = [sys.executable, __file__, name, "--model", work.model, "--iterations", str(iterations)]
            command += ["--side", side, folder]
            worker = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            workers[label] = stack.enter_context(worker)
            stack.callback(worker.kill)
            turn(worker, first=True)
        rows = [{label: turn(worker) for label, worker in workers.items()} for _ in range(iterations)]
    medians = {label: statistics.median(row[label][0] for row in rows) for label in sides}
    for label, median in medians.items():
        each = ", ".join(f"{row[label][0]:.3g}" for row in rows)
        print(f"{label:<28}median {median:.3g} s ({each}); peak {rows[-1][label][1]:.1f} GB")
    ours = medians.pop("rlhf-pipeline")
    print(f"{min(medians.values()) / ours:.2f} times as fast as TRL's best")


def turn(worker: "subprocess.Popen[str]", *, first: bool = False) -> list[float]:
    """Let a side run one iteration. Returns its seconds and its peak memory in GB."""
    assert worker.stdin and worker.stdout
    if not first:
        print(file=worker.stdin, flush=True)
    for line in worker.stdout:
        if line.startswith(MARK):
            return json.loads(line.removeprefix(MARK))
    sys.exit("A side ended early.")


class Clock(TrainerCallback):
    """In a side's process: report an iteration, and wait for the next turn."""

    started = time.perf_counter()

    def on_step_end(self, *args: object, **options: object) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated() / 1e9
            gc.freeze()  # TRL collects garbage several times an iteration, which would outweigh a GPU's real work
        seconds = time.perf_counter() - self.started
        print(f"\n{MARK}{json.dumps([seconds, peak])}", flush=True)
        sys.stdin.readline()
        self.started = time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=WORKS, nargs="?", default="A")
    parser.add_argument("--model", help="A folder to take the work's model from, where there is no network.")
    parser.add_argument("--iterations", type=int, default=5)
    parser.add_argument("--splits", type=int, nargs="+", default=[1, 2], help="Micro-batches to try for TRL.")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    work = replace(WORKS[options.work], model=options.model or WORKS[options.work].model)
    if options.side is None:
        compare(options.work, work, options.iterations, options.splits)
    elif options.side[0] == "ours":
        run_ours(work, options.side[1], options.iterations)
    else:
        run_trl(work, options.side[1], options.iterations, int(options.side[0]))


if __name__ == "__main__":
    main()
