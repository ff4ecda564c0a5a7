"""What a user should know about their input, said once however often a file is read.

A notice goes to every open `Notices`. The cache keeps those of an entry, and repeats them on a hit.
"""

import contextvars
from typing import Self

from jaxlm.util.console import log


class Notices:
    """Collects while it is entered, which it may be more than once."""

    def __init__(self, *, quiet: bool = False) -> None:
        """`quiet` is for reading again what the user has already been told about."""
        self.quiet = quiet
        self.warnings: list[str] = []  # shown at once
        self.remarks: list[str] = []  # shown by the owner, as part of a plan

    def __enter__(self) -> Self:
        _listening.set((*_listening.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _listening.set(_listening.get()[:-1])


_listening = contextvars.ContextVar[tuple[Notices, ...]]("listening", default=())


def warn(message: str) -> None:
    """For what may well be a mistake."""
    listeners = _listening.get()
    if not any(listener.quiet or message in listener.warnings for listener in listeners):
        log.warning(message)
    for listener in listeners:
        if message not in listener.warnings:
            listener.warnings.append(message)


def remark(message: str) -> None:
    """For input that is left out, as the user probably meant it to be."""
    for listener in _listening.get():
        if message not in listener.remarks:
            listener.remarks.append(message)


def some(names: list[str], most: int = 5) -> str:
    """The first few of a list that may be long."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
