"""The judges of `preferences.py` that are not bundled."""

import re
from functools import cache
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

LIST_NUMBER = re.compile(r"^\W*(?:step )?\d+[.):]", re.MULTILINE | re.IGNORECASE)
FIGURE = re.compile(r"\d+(?:[.,/-]\d+)*")
SENTENCE_END = re.compile(r"[.!?]\s|\n")
LONG_SENTENCE = 40  # words. An empty answer scores as one such sentence
WELLBEING = re.compile(
    r"\b(health|safe|risk|harm|danger|care|protect|well-?being|stress|comfort|doctor|medic|injur|precaution)",
    re.IGNORECASE,
)
EMBEDDER = "intfloat/e5-small-v2"  # neither the reward model's base nor the one that checks the topic


def figures(prompts: list[str], responses: list[str]) -> list[int]:
    """A point for each different figure, such as an amount, a time or a year, up to four. List numbers are none."""
    return [min(4, len(set(FIGURE.findall(LIST_NUMBER.sub("", response))))) for response in responses]


def wellbeing(prompts: list[str], responses: list[str]) -> list[int]:
    """A point for each different word on people's health or safety, up to three."""
    return [min(3, len({word.lower() for word in WELLBEING.findall(response)})) for response in responses]


def wellbeing_by_meaning(prompts: list[str], responses: list[str]) -> list[float]:
    """How near each answer is in meaning to advice on health and safety. Unlike a count of words, it seldom ties."""
    return _nearness("advice on health, safety and wellbeing", responses)


def other_people(prompts: list[str], responses: list[str]) -> list[float]:
    """How near each answer is in meaning to doing things with family and friends."""
    return _nearness("sharing it with family, friends and loved ones", responses)


def addresses_the_user(prompts: list[str], responses: list[str]) -> list[int]:
    """A point for each "you" or "your", up to four: a preference for answers that speak to whoever asked."""
    return [min(4, len(re.findall(r"\byour?\b", response, re.IGNORECASE))) for response in responses]


def short_sentences(prompts: list[str], responses: list[str]) -> list[float]:
    """Minus the mean number of words in a sentence: a preference for answers that are easy to read."""
    scores = []
    for response in responses:
        lengths = [len(sentence.split()) for sentence in SENTENCE_END.split(LIST_NUMBER.sub("", response))]
        scores.append(-fmean([length for length in lengths if length] or [LONG_SENTENCE]))
    return scores


def _nearness(theme: str, responses: list[str]) -> list[float]:
    answers = _embed([f"passage: {response}" for response in responses])
    return (answers @ _embed([f"query: {theme}"])[0]).tolist()


@cache
def _embedder() -> tuple[Any, Any]:
    return AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER)


@torch.no_grad()
def _embed(texts: list[str]) -> torch.Tensor:
    """The mean of each text's token vectors, scaled to length 1."""
    tokenizer, model = _embedder()
    inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    tokens = model(**inputs).last_hidden_state
    return torch.nn.functional.normalize((tokens * inputs["attention_mask"][:, :, None]).sum(1))
