"""Shortening a prompt until it fits: first its oldest turns go, and then its oldest characters."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from rlhf_core.data.records import Prompt, as_messages
from rlhf_core.data.tools import TOOLS_ROLE


def shorten(prompt: Prompt, fits: Callable[[Prompt], bool]) -> Prompt:
    """The longest ending of the prompt that `fits`. If none does, the result has no text left."""
    candidates = with_fewer_turns(prompt)
    first_fitting = bisect_left(candidates, True, key=fits)
    if first_fitting < len(candidates):
        return candidates[first_fitting]
    last_turn = candidates[-1]
    characters = sum(len(message.content) for message in as_messages(last_turn))
    kept = largest_fitting(characters, lambda count: fits(last_characters(last_turn, count)))
    return last_characters(last_turn, kept)


def with_fewer_turns(prompt: Prompt) -> list[Prompt]:
    """The prompt, and then versions with ever fewer old turns. Each keeps the system's and tools' messages."""
    if isinstance(prompt, str):
        return [prompt]
    system = prompt[:1] if prompt[0].role == "system" else ()
    if len(prompt) > len(system) and prompt[len(system)].role == TOOLS_ROLE:
        system = prompt[: len(system) + 1]
    versions: list[Prompt] = [prompt]
    for start in range(len(system) + 1, len(prompt)):
        if prompt[start].role == "user":
            versions.append(system + prompt[start:])
    return versions


def last_characters(prompt: Prompt, count: int) -> Prompt:
    """The prompt with only the last `count` characters of its text. Turns stay, though they may be empty."""
    if isinstance(prompt, str):
        return _tail(prompt, count)
    kept = []
    for message in reversed(prompt):
        content = _tail(message.content, count)
        if message.role != TOOLS_ROLE or content == message.content:  # half a definition is none
            kept.append(replace(message, content=content))
        count -= len(content)
    return tuple(reversed(kept))


def _tail(text: str, count: int) -> str:
    return text[max(0, len(text) - count) :]


def largest_fitting(most: int, fits: Callable[[int], bool]) -> int:
    """The largest count up to `most` that a binary search saw to fit, or 0."""
    if fits(most):
        return most
    return bisect_left(range(1, most), True, key=lambda count: not fits(count))
