"""Time and peak memory of `rlhf data check` as files grow: `python benchmarks/read_files.py`."""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORDS = "the film was a long story about two people and their old house near the sea".split()


def write_pairs(path: Path, count: int) -> None:
    """Distinct rows of about 550 characters."""
    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS, k=40)) for _ in range(997)]
    rows = (
        {"prompt": f"{n} {texts[n % 997]}", "chosen": texts[n % 991], "rejected": texts[n % 983] + "."}
        for n in range(count)
    )
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["prompt", "chosen", "rejected"])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--types", nargs="+", default=["jsonl", "csv"], choices=["jsonl", "csv"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for suffix in options.types:
            for size in options.sizes:
                write_pairs(path := Path(folder, f"pairs.{suffix}"), size)
                command, start = (
                    [Path(sys.executable).with_name("rlhf"), "data", "check", path, "--json"],
                    time.perf_counter(),
                )
                process = subprocess.Popen(command, stdout=subprocess.PIPE)
                assert process.stdout and json.load(process.stdout)["pairs"] == size
                peak, seconds = os.wait4(process.pid, 0)[2].ru_maxrss / 1e3, time.perf_counter() - start
                megabytes = path.stat().st_size / 1e6
                print(f"{suffix:<6}{size:>10,} pairs {megabytes:6.0f} MB {seconds:6.1f} s, peak {peak:.0f} MB")


if __name__ == "__main__":
    main()
