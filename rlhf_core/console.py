"""Messages and progress on standard error."""

import logging
import re
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from rlhf_core.reporter import Reporter

SECONDS_BETWEEN_LINES = 15
LOG = logging.Logger("rlhf")  # every message also goes here. It has no parent, so it is silent until given a handler
LOG.addHandler(logging.NullHandler())
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that a model's answer cannot drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def in_words(seconds: float) -> str:
    """A rough duration, such as `12 min`."""
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    if seconds < 90 * 60:
        return f"{round(seconds / 60)} min"
    return f"{seconds / 3600:.1f} h"


def plain_console(*, stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    return console


def say(message: str) -> None:
    plain_console(stderr=True).print(printable(message), soft_wrap=True)
    LOG.info(printable(message).strip("\n"))


class ConsoleReporter(Reporter):
    """A live bar on a terminal; in a log, a line now and then."""

    def __init__(self) -> None:
        self._console = plain_console(stderr=True)
        self._bar: Progress | None = None
        self._label = ""
        self._started = self._printed = 0.0
        self._first = 0

    def say(self, message: str) -> None:
        self._console.print(printable(message), soft_wrap=True)
        LOG.info(printable(message))

    def progress(self, label: str, done: int, total: int, detail: str = "") -> None:
        now = time.monotonic()
        if label != self._label:
            self.close()
            self._label, self._first, self._started, self._printed = label, done, now, now
        status = f"{done}/{total}"
        if done > self._first:
            left = (now - self._started) / (done - self._first) * (total - done)
            status += f", {timedelta(seconds=round(left))} left"
        status = f"{status}  {detail}".rstrip()
        self.progressed(label, done / max(1, total), status)
        if done >= total:
            self.close()
        elif self._console.is_terminal:
            self._draw(label, done, total, status)
        elif now - self._printed >= SECONDS_BETWEEN_LINES:
            self._printed = now
            self.say(f"  {label} {status}")

    def progressed(self, label: str, share: float, status: str) -> None:
        """For showing it somewhere else too."""

    def _draw(self, label: str, done: int, total: int, status: str) -> None:
        if self._bar is None:
            columns = TextColumn(f"  {label}"), BarColumn(20), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=self._console, transient=True)
            self._bar.add_task("", total=total)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, description=status)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar, self._label = None, ""
