"""A clock that stands still while JAX compiles, so that no time depends on what was cached."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import jax.monitoring

_COMPILING = "/jax/core/compile/"  # tracing, lowering, and compiling or reading the cache


@contextlib.contextmanager
def without_compilation() -> Iterator[Callable[[], float]]:
    """Yields `time.monotonic`, less the seconds for which this thread has been compiling."""
    thread = threading.get_ident()
    spans: list[tuple[float, float]] = []  # (start, seconds), none inside another
    stopped = 0.0

    def note(event: str, start: float, end: float, **details: object) -> None:
        nonlocal stopped
        if not event.startswith(_COMPILING) or threading.get_ident() != thread:
            return
        while spans and spans[-1][0] >= start:  # those inside this one were reported first
            stopped -= spans.pop()[1]
        spans.append((start, end - start))
        stopped += end - start

    jax.monitoring.register_event_time_span_listener(note)  # type: ignore[arg-type]
    try:
        yield lambda: time.monotonic() - stopped
    finally:
        jax.monitoring.unregister_event_time_span_listener(note)  # type: ignore[arg-type]
