"""Giving a prompt a system prompt, and taking it away."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from rlhf_core.data.layouts.conversations import with_system_message
from rlhf_core.data.records import Prompt, PromptRow, as_messages

R = TypeVar("R", bound=PromptRow)


def with_default_system(prompt: Prompt, system: str | None) -> Prompt:
    """The prompt with this system prompt, unless it has one of its own."""
    return with_system_message(prompt, system) if system else prompt


def rows_with_default_system(rows: Iterable[R], system: str | None) -> list[R]:
    return [replace(row, prompt=with_default_system(row.prompt, system)) for row in rows]


def without_system(prompt: Prompt, only: str | None = None) -> Prompt:
    """The prompt without any system prompt or, with `only`, without that one. A lone question becomes a text again."""
    messages = as_messages(prompt)
    kept = tuple(one for one in messages if not (one.role == "system" and only in (None, one.content)))
    return kept[0].content if len(kept) == 1 and kept[0].role == "user" else kept


def rows_with_other_default(rows: Iterable[R], old: str | None, new: str | None) -> list[R]:
    """Rows that were given the default system prompt `old`, as they would be with `new`."""
    if old and old != new:
        rows = [replace(row, prompt=without_system(row.prompt, only=old)) for row in rows]
    return rows_with_default_system(rows, new)


def with_other_system(prompt: Prompt, system: str) -> Prompt:
    """The prompt with this system prompt in place of any that it has."""
    return with_default_system(without_system(prompt), system)
