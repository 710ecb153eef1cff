"""How soon the light commands answer."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

REPEATS = 7


def seconds_to_run(arguments: list[str], folder: str) -> float:
    rlhf = Path(sys.executable).with_name("rlhf")
    start = time.perf_counter()
    subprocess.run([rlhf, *arguments], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    rows = [{"prompt": f"Question {number}", "chosen": "Yes, gladly.", "rejected": "No."} for number in range(100)]
    with TemporaryDirectory() as folder:
        Path(folder, "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
        for arguments in (["--help"], ["data", "check", "pairs.jsonl"]):
            median = statistics.median(seconds_to_run(arguments, folder) for _ in range(REPEATS))
            print(f"rlhf {' '.join(arguments)}: {median:.2f} s, the median of {REPEATS}")
