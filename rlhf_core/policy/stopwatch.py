"""Timing the phases of a training step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def timed(metrics: dict[str, float], phase: str) -> Iterator[None]:
    """Record the seconds that the block takes in `metrics`, as `time/PHASE`."""
    start = time.perf_counter()
    yield
    metrics[f"time/{phase}"] = time.perf_counter() - start
