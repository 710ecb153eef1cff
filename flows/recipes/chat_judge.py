"""The `chat` recipe's judge. It stands in for people who would rather have the steps than a preamble."""

import re

LIST_ITEM = re.compile(r"^\s*(?:\d+[.)]|[-*\u2022])\s+\S", re.MULTILINE)


def score(prompts: list[str], responses: list[str]) -> list[int]:
    """A point for each item of a numbered or bulleted list, up to four."""
    return [min(4, len(LIST_ITEM.findall(response))) for response in responses]
