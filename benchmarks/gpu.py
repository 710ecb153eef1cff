"""Check the GPU path and time it: equivalence, learning, resuming and speed.

    python benchmarks/gpu.py

It needs no network, Prefect, MLflow or datasets. Every model is randomly initialised. The large one is a Llama of
1.2B parameters, and wants about 60 GB. `--small` swaps in one that any machine can run, to try the script itself.
"""

import argparse
import sys
import time
import traceback
from functools import partial

import torch
import transformers as hf
from gpu_checks.correctness import check_equivalence, check_learning, check_resuming, check_reward_model
from gpu_checks.models import LARGE_LLAMA, SMALL_BERT, SMALL_DECODERS, SMALL_LLAMA
from gpu_checks.speed import time_both


def all_checks(large: hf.PreTrainedConfig) -> list[partial[None]]:
    checks = []
    for config in [*SMALL_DECODERS, large]:
        checks.append(partial(check_equivalence, config, "fp32"))
        checks.append(partial(check_equivalence, config, "bf16"))
    checks += [partial(check_reward_model, config) for config in (SMALL_LLAMA, SMALL_BERT)]
    checks += [partial(check, large) for check in (check_learning, check_resuming, time_both)]
    return checks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    small = parser.parse_args().small
    if not (small or torch.cuda.is_available()):
        sys.exit("torch sees no GPU. `--small` runs on a CPU.")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{device}; torch {torch.__version__}; transformers {hf.__version__}")

    started = time.monotonic()
    failed = []
    heading = None
    for check in all_checks(large=SMALL_LLAMA if small else LARGE_LLAMA):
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
