"""Waiting out a tracking server that has gone away, so that nothing is lost and nothing is stored twice."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from mlflow import MlflowClient

from rlhf_core.console import say
from rlhf_core.errors import RlhfError, brief

T = TypeVar("T")
SECONDS_TO_WAIT = 600
SECONDS_BETWEEN_TRIES = 2
# MLflow keeps only the text of the cause.
_PASSING = re.compile(
    r"API request to \S+ failed with (timeout )?exception|Connection (broken|aborted)|database is locked"
    r"|error code (429|50[234]) != |\b(429|50[234]) (Client|Server) Error"
)
_REFUSED = re.compile(r"PERMISSION_DENIED|UNAUTHENTICATED|error code 40[13] != ")
# The server may have done one of these and gone before it answered. Its caller looks before it tries again.
_NOT_REPEATABLE = ("create_", "log_outputs")


@dataclass
class _Outage:
    """One for the process: its threads, and the calls that tidy up after a failure, do not each wait in full."""

    began: float = -math.inf
    last_seen: float = -math.inf


_outage = _Outage()


def patiently(call: Callable[[], T], seconds: float = SECONDS_TO_WAIT) -> T:
    while True:
        asked = time.monotonic()
        try:
            return call()
        except Exception as error:
            if not isinstance(error, RlhfError) and _REFUSED.search(str(error)):
                raise RlhfError(
                    f"MLflow refused a request ({brief(error)}). Check MLFLOW_TRACKING_USERNAME and its password, and "
                    "that the account may manage this recipe's experiment and registered models."
                ) from error
            if isinstance(error, RlhfError) or not _PASSING.search(str(error)):
                raise
            if asked - _outage.last_seen > 5 * SECONDS_BETWEEN_TRIES:
                say(f"MLflow does not answer. Waiting for up to {seconds:.0f} seconds.")
                _outage.began = asked
            _outage.last_seen = time.monotonic()
            if _outage.last_seen - _outage.began > seconds:
                cause = re.sub(r"//[^/@\s]*@", "//", brief(error))
                raise RlhfError(
                    f"MLflow did not answer for {seconds:.0f} seconds ({cause}). Check the server and "
                    "MLFLOW_TRACKING_URI; the same command then continues."
                ) from None
            time.sleep(SECONDS_BETWEEN_TRIES)


class PatientClient:
    """An `MlflowClient` whose repeatable calls wait."""

    def __init__(self, client: MlflowClient) -> None:
        self.impatient = client

    def __getattr__(self, name: str) -> Any:
        method = getattr(self.impatient, name)
        if name.startswith(_NOT_REPEATABLE):
            return method
        return lambda *arguments, **options: patiently(lambda: method(*arguments, **options))
