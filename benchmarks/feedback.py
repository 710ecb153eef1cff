"""Whether a chat model gets better from thumbs alone, and from three weighted rewards.

    python benchmarks/feedback.py thumbs FOLDER   # or thumbs-kto, or sum

The questions are the chat recipe's. No person gives the thumbs: an answer gets one up if it has a list item.
"""

import csv
import json
import sys
import time
from pathlib import Path
from typing import Any

import yaml

import rlhf_core as rlhf
from rlhf_core.plugins import load_plugin
from rlhf_pipeline import flows
from rlhf_pipeline.flows.recipes import BUNDLED

POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUESTIONS = BUNDLED["chat"].with_name("questions.txt")
LIST_ITEMS = {"kind": "function", "function": f"{BUNDLED['chat'].with_name('chat_judge.py')}:score"}
MAX_NEW_TOKENS = 48
THREE_REWARDS = {
    "kind": "sum",
    "parts": {
        "lists": {"weight": 1, "judge": LIST_ITEMS},
        "tone": {
            "weight": 0.1,
            "judge": {"kind": "model", "model": SENTIMENT, "label": "POSITIVE", "format": "response"},
        },
        "addresses_the_user": {"weight": 0.5, "judge": {"kind": "regex", "pattern": r"(?i)\byour?\b"}},
    },
}
FROM_THUMBS = {"preferences": {"sources": ["thumbs.csv"]}}
SECTIONS: dict[str, dict[str, Any]] = {
    "thumbs": FROM_THUMBS | {"reward": {"model": "sentence-transformers/all-MiniLM-L6-v2"}},
    "thumbs-kto": FROM_THUMBS | {"optimize": {"algorithm": "kto", "steps": 20}, "gold": {"every": 10}},
    "sum": {
        "prompts": {"source": str(QUESTIONS)},
        "reward": {"judge": THREE_REWARDS},
        "gold": {"judge": THREE_REWARDS},
    },
}


def write_thumbs(path: Path) -> None:
    """One answer to each question, so that no two thumbs make a pair."""
    questions = QUESTIONS.read_text().splitlines()
    answers = rlhf.load_policy(POLICY).generate(questions, max_new_tokens=MAX_NEW_TOKENS, temperature=1.0)
    scores = load_plugin(LIST_ITEMS["function"]).value(questions, answers)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["prompt", "response", "thumbs"])
        writer.writerows(zip(questions, answers, ["up" if score > 0 else "down" for score in scores], strict=True))


def write_recipe(name: str, folder: Path) -> Path:
    recipe: dict[str, Any] = {
        "name": name,
        "policy": {"model": POLICY, "serving": {"max_new_tokens": 320}},
        "optimize": {"steps": 14, "max_new_tokens": MAX_NEW_TOKENS},
        "gold": {"judge": LIST_ITEMS, "every": 14, "prompts": 64, "validation_prompts": 16},
    }
    for section, keys in SECTIONS[name].items():
        recipe[section] = recipe.get(section, {}) | keys
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(recipe))
    return path


def main(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if "preferences" in SECTIONS[name] and not (folder / "thumbs.csv").exists():
        write_thumbs(folder / "thumbs.csv")
    start = time.monotonic()
    (result,) = flows.run(write_recipe(name, folder), workspace=folder / "workspace")["rounds"]
    minutes = (time.monotonic() - start) / 60

    steps = flows.Project(name, folder / "workspace").metrics().filter(like="proxy/parts/").dropna(how="all")
    parts = {part: [steps[part].head(3).mean(), steps[part].tail(3).mean()] for part in steps}
    shown = ("outcome", "win_rate", "win_rate_interval", "test_prompts", "kl", "reward_accuracy", "reward_weaknesses")
    print(json.dumps({key: result[key] for key in shown} | {"minutes": minutes, "parts": parts}, indent=1))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve())
