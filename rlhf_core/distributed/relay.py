"""Calls from a stage's first process to objects in the launching one, over a socket that only their user can open."""

import socket
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from rlhf_core.distributed.group import ALONE, Group
from rlhf_core.reporter import SILENT, Reporter

_METHODS = ("score", "compare", *(name for name in vars(Reporter) if not name.startswith("_")))
_served: dict[str, Any] = {}


class Server:
    """Calls are answered in the thread that asks for that. An error in one is raised there, and ends the stage."""

    def __init__(self, private: Path, served: dict[str, Any]) -> None:
        self.address, self._objects = str(private / "relay"), served
        self.methods = {
            name: None if own is None else [method for method in _METHODS if hasattr(own, method)]
            for name, own in served.items()
        }
        self._listener = socket.create_server(self.address, family=socket.AF_UNIX)
        self._connection: Connection | None = None

    def __enter__(self) -> Self:
        _served.update(self._objects)
        return self

    def __exit__(self, *error: object) -> None:
        _served.clear()
        self._listener.close()
        if self._connection:
            self._connection.close()

    def answer(self, seconds: float) -> None:
        """One call, if it comes within that time."""
        if not wait([self._connection or self._listener], seconds):
            return
        if self._connection is None:
            self._connection = Connection(self._listener.accept()[0].detach())
            return
        try:
            name, method, arguments = self._connection.recv()
        except (EOFError, OSError):  # the process has ended, and its host will say how
            self._connection.close()
            self._connection = None
            return
        result = getattr(self._objects[name], method)(*arguments)
        with suppress(OSError):
            self._connection.send(result)


class _StandIn(SimpleNamespace):
    """Passed back as an argument, it becomes the object that it stands for."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _look_up, (self.name,)


def _look_up(name: str) -> Any:
    return _served[name]


def stand_ins(address: str, methods: dict[str, list[str] | None], group: Group) -> dict[str, Any]:
    """Only the first process reports. A judge is asked once, by the first, and all get its answer."""
    connection = Client(address) if group.leads else None

    def call(name: str, method: str, *arguments: Any) -> Any:
        if connection:
            connection.send((name, method, arguments))
        return (ALONE if name == "reporter" else group).agree(connection.recv() if connection else None)

    found: dict[str, Any] = {
        name: own and _StandIn(name=name, **{method: partial(call, name, method) for method in own})
        for name, own in methods.items()
    }
    return found if group.leads else found | {"reporter": SILENT}
