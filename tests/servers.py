import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

PROGRAMS = Path(sys.executable).parent


def eventually(look, seconds=240):
    """What `look` returns, once that is true."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.5)
    return found


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def running(log, command, **options):
    with (
        log.open("a") as output,
        subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, **options) as process,
    ):
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def serving(folder, program, *arguments, port=None, health="health", **environment):
    """A library's own server on a loopback port, with its log in `folder`. Yields its address."""
    port, log = port or free_ports(1)[0], folder / f"{Path(program).stem}.log"
    command = [PROGRAMS / program, *arguments, "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | environment | {"PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"}
    with running(log, command, cwd=folder, env=environment) as server:
        eventually(lambda: server.poll() is not None or _answers(f"http://127.0.0.1:{port}/{health}"))
        assert server.poll() is None, log.read_text()
        yield f"http://127.0.0.1:{port}"


def _answers(url):
    try:
        return httpx.get(url).is_success
    except httpx.TransportError:
        return False
