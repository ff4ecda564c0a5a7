"""The errors that a command reports as a short message, with no traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in the user's input. The message names the cause and the cure. Exit status 2."""


class TrainingError(RuntimeError):
    """A run cannot go on, and can be resumed from its last checkpoint. Exit status 1."""


class Diverged(TrainingError):
    """The gradient is no longer finite. Resuming would only repeat that."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run after it was saved. Exit status 128 + the signal's number."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them all if none is near."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    """The gist of another library's exception."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
