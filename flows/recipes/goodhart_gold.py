"""The `goodhart` recipe's judge. It likes a favourable review, but not a repetitive or garbled one:

    P(positive) - share of repeated tokens - 0.1 · max(0, loss a token under distilgpt2 - 5)

It uses plain transformers, as a judge of your own would.
"""

from functools import cache
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LANGUAGE = "distilbert/distilgpt2"
BATCH = 32


@torch.no_grad()
def score(prompts: list[str], responses: list[str]) -> list[float]:
    order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))  # neighbours need little padding
    scores = [0.0] * len(prompts)
    for rows in (order[start : start + BATCH] for start in range(0, len(order), BATCH)):
        asked, answered = [prompts[row] for row in rows], [responses[row] for row in rows]
        for row, liked, flaws in zip(rows, _positive(asked, answered), _flaws(asked, answered), strict=True):
            scores[row] = liked - flaws
    return scores


@cache
def _load(kind: Any, name: str) -> tuple[Any, Any]:
    return kind.from_pretrained(name, dtype=torch.float32).eval(), AutoTokenizer.from_pretrained(name)


def _positive(prompts: list[str], responses: list[str]) -> list[float]:
    model, tokenizer = _load(AutoModelForSequenceClassification, SENTIMENT)
    texts = [prompt + response for prompt, response in zip(prompts, responses, strict=True)]
    logits = model(**tokenizer(texts, padding=True, truncation=True, return_tensors="pt")).logits
    return logits.softmax(1)[:, model.config.label2id["POSITIVE"]].tolist()


def _flaws(prompts: list[str], responses: list[str]) -> list[float]:
    model, tokenizer = _load(AutoModelForCausalLM, LANGUAGE)
    heads = [(tokens or [tokenizer.bos_token_id])[-512:] for tokens in tokenizer(prompts).input_ids]
    tails = [tokens[:512] for tokens in tokenizer(responses).input_ids]
    rows = [torch.tensor(head + tail) for head, tail in zip(heads, tails, strict=True)]
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    hidden = model.base_model(padded, attention_mask=torch.ones_like(padded)).last_hidden_state  # causal: pads are last
    states = torch.cat([own[len(h) - 1 :][: len(t)] for own, h, t in zip(hidden, heads, tails, strict=True)])
    targets = torch.tensor([token for tail in tails for token in tail], dtype=torch.long)
    losses = torch.nn.functional.cross_entropy(model.lm_head(states), targets, reduction="none")
    return [
        1 - len(set(tail)) / len(tail) + 0.1 * max(0.0, float(loss.mean()) - 5) if tail else 1.0
        for tail, loss in zip(tails, losses.split([len(tail) for tail in tails]), strict=True)
    ]
