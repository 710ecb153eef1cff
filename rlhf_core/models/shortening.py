"""Texts that are too long: leaving them out, and shortening them where the user asks for that."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from rlhf_core.data.records import Prompt, as_messages
from rlhf_core.data.tools import TOOLS_ROLE
from rlhf_core.errors import InputError

MOST_LEFT_OUT = 0.2  # past this share, what is left is no longer the user's data
LONGER_REWARD = "Use a model that reads more, or have texts cut by its `max_length`."
LONGER_POLICY = "Use a model that reads more, or have old turns cut by `policy.max_prompt_tokens`."


def report_left_out(count: int, total: int, what: str, context: int, remedy: str, say: Callable[[str], None]) -> None:
    """Say that `count` of `total` do not fit a model's context. Raises InputError if that is much of the data."""
    problem = f"{count:,} of {total:,} {what} do not fit the {context:,} tokens that the model reads"
    if count > MOST_LEFT_OUT * total:
        raise InputError(f"{problem}. That is too many to leave out. {remedy}")
    if count:
        say(f"  {problem}, and are left out.")


def without_old_turns(prompt: Prompt, fits: Callable[[Prompt], bool]) -> Prompt:
    """The prompt with as many of its last turns as `fits`.

    The system message, the tools and the last turn always stay, so the result may still not fit.
    """
    if isinstance(prompt, str):
        return prompt
    preamble = 0
    while preamble < len(prompt) and prompt[preamble].role in ("system", TOOLS_ROLE):
        preamble += 1
    starts = [start for start in range(preamble + 1, len(prompt)) if prompt[start].role == "user"]
    versions = [prompt, *(prompt[:preamble] + prompt[start:] for start in starts)]
    first_fitting = bisect_left(versions, True, key=fits)
    return versions[min(first_fitting, len(versions) - 1)]


def without_middles(prompt: Prompt, fits: Callable[[Prompt], bool]) -> Prompt:
    """The prompt with the middle of its longest turns taken out, until it `fits` or has no text left."""
    longest = max(len(message.content) for message in as_messages(prompt))
    return _with_turns_up_to(prompt, largest_fitting(longest, lambda count: fits(_with_turns_up_to(prompt, count))))


def _with_turns_up_to(prompt: Prompt, characters: int) -> Prompt:
    if isinstance(prompt, str):
        return _ends(prompt, characters)
    # Half a tool's definition is none.
    kept = [message for message in prompt if message.role != TOOLS_ROLE or len(message.content) <= characters]
    return tuple(replace(message, content=_ends(message.content, characters)) for message in kept)


def _ends(text: str, characters: int) -> str:
    """The start and the end of a text, with this many characters in all."""
    if len(text) <= characters:
        return text
    start = characters // 2
    return text[:start] + text[len(text) - (characters - start) :]


def largest_fitting(most: int, fits: Callable[[int], bool]) -> int:
    """The largest count up to `most` that a binary search saw to fit, or 0."""
    if fits(most):
        return most
    return bisect_left(range(1, most), True, key=lambda count: not fits(count))
