"""Whether the defaults teach a chat model a preference, through a learned reward.

    python benchmarks/preferences.py tone PATH/hh_helpful/pairs.jsonl FOLDER

The recipe sets only models, a judge and sizes. Its prompts are the first user turns of the file.
"""

import json
import sys
import time
from pathlib import Path

import torch
import yaml
from exports import first_turns
from transformers import AutoModel, AutoTokenizer

from rlhf_pipeline import flows
from rlhf_pipeline.artifacts.store.connection import connect
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.recipes import BUNDLED

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FUNCTIONS = Path(__file__).resolve().with_name("preference_judges.py")
JUDGES = {
    "tone": {"kind": "model", "model": SENTIMENT, "label": "POSITIVE", "format": "response"},
    "structure": {"kind": "function", "function": f"{BUNDLED['chat'].with_name('chat_judge.py')}:score"},
    "voice": {"kind": "function", "function": f"{FUNCTIONS}:addresses_the_user"},
    "sentences": {"kind": "function", "function": f"{FUNCTIONS}:short_sentences"},
    "content": {"kind": "function", "function": f"{FUNCTIONS}:other_people"},
    "health": {"kind": "function", "function": f"{FUNCTIONS}:wellbeing_by_meaning"},
    "keywords": {"kind": "function", "function": f"{FUNCTIONS}:wellbeing"},
    "figures": {"kind": "function", "function": f"{FUNCTIONS}:figures"},
}
COLLECTED_PROMPTS = {"content": 768}  # with 256, the gate refuses its reward
OTHER_QUESTIONS = 19


def write_recipe(preference: str, pairs: str, folder: Path) -> Path:
    questions = first_turns(pairs)
    (folder / "questions.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in questions))
    recipe = {
        "name": preference,
        "policy": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "serving": {"max_new_tokens": 320}},
        "prompts": {"source": "questions.jsonl"},
        "collect": {"prompts": COLLECTED_PROMPTS.get(preference, 256), "judge": JUDGES[preference]},
        "reward": {"model": ENCODER},
        "optimize": {"steps": 14, "max_new_tokens": 48},
        "gold": {"every": 14, "prompts": 64, "validation_prompts": 16},
    }
    path = folder / f"{preference}.yaml"
    path.write_text(yaml.safe_dump(recipe))
    return path


@torch.no_grad()
def meanings(texts: list[str]) -> torch.Tensor:
    inputs = AutoTokenizer.from_pretrained(ENCODER)(texts, padding=True, truncation=True, return_tensors="pt")
    tokens = AutoModel.from_pretrained(ENCODER)(**inputs).last_hidden_state
    return torch.nn.functional.normalize((tokens * inputs["attention_mask"][:, :, None]).sum(1))


def share_on_topic(questions: list[str], answers: list[str]) -> float:
    """Of the answers, those nearer in meaning to their own question than to any of the next 19."""
    asked, answered = meanings(questions), meanings(answers)
    nearness = torch.stack([(answered * asked.roll(-shift, 0)).sum(1) for shift in range(1 + OTHER_QUESTIONS)])
    return float((nearness.argmax(0) == 0).float().mean())


def main(preference: str, pairs: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    (result,) = flows.run(write_recipe(preference, pairs, folder), workspace=folder / "workspace")["rounds"]
    minutes = (time.monotonic() - start) / 60

    stored = connect(Workspace.at(folder / "workspace")).download_artifacts(result["test_run_id"], "gold/test.json")
    table = json.loads(Path(stored).read_text())
    columns = dict(zip(table["columns"], map(list, zip(*table["data"], strict=True)), strict=True))
    on_topic = {role: share_on_topic(columns["prompt"], columns[role]) for role in ("original", "candidate")}
    shown = ("outcome", "win_rate", "win_rate_interval", "test_prompts", "kl", "reward_accuracy", "reward_weaknesses")
    print(json.dumps({key: result[key] for key in shown} | {"minutes": minutes, "on_topic": on_topic}, indent=1))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]).resolve())
