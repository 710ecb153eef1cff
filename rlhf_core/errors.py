"""The project's errors. Each has a message that is complete without a traceback, and an exit code for `rlhf`."""

from rlhf_core.credentials import hide_secrets


class RlhfError(Exception):
    """A failure whose message names its cause."""

    exit_code = 1

    def __str__(self) -> str:
        return hide_secrets(super().__str__())


class InputError(RlhfError):
    """Something the user gave is wrong. The message names the file, row or key, and the remedy."""

    exit_code = 2


class GateError(RlhfError):
    """A reward model failed its gate."""

    exit_code = 3


class WaitingForLabels(RlhfError):
    """People have yet to label what a round has queued."""

    exit_code = 4


class Busy(RlhfError):
    """Another command is working on the same recipe name."""


class PassingFault(RlhfError):
    """A temporary failure, such as of a server: trying again may work."""


def brief(error: BaseException) -> str:
    """Return another library's error as one line, with its type, for quoting in one of ours."""
    lines = hide_secrets(str(error)).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def may_pass(error: BaseException) -> bool:
    """Whether another library's error is one that a retry may get past.

    It goes by name, so that those of Python, requests, httpx and the API clients all count without being imported.
    """
    names = {"ConnectionError", "TimeoutError", "Timeout", "TransportError", "APIConnectionError", "RateLimitError"}
    return any(base.__name__ in names for base in type(error).__mro__)


def cause_of(error: BaseException) -> str:
    """Return any error in words that may be stored and shown."""
    return str(error) if isinstance(error, RlhfError) else brief(error)


def require_format(stored: int, known: int, what: str) -> None:
    """Raise `InputError` if `what` was stored in a later format than the latest that this release knows."""
    if stored > known:
        raise InputError(f"{what} has format {stored}, and this release reads up to {known}. Upgrade rlhf-pipeline.")
