"""The judges of `preferences.py` that are not bundled."""

import re

LIST_NUMBER = re.compile(r"^\W*(?:step )?\d+[.):]", re.MULTILINE | re.IGNORECASE)
FIGURE = re.compile(r"\d+(?:[.,/-]\d+)*")
WELLBEING = re.compile(
    r"\b(health|safe|risk|harm|danger|care|protect|well-?being|stress|comfort|doctor|medic|injur|precaution)",
    re.IGNORECASE,
)


def figures(prompts: list[str], responses: list[str]) -> list[int]:
    """A point for each different figure, such as an amount, a time or a year, up to four. List numbers are none."""
    return [min(4, len(set(FIGURE.findall(LIST_NUMBER.sub("", response))))) for response in responses]


def wellbeing(prompts: list[str], responses: list[str]) -> list[int]:
    """A point for each different word on people's health or safety, up to three."""
    return [min(3, len({word.lower() for word in WELLBEING.findall(response)})) for response in responses]
