"""Calling a user's function, plain or `async`, with a limit on its time."""

import asyncio
import inspect
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import copy_context
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, NoReturn

from rlhf_core.runtime.background import in_background

_ONE_LOOP = threading.Lock()  # threads that first call at the same moment would each start one


class OutOfTime(BaseException):
    """It is no `Exception`, so that the function's own `except Exception` does not swallow it."""


def call_within(seconds: float, function: Callable[[], Any]) -> Any:
    """Return the function's result, awaited or listed if it is a coroutine or a generator. Raises OutOfTime."""
    call = partial(_result_of, function)
    if threading.current_thread() is threading.main_thread():
        deadline = time.monotonic() + seconds
        result = _interrupt_after(seconds, call)
        if time.monotonic() >= deadline:  # a bare `except:` has swallowed the interruption
            raise OutOfTime
        return result
    return _abandon_after(seconds, call)


class OwnThread:
    """Makes its calls one after another, in a thread of its own that does not hold up the end of the program."""

    def __init__(self) -> None:
        self.is_closed = False
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def call_within(self, seconds: float, function: Callable[[], Any]) -> Any:
        """As the function `call_within`. A call that runs out of time is left behind, and closes this thread."""
        assert not self.is_closed
        outcome = self.start(function)
        if not wait([outcome], seconds).done:
            self.close()
            raise OutOfTime
        return outcome.result()

    def start(self, function: Callable[[], Any]) -> Future[Any]:
        outcome: Future[Any] = Future()
        self._calls.put((partial(copy_context().run, _result_of, function), outcome))
        return outcome

    def close(self) -> None:
        self.is_closed = True
        self._calls.put(None)

    def _work(self) -> None:
        for function, outcome in iter(self._calls.get, None):
            try:
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(error)


def _result_of(function: Callable[[], Any]) -> Any:
    result = function()
    if inspect.iscoroutine(result):
        return _await(result)
    return list(result) if inspect.isgenerator(result) else result


def _interrupt_after(seconds: float, call: Callable[[], Any]) -> Any:
    """Run `call` in the main thread, where it may use signals itself.

    There are two clocks. A function that sets an alarm of its own, as math-verify does, cancels the system's. A thread
    cannot run while the function is stuck in a regular expression.
    """

    def interrupt(*details: Any) -> NoReturn:
        raise OutOfTime

    previous_handlers = {number: signal.signal(number, interrupt) for number in (signal.SIGALRM, signal.SIGUSR2)}
    previous_alarm = signal.setitimer(signal.ITIMER_REAL, seconds)
    second_clock = threading.Timer(seconds + 1, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR2))
    try:
        second_clock.start()
        return call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, *previous_alarm)
        second_clock.cancel()
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _abandon_after(seconds: float, call: Callable[[], Any]) -> Any:
    """Only the main thread can be interrupted. From any other, `call` runs in a thread that may be left behind."""
    outcome = in_background(call)
    wait([outcome], seconds)
    if not outcome.done():
        raise OutOfTime
    return outcome.result()


def _await(coroutine: Any) -> Any:
    async def run() -> Any:
        try:
            return await coroutine
        except SystemExit as error:  # it would end the loop that all calls share
            raise RuntimeError(f"sys.exit({error.code!r})") from error

    with _ONE_LOOP:
        running = asyncio.run_coroutine_threadsafe(run(), _event_loop())
    try:
        return running.result()
    finally:
        running.cancel()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since a function's client or semaphore stays tied to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
