"""Ties a command's life to its parent's: `python -m rlhf_core.runtime.tether COMMAND...`.

The parent keeps a pipe to this process's standard input. The operating system closes it however the parent dies.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

SECONDS_TO_STOP = 8
QUOTED_LINES = 3


def start_tethered(command: Sequence[str], environment: Mapping[str, str], log: Path) -> "subprocess.Popen[bytes]":
    """Start a server that ends with this process, or when its `stdin` is closed. Ctrl-C does not reach it."""
    tethered = [sys.executable, "-P", "-m", __name__, *command]
    with log.open("wb") as output:
        return subprocess.Popen(
            tethered, env=environment, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
        )


def last_words(log: Path) -> str:
    """The end of a server's log, on one line, for the error that says it did not start."""
    lines = log.read_text(errors="replace").strip().splitlines()[-QUOTED_LINES:]
    return " / ".join(line[:300] for line in lines) or "it printed nothing"


def tether(command: list[str]) -> int:
    """Run a command and return its exit code. If standard input closes first, end the command and its children."""
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)

    def stop_at_the_end_of_input() -> None:
        os.read(0, 1)  # nothing is ever written, so this returns only when the pipe closes
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(child.pid, signal.SIGTERM)
            child.wait(SECONDS_TO_STOP)
        child.kill()

    threading.Thread(target=stop_at_the_end_of_input, daemon=True).start()
    code = child.wait()
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    return code


if __name__ == "__main__":
    sys.exit(tether(sys.argv[1:]))
