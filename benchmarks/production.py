"""What production's two ends cost.

python benchmarks/production.py front    # the time that `rlhf serve` adds to a reply of SmolLM2-135M-Instruct
python benchmarks/production.py traces   # time and peak memory of importing an experiment's rated traces
"""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import httpx
import psutil

from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.traces.outbox import RATING, LoggedFeedback, LoggedReply, Outbox
from rlhf_pipeline.flows.recipes import BUNDLED

RLHF = Path(sys.executable).with_name("rlhf")
QUESTIONS = BUNDLED["chat"].with_name("questions.txt").read_text().splitlines()
RECIPE = "{name: shop, policy: {model: HuggingFaceTB/SmolLM2-135M-Instruct}, preferences: {sources: ['mlflow:shop']}}"
PAIRS = 12


def time_the_front(folder: Path) -> None:
    """The same greedy request goes through the front and straight to its server, in turns, one at a time."""
    (folder / "recipe.yaml").write_text(RECIPE)
    command = [RLHF, "serve", folder / "recipe.yaml", "--port", "0", "--workspace", folder / "workspace"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as front, httpx.Client(timeout=600) as client:
        assert front.stderr is not None
        address = next(line for line in front.stderr if line.startswith("Serving")).split()[3].rstrip(".")
        server = psutil.Process(front.pid).children()[0].cmdline()
        ways = {address: "shop", f"http://127.0.0.1:{server[-1]}/v1": server[server.index("serve") + 1]}
        for tokens, stream in ((16, False), (64, False), (64, True)):
            seconds: dict[str, list[float]] = {url: [] for url in ways}
            for number, question in enumerate(QUESTIONS[:PAIRS]):
                for url in sorted(ways, reverse=bool(number % 2)):
                    body = {"model": ways[url], "messages": [{"role": "user", "content": question}]}
                    start = time.perf_counter()
                    client.post(
                        f"{url}/chat/completions", json=body | {"max_tokens": tokens, "stream": stream}
                    ).raise_for_status()
                    seconds[url].append(time.perf_counter() - start)
            through, straight = seconds.values()
            added = median(one - other for one, other in zip(through, straight, strict=True))
            print(f"{tokens} tokens, stream={stream}: {median(straight):.2f} s, and {added * 1000:.0f} ms more")
            print(f"  which is {added / median(straight):.1%}; of the total, {sum(through) / sum(straight) - 1:.1%}")
        front.terminate()


def write_traces(workspace: Workspace, count: int) -> None:
    """Each has a thumb, an address and about 450 characters. Thumbs go in by SQL: MLflow takes one at a time."""
    outbox = Outbox(workspace, "app")
    start = time.time_ns() - count * 10**8
    with outbox.transaction() as db:
        for number in range(count):
            question = f"{QUESTIONS[number % 1000]} I am user{number}@mail.test, with order A{number}."
            request = {"messages": [{"role": "user", "content": question}]}
            response = {
                "choices": [{"message": {"role": "assistant", "content": " ".join(QUESTIONS[number % 990 :][:6])}}]
            }
            moment = start + number * 10**8
            reply = LoggedReply(
                f"tr-{number + 1:032x}", request, response, None, f"s{number}", f"u{number}", {}, moment, moment
            )
            db.execute("INSERT INTO messages VALUES (NULL, ?, 'reply', ?)", (reply.trace_id, json.dumps(vars(reply))))
    outbox.add(LoggedFeedback(f"tr-{1:032x}", RATING, True, "default", None))
    outbox.deliver()
    with closing(sqlite3.connect(workspace.database)) as db, db:
        columns = [row[1] for row in db.execute("PRAGMA table_info(assessments)")]
        own = {"assessment_id": "'a-' || t.request_id", "trace_id": "t.request_id"}
        values = ", ".join(own.get(name, f"a.{name}") for name in columns)
        db.execute(
            f"INSERT INTO assessments SELECT {values} FROM assessments a, trace_info t ON t.request_id != a.trace_id"
        )


def time_imports(folder: Path) -> None:
    for count in (10_000, 100_000):
        server = Workspace(folder / f"server-{count}")
        server.prepare()
        write_traces(server, count)
        command = [RLHF, "data", "import", "mlflow:app", "--tracking-uri", server.database_uri, "--name", "app"]
        for reading in ("first", "again"):
            start = time.perf_counter()
            process = subprocess.Popen([*command, "--workspace", folder / f"workspace-{count}"])
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            assert status == 0
            print(
                f"{count:,} traces, {reading}: {seconds:.0f} s, peak {usage.ru_maxrss / 1e3:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        {"front": time_the_front, "traces": time_imports}[sys.argv[1]](Path(temporary))
