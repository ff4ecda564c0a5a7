"""Turns SIGINT and SIGTERM into a request to stop after the current step."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

from jaxlm.util.console import unless_unread


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Yields a function that gives the signal received, or 0. A second SIGINT exits at once."""
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            os._exit(128 + number)  # as safe as a kill, and waits for no thread
        received.append(number)
        # Not print or logging: the signal may have come in the middle of either.
        with unless_unread():
            os.write(2, b"\nStopping after this step. Press Ctrl-C again to exit without saving.\n")

    with handled_by(handle):
        yield lambda: received[0] if received else 0


@contextlib.contextmanager
def handled_by(handle: Callable[[int, object], None]) -> Iterator[None]:
    """SIGINT and SIGTERM go to `handle` for this long."""
    previous = {}
    if threading.current_thread() is threading.main_thread():  # no other may set handlers
        previous = {x: signal.signal(x, handle) for x in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
