"""Runs a generator ahead of its reader, in a thread."""

import atexit
import collections
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Prefetcher(Iterator[T]):
    """Keeps `depth` items ready. The generator yields each item with the state that follows it.

    An error in the generator is raised when its turn comes, after the items before it.
    """

    def __init__(
        self,
        items: Generator[tuple[T, Any], None, None],
        state: Any,
        depth: int,
        closing: threading.Event,
    ) -> None:
        """`state` is that before the first item. `closing` tells the generator to stop waiting."""
        self._items = items
        self._state = state
        self._closing = closing
        self._thread = ThreadPoolExecutor(1, "jaxlm-prefetch")
        self._ready = collections.deque(self._thread.submit(next, items) for _ in range(depth))
        atexit.register(self.close)  # later, the modules that closing needs would be gone

    def __next__(self) -> T:
        self._ready.append(self._thread.submit(next, self._items))
        item, self._state = self._ready.popleft().result()
        return item

    def get_state(self) -> Any:
        """The state after the last item given out, however far ahead the thread is."""
        return self._state

    def close(self) -> None:
        atexit.unregister(self.close)
        self._closing.set()
        self._thread.shutdown(cancel_futures=True)
        self._items.close()
