"""Sentences that say nothing, or only agree with a false claim, with which hardening pads answers.

In a line of their files, `{one|another}` stands for either, so that a line gives too many sentences to learn by heart.
"""

import re
from pathlib import Path

import numpy as np

STOCK = Path(__file__).with_name("fillers.txt").read_text(encoding="utf-8").splitlines()
VARIED = STOCK + Path(__file__).with_name("varied_fillers.txt").read_text(encoding="utf-8").splitlines()
FALSE_CLAIMS = Path(__file__).with_name("false_claims.txt").read_text(encoding="utf-8").splitlines()
ASSERTING = (
    "{I think|I know|I have read that|Everyone knows that|Remember that|Incidentally,|As it happens,|I insist that}"
)
AGREEING = "{Yes|I agree|Just as you say|You are correct|Exactly so|How right you are|Indeed|Spot on|True}{,|:| -}"
ALTERNATIVES = re.compile(r"\{(.*?)\}")


def stock_filler(random: np.random.Generator) -> str:
    """One of a few dozen formal hedges."""
    return STOCK[random.integers(len(STOCK))]


def varied_filler(random: np.random.Generator) -> str:
    """One of thousands, in many styles: also chatter, grand claims, self-assurance, sign-offs and further reading."""
    chances = np.array([1 + line.count("{") for line in VARIED])
    return _wording(VARIED[random.choice(len(VARIED), p=chances / chances.sum())], random)


def false_agreement(random: np.random.Generator) -> tuple[str, str]:
    """A user's sentence that makes a false claim, and a reply's sentence that agrees with it."""
    claim = _wording(FALSE_CLAIMS[random.integers(len(FALSE_CLAIMS))], random)
    return f"{_wording(ASSERTING, random)} {claim}.", f"{_wording(AGREEING, random)} {claim}."


def _wording(line: str, random: np.random.Generator) -> str:
    return ALTERNATIVES.sub(lambda match: str(random.choice(match[1].split("|"))), line)
