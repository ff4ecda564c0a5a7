"""Other libraries' settings for the whole process, which jaxlm changes for a while and then puts back."""

import contextlib
import csv
import logging
import sys
import threading
from collections.abc import Callable, Iterator

_lock = threading.RLock()
_undo: dict[str, Callable[[], object]] = {}  # by setting
_callers = 0


@contextlib.contextmanager
def returning() -> Iterator[None]:
    """Stands around `load`, `fit`, the evaluations and every command. When the last of them ends, all is as it was."""
    global _callers
    with _lock:
        _callers += 1
    try:
        yield
    finally:
        with _lock:
            _callers -= 1
            while _undo and not _callers:
                _undo.popitem()[1]()


def log_level(name: str, level: int) -> None:
    """Call it once the library is imported, since that sets a level too."""
    logger = logging.getLogger(name)
    before = logger.level
    _note(f"level of {name}", lambda: logger.setLevel(before))
    logger.setLevel(level)


def log_filter(name: str, is_shown: Callable[[logging.LogRecord], bool]) -> None:
    logger = logging.getLogger(name)
    _note(f"filter of {name}", lambda: logger.removeFilter(is_shown))
    logger.addFilter(is_shown)


def no_bars_unless_terminal(library: str) -> None:
    """`library` is a module that has Hugging Face's three functions for them."""
    module = sys.modules[library]
    if not sys.stderr.isatty() and not module.are_progress_bars_disabled():
        _note(f"bars of {library}", module.enable_progress_bars)
        module.disable_progress_bars()


def csv_cells_up_to(size: int) -> None:
    before = csv.field_size_limit()
    _note("csv's limit", lambda: csv.field_size_limit(before))
    csv.field_size_limit(max(before, size))


def _note(setting: str, undo: Callable[[], object]) -> None:
    with _lock:
        if _callers:
            _undo.setdefault(setting, undo)
