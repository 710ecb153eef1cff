"""What the works share: taking turns, their prompts, and counting operations."""

import gc
import json
import os
import random
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from transformers import PreTrainedModel, TrainerCallback

from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.kernels.blocks import blocks_of, count_parameters
from rlhf_core.kernels.packing import Tokens, pack

BUILD = Path(__file__).resolve().parents[2] / "build"
OURS = "rlhf-pipeline"
OURS_IN_SMALL_PASSES = f"{OURS}, 1,024 tokens a pass"
SMALL_PASSES = HardwareSettings(micro_batch_tokens=1024)
CURRENT_TRL = "1.20.0"
REPORT_PREFIX = "turn: "
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["the", "film", "was", "a", "long", "story", "about", "two", "people", "and", "their", "old", "house"]
PRODUCT_KERNELS = ("mm", "linear")  # parts of their names


@dataclass(frozen=True)
class StepReport:
    """What a side prints after each step, as JSON."""

    seconds: float
    peak_gigabytes: float
    operations: float  # 0 for a peer, whose are not counted


class Clock(TrainerCallback):
    """Times the steps in a side's process. After each, it prints a report and waits for the next turn.

    With `profile` it waits for nothing: it profiles the third step, prints the result and exits.
    """

    def __init__(self, *, profile: bool) -> None:
        self._started = time.perf_counter()
        self._steps = 0
        self._profiler = torch.profiler.profile() if profile else None

    def on_step_end(self, *args: object, operations: float = 0.0, seconds: float = 0.0, **options: object) -> None:
        """`seconds` is for a side that times only a part of its step."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated() / 1e9
            gc.freeze()  # TRL collects garbage several times an iteration, which would outweigh a GPU's real work
        seconds = seconds or time.perf_counter() - self._started
        self._steps += 1
        if self._profiler is None:
            report = StepReport(seconds, peak, operations)
            print(f"\n{REPORT_PREFIX}{json.dumps(asdict(report))}", flush=True)
            sys.stdin.readline()
        elif self._steps == 2:
            self._profiler.start()
        elif self._steps == 3:
            self._profiler.stop()
            print_profile(self._profiler, seconds)
            sys.exit()
        self._started = time.perf_counter()


def print_profile(profiler: torch.profiler.profile, seconds: float) -> None:
    """Print the kinds of kernel that took the largest shares of a step of that many `seconds`."""
    shares = Counter[str]()
    for event in profiler.key_averages():
        shares[kind_of_kernel(event.key)] += event.self_cpu_time_total / 1e6 / seconds
    shares["Python"] = 1 - shares.total()
    print(f"The step took {seconds:.3g} s.")
    for kind, share in shares.most_common(12):
        print(f"{share:6.1%} {kind}")


def kind_of_kernel(name: str) -> str:
    if any(part in name for part in PRODUCT_KERNELS):
        return "matrix products"
    if "attention" in name:
        return "attention"
    return name


@dataclass(frozen=True)
class Work:
    """One benchmark: the same job, done by our side and by one or more sides of a peer."""

    model: str
    sides: dict[str, Callable[[str, Clock], None]]  # each gets the model's name
    trl: str | None = None  # the version that the peer needs
    epoch: int | None = None  # if the steps differ and are added up, how many there are


def make_prompts(count: int, shortest: int, longest: int) -> list[str]:
    """Seeded prompts of `shortest` to `longest` words, each of which is one token."""
    draw = random.Random(0)
    return [" ".join(draw.choices(WORDS, k=draw.randint(shortest, longest))) for _ in range(count)]


def forward_operations(model: PreTrainedModel, sequences: Sequence[Tokens], predicted: int = 0) -> float:
    """The floating-point operations in the weights' products of one forward pass. Training takes three times as many.

    Shared prefixes count once, and the output layer counts for the `predicted` tokens.
    """
    tokens = len(pack(sequences, share=True).tokens)
    head = model.get_input_embeddings().weight.numel()
    return 2.0 * (tokens * count_parameters(blocks_of(model)) + predicted * head)


def peer_settings(folder: str) -> dict[str, object]:
    """The settings for TRL at its fastest: no recomputation, a fused optimiser, and nothing logged or saved."""
    gpu = torch.cuda.is_available()
    bf16 = os.environ.get("ACCELERATE_MIXED_PRECISION") == "bf16"
    quiet = {"output_dir": folder, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    return quiet | {"optim": "adamw_torch_fused", "gradient_checkpointing": False, "use_cpu": not gpu, "bf16": bf16}
