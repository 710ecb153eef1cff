"""Waiting out a tracking server that has gone away, so that nothing is lost and nothing is stored twice."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from mlflow import MlflowClient
from tenacity import Retrying, retry_if_exception, wait_fixed

from rlhf_core.errors import RlhfError, brief
from rlhf_core.runtime.console import say

T = TypeVar("T")
SECONDS_TO_WAIT = 600
SECONDS_BETWEEN_TRIES = 2
# MLflow raises the same `MlflowException` for a refused connection, a timeout and a bad request, and keeps only the
# text of the cause. So these two patterns read that text.
_TRANSIENT = re.compile(
    r"API request to \S+ failed with (timeout )?exception|Connection (broken|aborted)|database is locked"
    r"|error code (429|50[234]) != |\b(429|50[234]) (Client|Server) Error"
)
_REFUSED = re.compile(r"PERMISSION_DENIED|UNAUTHENTICATED|error code 40[13] != ")
# The server may have carried out one of these calls and gone before it answered, so repeating it could store something
# twice. Code that makes such a call checks for its result before it tries again.
_NOT_REPEATABLE = ("create_", "log_outputs")


@dataclass
class _Outage:
    """When the present outage began and was last seen, on the monotonic clock.

    The process has one, so that its threads, and the calls that tidy up after a failure, do not each wait in full.
    """

    began: float = -math.inf
    last_seen: float = -math.inf

    def has_lasted(self, seconds: float, tried_at: float) -> bool:
        """Note that a try which began at `tried_at` has failed, and return whether the outage is now that old."""
        if tried_at - self.last_seen > 5 * SECONDS_BETWEEN_TRIES:
            say(f"MLflow does not answer. Waiting for up to {seconds:.0f} seconds.")
            self.began = tried_at
        self.last_seen = time.monotonic()
        return self.last_seen - self.began > seconds


_outage = _Outage()


def patiently(call: Callable[[], T], seconds: float = SECONDS_TO_WAIT) -> T:
    """Return the result of `call`, trying it again for up to `seconds` while MLflow is out of reach."""
    tried_at: list[float] = []
    retrying = Retrying(
        before=lambda state: tried_at.append(time.monotonic()),
        retry=retry_if_exception(_may_pass),
        wait=wait_fixed(SECONDS_BETWEEN_TRIES),
        stop=lambda state: _outage.has_lasted(seconds, tried_at[-1]),
        reraise=True,
    )
    try:
        return retrying(call)
    except RlhfError:
        raise
    except Exception as error:
        if _REFUSED.search(str(error)):
            raise RlhfError(
                f"MLflow refused a request ({brief(error)}). Check MLFLOW_TRACKING_USERNAME and its password, and "
                "that the account may manage this recipe's experiment and registered models."
            ) from error
        if not _may_pass(error):
            raise
        cause = re.sub(r"//[^/@\s]*@", "//", brief(error))  # an address may hold a password
        raise RlhfError(
            f"MLflow did not answer for {seconds:.0f} seconds ({cause}). Check the server and "
            "MLFLOW_TRACKING_URI; the same command then continues."
        ) from None


def _may_pass(error: BaseException) -> bool:
    is_final = isinstance(error, RlhfError) or _REFUSED.search(str(error))
    return not is_final and bool(_TRANSIENT.search(str(error)))


class PatientClient:
    """Wraps an `MlflowClient` so that every call that is safe to repeat waits out an outage."""

    def __init__(self, client: MlflowClient) -> None:
        self.impatient = client  # for callers that do their own retrying

    def __getattr__(self, name: str) -> Any:
        method = getattr(self.impatient, name)
        if name.startswith(_NOT_REPEATABLE):
            return method
        return lambda *arguments, **options: patiently(lambda: method(*arguments, **options))
