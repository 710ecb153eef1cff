"""The user's tools and class, loaded and checked.

The class has the shape of TRL's `environment_factory`. As there, an instance is made once and reset for each episode.
"""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from rlhf_core.environments.settings import EnvironmentSettings
from rlhf_core.episodes.types import Outage
from rlhf_core.errors import InputError, brief, may_pass
from rlhf_core.plugins import load_plugin
from rlhf_core.runtime.time_limit import OutOfTime, OwnThread


def loaded(code: str | Callable[..., Any]) -> Any:
    return load_plugin(code).value if isinstance(code, str) else code


@dataclass
class Seat:
    """Where one episode at a time is played. An instance stays in one thread, as a database connection must."""

    thread: OwnThread
    timeout: float
    instance: Any = None

    def call(self, function: Callable[[], Any], what: str) -> Any:
        """Call code whose faults are not the policy's: an outage, or else a mistake that the user must mend."""
        try:
            return self.thread.call_within(self.timeout, function)
        except OutOfTime:
            raise Outage(f"The environment's {what} took over {self.timeout:g} s") from None
        except (Exception, SystemExit) as error:
            fault = Outage if may_pass(error) else InputError
            raise fault(f"The environment's {what} raised {brief(error)}") from None


class UsersCode:
    """The functions and the class that `settings` name, with a seat for each episode of a batch."""

    def __init__(self, settings: EnvironmentSettings) -> None:
        self.settings = settings
        self.functions = list(map(loaded, settings.tools))
        self.factory = loaded(settings.factory) if settings.factory else None
        self._seats: list[Seat] = []
        weakref.finalize(self, _end_threads, self._seats)

    def seats(self, count: int) -> list[Seat]:
        """An instance whose call timed out may still be changing, and is not used again."""
        self._seats[:] = [seat for seat in self._seats if not seat.thread.is_closed]
        self._seats += [Seat(OwnThread(), self.settings.timeout) for _ in range(count - len(self._seats))]
        return self._seats[:count]

    @cached_property
    def _kind(self) -> type:
        """The class of the factory's instances. The factory may be a function that returns one."""
        if self.factory is None or inspect.isclass(self.factory):
            return self.factory or object
        (seat,) = self.seats(1)
        try:
            seat.instance = seat.call(self.factory, "factory")
        except Outage as outage:
            raise InputError(str(outage)) from None
        return type(seat.instance)

    @property
    def has_reward(self) -> bool:
        return hasattr(self._kind, "get_reward")

    @cached_property
    def methods(self) -> list[str]:
        """The names of the class's methods that are tools."""
        if self.factory and not callable(getattr(self._kind, "reset", None)):
            raise InputError(f"The environment {self._kind.__name__} must have a method `reset(self, **row)`.")
        names = [name for name, _ in inspect.getmembers(self._kind, inspect.isfunction)]
        return [name for name in names if not name.startswith("_") and name not in ("reset", "get_reward")]

    @cached_property
    def definitions(self) -> list[dict[str, Any]]:
        """The tools as the policy is told of them, from their type hints and docstrings."""
        definitions = []
        for tool in [*self.functions, *(getattr(self._kind, name) for name in self.methods)]:
            try:
                definitions.append(get_json_schema(tool))
            except (DocstringParsingException, TypeHintParsingException, AttributeError, NameError) as error:
                raise InputError(
                    f"The tool {getattr(tool, '__name__', tool)} must be a function with type hints, and a docstring "
                    f"that describes each argument under `Args:` ({brief(error)})."
                ) from None
        names = [definition["function"]["name"] for definition in definitions]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"Two tools are called {name}. Rename one.")
        return definitions


def _end_threads(seats: list[Seat]) -> None:
    for seat in seats:
        seat.thread.close()
