"""What the works share: taking turns, their prompts, and counting operations."""

import gc
import json
import os
import random
import resource
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel, TrainerCallback

from rlhf_core.kernels.blocks import blocks_of, count_parameters
from rlhf_core.kernels.packing import pack
from rlhf_core.models.encoding import Tokens

OURS, MARK = "rlhf-pipeline", "turn: "
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["the", "film", "was", "a", "long", "story", "about", "two", "people", "and", "their", "old", "house"]
PRODUCTS = ("mm", "conv", "linear")


class Clock(TrainerCallback):
    """In a side's process: report a step, and wait for the next turn."""

    def __init__(self, *, profile: bool) -> None:
        self._started, self._steps = time.perf_counter(), 0
        self._profile = torch.profiler.profile() if profile else None

    def on_step_end(self, *args: object, operations: float = 0.0, **options: object) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated() / 1e9
            gc.freeze()  # TRL collects garbage several times an iteration, which would outweigh a GPU's real work
        seconds, self._steps = time.perf_counter() - self._started, self._steps + 1
        if self._profile is None:
            print(f"\n{MARK}{json.dumps({'seconds': seconds, 'peak': peak, 'operations': operations})}", flush=True)
            sys.stdin.readline()
        elif self._steps == 2:
            self._profile.start()
        elif self._steps == 3:
            self._profile.stop()
            self._show(seconds)
        self._started = time.perf_counter()

    def _show(self, seconds: float) -> None:
        shares: dict[str, float] = {}
        for event in self._profile.key_averages():
            name = "matrix products" if any(word in event.key for word in PRODUCTS) else event.key
            name = "attention" if "attention" in name else name
            shares[name] = shares.get(name, 0) + event.self_cpu_time_total / 1e6 / seconds
        for name in sorted(shares, key=shares.__getitem__, reverse=True)[:8]:
            print(f"{shares[name]:6.1%} {name}")
        sys.exit()


@dataclass(frozen=True)
class Work:
    model: str
    sides: dict[str, Callable[[str, Clock], None]]  # each gets the model's name
    trl: str | None = None  # the version that the peer needs
    epoch: int | None = None  # if the steps differ and are added up, how many there are


def make_prompts(count: int, shortest: int, longest: int) -> list[str]:
    """Each word is one token."""
    draw = random.Random(0)
    return [" ".join(draw.choices(WORDS, k=draw.randint(shortest, longest))) for _ in range(count)]


def forward_operations(model: PreTrainedModel, sequences: Sequence[Tokens], predicted: int = 0) -> float:
    """In the weights' products of one forward pass, with what sequences share counted once. Training takes three."""
    tokens, head = len(pack(sequences, share=True).tokens), model.get_input_embeddings().weight.numel()
    return 2.0 * (tokens * count_parameters(blocks_of(model)) + predicted * head)


def peer_settings(folder: str) -> dict[str, object]:
    """TRL at its fastest: no recomputation, a fused optimiser, and nothing logged or saved."""
    gpu, bf16 = torch.cuda.is_available(), os.environ.get("ACCELERATE_MIXED_PRECISION") == "bf16"
    quiet = {"output_dir": folder, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    return quiet | {"optim": "adamw_torch_fused", "gradient_checkpointing": False, "use_cpu": not gpu, "bf16": bf16}
