"""Remote calls from a stage's workers to the reporter and the judges, which stay in the launching process.

Only the first worker makes the calls, over a Unix socket that only its user can open.
"""

import socket
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from rlhf_core.distributed.group import Group
from rlhf_core.reporter import SILENT, Reporter

# The methods that workers may call, for each served object by its name. It is None where the object is None.
ServedMethods = dict[str, list[str] | None]

_JUDGE_METHODS = ("score", "compare")
_REPORTER_METHODS = tuple(name for name in vars(Reporter) if not name.startswith("_"))

_served_objects: dict[str, Any] = {}  # of the server that is running in this process


class RelayServer:
    """The launching process's end. Calls run inside `answer`, so an error in one is raised there and ends the stage."""

    def __init__(self, private_folder: Path, served: dict[str, Any]) -> None:
        self.address = str(private_folder / "relay")
        self.methods: ServedMethods = {name: _relayed_methods(target) for name, target in served.items()}
        self._objects = served
        self._listener = socket.create_server(self.address, family=socket.AF_UNIX)
        self._connection: Connection | None = None

    def __enter__(self) -> Self:
        _served_objects.update(self._objects)
        return self

    def __exit__(self, *error: object) -> None:
        _served_objects.clear()
        self._listener.close()
        if self._connection:
            self._connection.close()

    def answer(self, seconds: float) -> None:
        """Wait up to `seconds` for a worker to connect or to make a call, and handle that."""
        if not wait([self._connection or self._listener], seconds):
            return
        if self._connection is None:
            client, _ = self._listener.accept()
            self._connection = Connection(client.detach())
            return
        try:
            name, method, arguments = self._connection.recv()
        except (EOFError, OSError):  # the worker has ended, and its host will say how
            self._connection.close()
            self._connection = None
            return
        result = getattr(self._objects[name], method)(*arguments)
        with suppress(OSError):
            self._connection.send(result)


def _relayed_methods(target: Any) -> list[str] | None:
    if target is None:
        return None
    return [method for method in (*_JUDGE_METHODS, *_REPORTER_METHODS) if hasattr(target, method)]


class _Proxy(SimpleNamespace):
    """A worker's stand-in for a served object. Sent back as an argument of a call, it unpickles as that object."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _served_object, (self.name,)


def _served_object(name: str) -> Any:
    return _served_objects[name]


def connect_proxies(address: str, methods: ServedMethods, group: Group) -> dict[str, Any]:
    """A worker's proxy for each served object, by name.

    Only the first worker reports; the others get a silent reporter. A judge is asked once, by the first worker, and
    all of them get its answer.
    """
    connection = Client(address) if group.is_main else None

    def call(name: str, method: str, *arguments: Any) -> Any:
        result = None
        if connection:
            connection.send((name, method, arguments))
            result = connection.recv()
        return result if name == "reporter" else group.broadcast(result)

    proxies: dict[str, Any] = {}
    for name, method_names in methods.items():
        if method_names:
            remote_calls = {method: partial(call, name, method) for method in method_names}
            proxies[name] = _Proxy(name=name, **remote_calls)
        else:
            proxies[name] = None
    if not group.is_main:
        proxies["reporter"] = SILENT
    return proxies
