"""The whole circle with production, on SmolLM2-135M-Instruct: `make circle`.

Users ask through OpenAI's client, and a scripted rater gives a thumb up to a reply of one whole sentence, and else a
thumb down. A scheduled round learns from those traces alone. The endpoint then switches, and new questions are rated.
"""

import json
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.flows.recipes import BUNDLED
from tests.operations.front import front
from tests.operations.stack import serving
from tests.servers import PROGRAMS, eventually

CLIENTS = 32
ASKED_BEFORE = 800  # of 1,000 questions
RECIPE = {
    "name": "shop",
    "policy": {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "system": "You are a helpful AI assistant. Answer in one or two short sentences.",
        "serving": {"temperature": 0.7, "max_new_tokens": 160},
    },
    "preferences": {"sources": ["mlflow:shop"]},
    # One sentence is nearly always the shorter reply, so the reward cannot be asked to know it apart from length.
    "reward": {"model": "sentence-transformers/all-MiniLM-L6-v2", "gate": {"length_balanced": False}},
    "optimize": {"steps": 14, "max_new_tokens": 80},
    "gold": {"every": 7, "prompts": 96, "validation_prompts": 32},
    "schedule": {"every": 20},
}
BATCHING = "--continuous-batching --cb-num-blocks 64 --cb-max-batch-tokens 512"


def is_one_sentence(reply):
    return len(re.findall(r"[.!?]+[\"')]*(?:\s|$)", reply)) == 1 and len(reply.split()) >= 5


def use(server, questions, likes):
    """Each question is one user's session, and gets a thumb. Returns the replies."""

    def session(question):
        reply = server.ask(question, user=f"user-{questions.index(question)}")
        server.rate(reply.id, rating=likes(reply.choices[0].message.content))
        return reply

    with ThreadPoolExecutor(CLIENTS) as clients:
        return list(clients.map(session, questions))


def play_circle(folder, recipe, before, after, likes, *options):
    """Returns what `rlhf live` shows at the end, the round, and the replies to the questions `after` it."""
    path = folder / "recipe.yaml"
    path.write_text(yaml.safe_dump(recipe))
    with front(folder / "workspace", path, *options) as server:
        use(server, before, likes)
        with serving(folder, path, "--prefect-port", "0", "--mlflow-port", "0") as stack:
            deployment = f"rlhf-round/{recipe['name']}"
            (first,) = eventually(lambda: [run for run in stack.runs(deployment) if run.name.endswith("round 1")])
            stack.prefect.pause_deployment(first.deployment_id)  # later runs would take a core, only to be skipped
            eventually(lambda: stack.prefect.read_flow_run(first.id).state.is_final(), 3600)
            first = stack.prefect.read_flow_run(first.id)
            assert "auto-scheduled" in first.tags and first.state_name == "Promoted", first.state.message
        (played,) = Ledger(stack.workspace, recipe["name"]).rounds()
        eventually(lambda: server.lineup[0] == played.policy)
        replies = use(server, after, likes)
        server.stop()
    command = [PROGRAMS / "rlhf", "live", recipe["name"], "--json", "--workspace", folder / "workspace"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout), played, replies


def main(folder):
    questions = BUNDLED["chat"].with_name("questions.txt").read_text().splitlines()
    random.Random(0).shuffle(questions)
    print(f"Its workspace and its logs are in {folder}.", flush=True)
    start = time.monotonic()
    live, played, replies = play_circle(
        folder,
        RECIPE,
        questions[:ASKED_BEFORE],
        questions[ASKED_BEFORE:],
        is_one_sentence,
        "--server-options",
        BATCHING,
    )
    print(f"Round 1 promoted {played.policy}. {played.reason}")
    for question, reply in zip(questions[ASKED_BEFORE:], replies[:8], strict=False):
        print(f"\n{question}\n{reply.choices[0].message.content}")
    print(json.dumps(live["versions"], indent=1), f"\n{(time.monotonic() - start) / 60:.0f} minutes")
    original, promoted = live["versions"]
    assert promoted["good"] > original["good"], "the live ratings did not rise"


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp(prefix="circle-")).resolve())
