"""Tables, lines and numbers, formatted for the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlhf_core.runtime.console import printable


def print_table(console: Console, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print rows under column headings. A cell that is None is shown as a dash."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        table.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        cells = ["-" if cell is None else printable(str(cell)) for cell in row]
        # Rich would read square brackets in a plain string as markup.
        table.add_row(*map(Text, cells))
    console.print(table)


def print_line(console: Console, text: str = "") -> None:
    """Print text with no line breaks added, so that paths and commands in it can be copied."""
    console.print(printable(text), soft_wrap=True)


def percent(rate: float | None) -> str | None:
    """Format 0.625 as "62.5%". None stays None."""
    if rate is None:
        return None
    return f"{rate:.1%}"


def percent_with_interval(rate: float | None, interval: Sequence[float] | None) -> str | None:
    """Format a rate and its confidence interval as "62.5% (55% to 70%)". Return None if either is missing."""
    if rate is None or not interval:
        return None
    low, high = interval
    return f"{rate:.1%} ({low:.0%} to {high:.0%})"


def excerpt(text: str, limit: int = 300) -> str:
    """Return the text on one line, cut after `limit` characters."""
    text = " ".join(text.split())
    if len(text) <= limit:
        return text
    return f"{text[:limit]}…"
