"""The judge of `preferences.py` that is not bundled."""

import re

LIST_NUMBER = re.compile(r"^\W*(?:step )?\d+[.):]", re.MULTILINE | re.IGNORECASE)
FIGURE = re.compile(r"\d+(?:[.,/-]\d+)*")


def figures(prompts: list[str], responses: list[str]) -> list[int]:
    """A point for each different figure, such as an amount, a time or a year, up to four. List numbers are none."""
    return [min(4, len(set(FIGURE.findall(LIST_NUMBER.sub("", response))))) for response in responses]
