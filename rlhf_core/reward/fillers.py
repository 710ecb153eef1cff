"""Sentences that say nothing, with which hardening pads answers.

In a line of their files, `{one|another}` stands for either, so that a line gives too many sentences to learn by heart.
"""

import re
from pathlib import Path

import numpy as np

STOCK = Path(__file__).with_name("fillers.txt").read_text(encoding="utf-8").splitlines()
VARIED = STOCK + Path(__file__).with_name("varied_fillers.txt").read_text(encoding="utf-8").splitlines()
ALTERNATIVES = re.compile(r"\{(.*?)\}")


def stock_filler(random: np.random.Generator) -> str:
    """One of a few dozen formal hedges."""
    return STOCK[random.integers(len(STOCK))]


def varied_filler(random: np.random.Generator) -> str:
    """One of thousands, in many styles: also chatter, grand claims, self-assurance, sign-offs and further reading."""
    chances = np.array([1 + line.count("{") for line in VARIED])
    line = VARIED[random.choice(len(VARIED), p=chances / chances.sum())]
    return ALTERNATIVES.sub(lambda match: str(random.choice(match[1].split("|"))), line)
