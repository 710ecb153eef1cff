"""The named states in which flow runs end, by which Prefect's lists, filters and automations tell them apart."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from prefect import get_run_logger
from prefect.client.schemas.objects import State
from prefect.states import Completed, Failed

from rlhf_core.errors import GateError, RlhfError, WaitingForLabels, cause_of


def state_name(outcome: str) -> str:
    """An outcome as Prefect writes its states: `not_better` is `NotBetter`."""
    return outcome.title().replace("_", "")


def ended(outcome: str, message: str, result: Any = None) -> State[Any]:
    """The state of a flow run that did all it could. Whoever called the flow gets `result`."""
    return Completed(name=state_name(outcome), message=message, data=result)


def naming_errors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have a flow's function return a state for any error, with the cause as its message.

    Prefect would pickle an error that is raised, with whatever text it quotes, into the user's home folder. A caller
    of the flow still gets the error raised, except for `WaitingForLabels`, which is no failure and is returned.
    """

    @wraps(function)
    def play(*arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except WaitingForLabels as wait:
            return ended("waiting_for_labels", str(wait), wait)
        except Exception as error:
            get_run_logger().error("%s", cause_of(error), exc_info=not isinstance(error, RlhfError))
            name = state_name("gate_refused" if isinstance(error, GateError) else "failed")
            return Failed(name=name, message=cause_of(error), data=error)

    return play
