"""How soon the light commands answer."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

REPEATS = 7


def main() -> None:
    with TemporaryDirectory() as folder:
        rows = (
            json.dumps({"prompt": f"Question {n}", "chosen": "Yes, gladly.", "rejected": "No."}) for n in range(100)
        )
        Path(folder, "pairs.jsonl").write_text("\n".join(rows))
        for arguments in (["--help"], ["data", "check", "pairs.jsonl"]):
            times = []
            for _ in range(REPEATS):
                start = time.perf_counter()
                subprocess.run(
                    [Path(sys.executable).with_name("rlhf"), *arguments], cwd=folder, check=True, capture_output=True
                )
                times.append(time.perf_counter() - start)
            print(f"rlhf {' '.join(arguments)}: {statistics.median(times):.2f} s, the median of {REPEATS}")
