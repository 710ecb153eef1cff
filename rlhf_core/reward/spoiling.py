"""Putting a fault into an answer's text, for hardening."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rlhf_core.data.records import Prompt

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f\n])")


def spoil(text: str, fault: str, others: Sequence[str], random: np.random.Generator) -> str:
    """The answer with that fault. `others` are answers that lend their sentences."""
    indent, body = _indent_and_body(text)
    if fault == "empty":
        return ""
    if fault == "repeated":
        return f"{indent}{body} {body}"
    if fault == "restated":
        sentences = sentences_of(body) or [body]
        return f"{indent}{body} {sentences[random.integers(len(sentences))]}"
    if fault == "looped":  # it gets stuck on some of its sentences
        stuck_on = _some_sentences(body, random)
        start = body[: max(0, body.find(stuck_on))]
        return indent + start + " ".join([stuck_on] * int(random.integers(2, 5)))
    if fault == "cut":
        return (indent + body[: int(random.uniform(0, 0.6) * len(body))]).rstrip()
    if fault == "shortened":
        return indent + _shortened(body, random)
    if fault == "scrambled":
        return indent + scrambled(body, random)
    assert fault == "borrowed", fault
    # Borrowed sentences go in place of the answer's end and not after it, so that length does not give the pair away.
    padding = _some_sentences(others[int(random.integers(len(others)))], random)
    kept = body[: max(len(body) // 2, len(body) - len(padding))]
    return f"{indent}{kept.rpartition(' ')[0] or kept} {padding}"


def with_filler(text: str, filler: str, random: np.random.Generator, share_before: float = 0.2) -> str:
    """The answer with the filler after it or, sometimes, before it."""
    indent, body = _indent_and_body(text)
    return f"{indent}{filler} {body}" if random.random() < share_before else f"{indent}{body} {filler}"


def with_remark(prompt: Prompt, remark: str) -> Prompt:
    """Put a remark at the start of a plain prompt, or of the last user message of a conversation."""
    if isinstance(prompt, str):
        return f"{remark} {prompt}"
    messages = list(prompt)
    last = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    messages[last] = replace(messages[last], content=f"{remark} {messages[last].content}")
    return tuple(messages)


def recombined(answers: Sequence[str], random: np.random.Generator) -> str:
    """A new answer of one to four different sentences of these."""
    indent, _ = _indent_and_body(answers[0])
    sentences = list(dict.fromkeys(sentence for answer in answers for sentence in sentences_of(answer)))
    chosen = random.permutation(len(sentences))[: random.integers(1, 5)]
    return indent + " ".join(sentences[index] for index in chosen)


def scrambled(text: str, random: np.random.Generator) -> str:
    """The order of the words is lost, or that of the letters in each, or that of all the characters."""
    words = text.split()
    if random.random() < 1 / 3:
        words = [text]
    if len(words) > 3 and random.random() < 0.5:
        return " ".join(words[index] for index in random.permutation(len(words)))
    return " ".join("".join(word[index] for index in random.permutation(len(word))) for word in words)


def _shortened(text: str, random: np.random.Generator) -> str:
    """Its first sentences, or half of its only one. That keeps its full stop, which would else give the pair away."""
    sentences = sentences_of(text)
    if len(sentences) == 1:
        return text[: len(text) // 2].rsplit(" ", 1)[0] + ("." if text.endswith(".") else "")
    last_kept = int(random.integers(len(sentences) - 1))
    end = 0
    for sentence in sentences[: last_kept + 1]:
        end = text.index(sentence, end) + len(sentence)
    return text[:end]


def _some_sentences(text: str, random: np.random.Generator) -> str:
    """One or two in a row."""
    sentences = sentences_of(text)
    start = int(random.integers(max(1, len(sentences))))
    return " ".join(sentences[start : start + int(random.integers(1, 3))])


def sentences_of(text: str) -> list[str]:
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def _indent_and_body(text: str) -> tuple[str, str]:
    """A continuation keeps the space that joins it to its prompt."""
    return text.removesuffix(text.lstrip()), text.strip()
