"""Errors whose message is complete without a traceback."""


class RlhfError(Exception):
    """A failure whose message names its cause."""

    exit_code = 1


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
    """Trying again may work."""


def brief(error: BaseException) -> str:
    """Another library's error on one line, for quoting in one of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def require_format(found: int, known: int, what: str) -> None:
    if found > known:
        raise InputError(f"{what} has format {found}, and this release reads up to {known}. Upgrade rlhf-pipeline.")
