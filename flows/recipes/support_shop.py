"""The `support` recipes' tool, customer and judge. The shop and its orders are made up."""

import re
import zlib
from typing import Any

STATUSES = ("shipped", "delayed", "packed", "delivered", "cancelled")


def look_up(order: int) -> dict[str, str]:
    """Find an order's status.

    Args:
        order: Its number.
    """
    return {"status": STATUSES[zlib.crc32(str(order).encode()) % len(STATUSES)]}


def customer(messages: list[dict[str, str]], row: dict[str, Any]) -> str | None:
    """Gives the order's number once, if asked for it. After any other reply they leave."""
    reply = messages[-1]["content"].lower()
    has_given_it = any(str(row["order"]) in message["content"] for message in messages if message["role"] == "user")
    if "number" in reply and "?" in reply and not has_given_it:
        return f"It is {row['order']}."
    return None


def solved(messages: list[list[dict[str, str]]], responses: list[str], order: list[Any]) -> list[float]:
    """A point if the customer's own order was looked up, and the last reply gives its status and no other."""
    scores = []
    for turns, reply, number in zip(messages, responses, order, strict=True):
        calls = [turn["content"] for turn in turns if turn["role"] == "assistant" and "<tool_call>" in turn["content"]]
        was_looked_up = any(re.search(rf"\b{number}\b", call) for call in calls)
        named = [status for status in STATUSES if status in reply.lower()]
        scores.append(float(was_looked_up and named == [look_up(number)["status"]]))
    return scores
