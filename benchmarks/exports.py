"""How exported models answer people's real questions, run greedily by plain transformers.

    python benchmarks/exports.py PATH/hh_helpful/pairs.jsonl answers.json MODEL [MODEL ...] [--questions 40]

The questions are the file's first user turns, in its order. Read the answers too: the counts cannot show nonsense.
"""

import argparse
import json
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.records import as_messages
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.generation.loops import loops

QUESTIONS = 40  # by default, and in one batch
NEW_TOKENS = 320


def first_turns(pairs: str) -> list[str]:
    comparisons = read_preferences(PreferenceSource(source=pairs)).records
    return list(dict.fromkeys(as_messages(comparison.prompt)[0].content for comparison in comparisons))


def answer(name: str, questions: list[str]) -> list[dict[str, object]]:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    written = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)[:, inputs["input_ids"].shape[1] :]

    rows = []
    for question, tokens in zip(questions, written.tolist(), strict=True):
        ends = tokenizer.eos_token_id in tokens
        if ends:
            tokens = tokens[: tokens.index(tokenizer.eos_token_id)]
        rows.append({"question": question, "answer": tokenizer.decode(tokens), "loops": loops(tokens), "ends": ends})
    return rows


def main(pairs: str, output: str, models: list[str], count: int) -> None:
    questions = first_turns(pairs)[:count]
    batches = [questions[start : start + QUESTIONS] for start in range(0, len(questions), QUESTIONS)]
    answers = {}
    for name in models:
        answers[name] = [row for batch in batches for row in answer(name, batch)]
        counts = {key: sum(row[key] is True for row in answers[name]) for key in ("loops", "ends")}
        print(name, counts, f"of {len(questions)}")
    Path(output).write_text(json.dumps(answers, indent=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs")
    parser.add_argument("output")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--questions", dest="count", type=int, default=QUESTIONS)
    main(**vars(parser.parse_args()))
