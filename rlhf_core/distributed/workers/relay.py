"""Calls from a stage's workers to the reporter, the judges and the environment, which stay in the launching process.

Only the first worker makes the calls. They travel over a `Channel`, which whatever starts the workers provides.
"""

import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

from rlhf_core.distributed.group import Group
from rlhf_core.runtime.reporter import SILENT, Reporter

# The methods that workers may call, for each served object by its name. It is None where the object is None.
ServedMethods = dict[str, list[str] | None]

_JUDGE_METHODS = ("score", "compare")
_ENVIRONMENT_METHODS = ("rules", "begin", "hear", "respond", "end")
_REPORTER_METHODS = tuple(name for name in vars(Reporter) if not name.startswith("_"))

_served_objects: dict[str, Any] = {}  # of the stage that is running in this process


class Channel(Protocol):
    """The first worker's end of its line to the launching process."""

    def send_bytes(self, call: bytes, /) -> None: ...

    def recv_bytes(self) -> bytes: ...


@contextmanager
def serving(objects: dict[str, Any]) -> Iterator[ServedMethods]:
    """Make these objects the ones that `answer` calls, inside the block."""
    _served_objects.update(objects)
    try:
        yield {name: _relayed_methods(target) for name, target in objects.items()}
    finally:
        _served_objects.clear()


def answer(call: bytes) -> bytes:
    """Make a worker's call. An error in it is raised here, and so ends the stage."""
    name, method, arguments = pickle.loads(call)
    return pickle.dumps(getattr(_served_objects[name], method)(*arguments))


def _relayed_methods(target: Any) -> list[str] | None:
    if target is None:
        return None
    return [
        method for method in (*_JUDGE_METHODS, *_ENVIRONMENT_METHODS, *_REPORTER_METHODS) if hasattr(target, method)
    ]


class _Proxy(SimpleNamespace):
    """A worker's stand-in for a served object. Sent back as an argument of a call, it unpickles as that object."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _served_object, (self.name,)


def for_first_worker(judge: Any) -> Any:
    """The judge in a form that the first worker can call by itself, from any thread, while the others work on."""
    return judge.alone if isinstance(judge, _Proxy) else judge


def _served_object(name: str) -> Any:
    return _served_objects[name]


def make_proxies(channel: Channel | None, methods: ServedMethods, group: Group) -> dict[str, Any]:
    """A worker's proxy for each served object, by name. Only the first worker has a `channel`.

    The others get a silent reporter. A judge is asked once, by the first worker, and all of them get its answer.
    """

    one_call_at_a_time = threading.Lock()

    def call_alone(name: str, method: str, *arguments: Any) -> Any:
        if channel is None:
            return None
        with one_call_at_a_time:
            channel.send_bytes(pickle.dumps((name, method, arguments)))
            return pickle.loads(channel.recv_bytes())

    def call(name: str, method: str, *arguments: Any) -> Any:
        result = call_alone(name, method, *arguments)
        return result if name == "reporter" else group.broadcast(result)

    proxies: dict[str, Any] = {}
    for name, method_names in methods.items():
        if method_names:
            alone = SimpleNamespace(**{method: partial(call_alone, name, method) for method in method_names})
            together = {method: partial(call, name, method) for method in method_names}
            proxies[name] = _Proxy(name=name, alone=alone, **together)
        else:
            proxies[name] = None
    if not group.is_main:
        proxies["reporter"] = SILENT
    return proxies
