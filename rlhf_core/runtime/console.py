"""Shows messages and progress: on standard error or, in a notebook, in the cell's output."""

import html
import logging
import re
import time
from datetime import timedelta
from functools import cache
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from rlhf_core.credentials import hide_secrets
from rlhf_core.runtime.reporter import Reporter

SECONDS_BETWEEN_LINES = 15  # of progress, where a bar cannot be drawn
SECONDS_BETWEEN_NOTEBOOK_UPDATES = 0.2  # Jupyter drops the output of a kernel that sends too much
# Every message also goes to this logger. It has no parent, so it is silent until it is given a handler.
LOG = logging.Logger("rlhf")
LOG.addHandler(logging.NullHandler())
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Return text with its control characters spelled out, so that a model's answer cannot drive the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


@cache
def say_once(text: str) -> None:
    """Like `say`, for a remark that would otherwise come each time that a model is loaded."""
    say(text)


def in_words(seconds: float) -> str:
    """Return a rough duration, such as `12 min`."""
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    if seconds < 90 * 60:
        return f"{round(seconds / 60)} min"
    return f"{seconds / 3600:.1f} h"


def plain_console(*, stderr: bool) -> Console:
    """Return a rich console that prints text as it is, with no markup, highlighting or emoji codes."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    return console


def say(message: str) -> None:
    """Show the user a message, and pass it to `LOG`."""
    text = printable(hide_secrets(message))
    _print(plain_console(stderr=True), text)
    LOG.info(text.strip("\n"))


def _print(console: Console, text: str) -> None:
    if console.is_jupyter:
        # rich would make each line an HTML block of its own, and notebooks colour standard error as a fault.
        print(text, flush=True)
    else:
        console.print(text, soft_wrap=True)


class ConsoleReporter(Reporter):
    """Prints messages and progress: a live bar on a terminal or in a notebook, and in a log a line now and then."""

    def __init__(self) -> None:
        self._console = plain_console(stderr=True)
        self._terminal_bar: Progress | None = None
        self._notebook_bar = _NotebookBar()
        # The work whose progress is being shown, and where it stood when it was first reported.
        self._label = ""
        self._done_at_start = 0
        self._started_at = 0.0
        self._printed_at = 0.0

    def say(self, message: str) -> None:
        text = printable(hide_secrets(message))
        self._notebook_bar.move_below_next_output()
        _print(self._console, text)
        LOG.info(text)

    def progress(self, label: str, done: int, total: int, detail: str = "") -> None:
        now = time.monotonic()
        if label != self._label:
            self.close()
            self._label = label
            self._done_at_start = done
            self._started_at = now
            self._printed_at = now
        status = self._status(done, total, detail, now)
        self.progressed(label, done / max(1, total), status)
        if done >= total:
            self.close()
        elif self._console.is_jupyter:
            self._notebook_bar.draw(label, done, total, status)
        elif self._console.is_terminal:
            self._draw_on_terminal(label, done, total, status)
        elif now - self._printed_at >= SECONDS_BETWEEN_LINES:
            self._printed_at = now
            self.say(f"  {label} {status}")

    def progressed(self, label: str, share: float, status: str) -> None:
        """Do nothing. A subclass overrides this to show each report of progress somewhere else too."""

    def close(self) -> None:
        """Remove the progress bar, if one is showing."""
        if self._terminal_bar is not None:
            self._terminal_bar.stop()
        self._terminal_bar = None
        self._notebook_bar.clear()
        self._label = ""

    def _status(self, done: int, total: int, detail: str, now: float) -> str:
        """Return a text such as `30/100, 0:01:10 left  loss 0.52`."""
        status = f"{done}/{total}"
        if done > self._done_at_start:
            seconds_per_item = (now - self._started_at) / (done - self._done_at_start)
            seconds_left = round(seconds_per_item * (total - done))
            status += f", {timedelta(seconds=seconds_left)} left"
        return f"{status}  {detail}".rstrip()

    def _draw_on_terminal(self, label: str, done: int, total: int, status: str) -> None:
        if self._terminal_bar is None:
            columns = (TextColumn(f"  {label}"), BarColumn(20), TextColumn("{task.description}", markup=False))
            self._terminal_bar = Progress(*columns, console=self._console, transient=True)
            self._terminal_bar.add_task("", total=total)
            self._terminal_bar.start()
        self._terminal_bar.update(self._terminal_bar.task_ids[0], completed=done, description=status)


class _NotebookBar:
    """A progress bar in a notebook's cell, updated in place. Unlike rich's, it needs no ipywidgets."""

    def __init__(self) -> None:
        self._output: Any = None  # IPython's handle on the output that holds the bar
        self._drawn_at: float | None = None  # None while no bar is showing

    def draw(self, label: str, done: int, total: int, status: str) -> None:
        """Show the bar, or update it unless it was drawn a moment ago."""
        from IPython.display import display  # there in any notebook, and not needed elsewhere

        now = time.monotonic()
        if self._drawn_at is not None and now - self._drawn_at < SECONDS_BETWEEN_NOTEBOOK_UPDATES:
            return
        self._drawn_at = now
        bar = f'<progress value="{done}" max="{total}"></progress>'
        formats = {"text/plain": f"{label} {status}", "text/html": f"{html.escape(label)} {bar} {html.escape(status)}"}
        if self._output is None:
            self._output = display(formats, raw=True, display_id=True)
        else:
            self._output.update(formats, raw=True)

    def clear(self) -> None:
        """Blank the bar. The next one is drawn in the same place."""
        if self._drawn_at is not None:
            self._output.update({"text/plain": ""}, raw=True)
        self._drawn_at = None

    def move_below_next_output(self) -> None:
        """Blank the bar, and have the next one drawn at the end of the cell's output."""
        self.clear()
        self._output = None
