"""Check the GPU path and time it.

    python benchmarks/gpu.py              # every piece
    python benchmarks/gpu.py round lora   # some. Each takes under ten minutes

It needs no network: every model is randomly initialised, and `gpu_kit.py` gathers the packages.
It wants a GPU of 80 GB, and `qlora` wants bitsandbytes.
`--small` swaps in models that any machine can run, to rehearse the script itself.
"""

import argparse
import subprocess
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import torch
import transformers as hf
from gpu_checks.correctness import check_equivalence, check_learning, check_resuming, check_reward_model
from gpu_checks.lora import check_lora
from gpu_checks.models import LARGE_LLAMA, LLAMA_8B, SMALL_BERT, SMALL_DECODERS, SMALL_LLAMA, SMALL_SPEAKER
from gpu_checks.rounds import check_methods, check_whole_round
from gpu_checks.speed import time_both

CHECKOUT = Path(__file__).resolve().parent.parent
LOGS = CHECKOUT / "build" / "gpu-logs"


def run_gpu_tests() -> None:
    tests = ["-m", "gpu", "tests/core", "tests/flows/test_gpu_rounds.py"]
    tests += ["--ignore", "tests/core/runtime/test_notebook_console.py"]  # it imports Jupyter, which the kit lacks
    subprocess.run([sys.executable, "-m", "pytest", "--quiet", "--tb=short", *tests], cwd=CHECKOUT, check=True)


def all_pieces(*, small: bool) -> dict[str, list[partial[None]]]:
    """The checks of each piece."""
    large = SMALL_LLAMA if small else LARGE_LLAMA
    kernels = []
    for config in [*SMALL_DECODERS, large]:
        kernels += [partial(check_equivalence, config, precision) for precision in ("fp32", "bf16")]
    kernels += [partial(check_reward_model, config) for config in (SMALL_LLAMA, SMALL_BERT)]
    kernels += [partial(check_learning, large), partial(check_resuming, large)]
    return {
        "tests": [partial(run_gpu_tests)],
        "kernels": kernels,
        "methods": [partial(check_methods, LOGS)],
        "round": [partial(check_whole_round, SMALL_SPEAKER if small else LARGE_LLAMA, LOGS)],
        "lora": [partial(check_lora, SMALL_SPEAKER if small else LLAMA_8B)],
        "qlora": [partial(check_lora, SMALL_SPEAKER if small else LLAMA_8B, "nf4")],
        "speed": [partial(time_both, large)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pieces", nargs="*", metavar="PIECE", help=f"Of {', '.join(all_pieces(small=True))}.")
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    pieces = all_pieces(small=options.small)
    unknown = set(options.pieces) - set(pieces)
    if unknown:
        parser.error(f"there is no piece called {min(unknown)}")
    if not (options.small or torch.cuda.is_available()):
        sys.exit("torch sees no GPU. `--small` runs on a CPU.")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{device}; torch {torch.__version__}; transformers {hf.__version__}")
    checks = [check for piece in options.pieces or pieces for check in pieces[piece]]

    started = time.monotonic()
    failed = []
    heading = None
    for check in checks:
        name = check.func.__name__
        if name != heading:
            heading = name
            print(f"{name}, at {time.monotonic() - started:.0f} s", flush=True)
        try:
            check()
        except Exception:
            traceback.print_exc(file=sys.stdout)
            failed.append(name)
    outcome = f"Failed: {', '.join(failed)}" if failed else "All passed"
    print(f"{outcome}, in {time.monotonic() - started:.0f} s.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
