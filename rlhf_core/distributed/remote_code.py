"""Whether models may run the Python code that comes with them: the recipe's `trust_remote_code`.

The code that loads models reads it, and the launcher hands it on to the processes that it starts.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

REMOTE_CODE = ContextVar("remote_code", default=False)


@contextmanager
def remote_code(*, trusted: bool) -> Iterator[None]:
    """Set whether models that load in this block may run the code that comes with them."""
    token = REMOTE_CODE.set(trusted)
    try:
        yield
    finally:
        REMOTE_CODE.reset(token)
