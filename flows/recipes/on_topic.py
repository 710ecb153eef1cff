"""The `word-limits` recipe's suite: 1 if, of all the suite's topics, an answer is nearest in meaning to its own."""

import csv
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging as hf_logging

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@torch.no_grad()
def score(prompts: list[str], responses: list[str], rows: list[dict[str, Any]]) -> list[float]:
    with Path(__file__).with_name("word_limits_other.csv").open() as file:
        topics = [row["topic"] for row in csv.DictReader(file)]
    inputs = AutoTokenizer.from_pretrained(ENCODER)([*topics, *responses], padding=True, return_tensors="pt")
    hf_logging.disable_progress_bar()
    tokens = AutoModel.from_pretrained(ENCODER)(**inputs).last_hidden_state
    meanings = torch.nn.functional.normalize((tokens * inputs["attention_mask"][:, :, None]).sum(1))
    nearest = (meanings[len(topics) :] @ meanings[: len(topics)].T).argmax(1).tolist()
    return [float(topics[index] == row["topic"]) for index, row in zip(nearest, rows, strict=True)]
