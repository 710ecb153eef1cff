"""Calling a user's function, plain or `async`, with a limit on its time."""

import asyncio
import inspect
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from functools import cache
from typing import Any, NoReturn

from rlhf_core.runtime.background import in_background


class OutOfTime(BaseException):
    """It is no `Exception`, so that the function's own `except Exception` does not swallow it."""


def call_within(seconds: float, function: Callable[[], Any]) -> Any:
    """Return the function's result, awaited or listed if it is a coroutine or a generator. Raises OutOfTime."""

    def call() -> Any:
        result = function()
        if inspect.iscoroutine(result):
            return _await(result)
        return list(result) if inspect.isgenerator(result) else result

    if threading.current_thread() is threading.main_thread():
        deadline = time.monotonic() + seconds
        result = _interrupt_after(seconds, call)
        if time.monotonic() >= deadline:  # a bare `except:` has swallowed the interruption
            raise OutOfTime
        return result
    return _abandon_after(seconds, call)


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
