"""Recognises a full disk, in whichever library's words it is reported."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from jaxlm.errors import TrainingError

_REASONS = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


def lack_of_room(error: BaseException | None) -> str | None:
    """The cause and the cure, if the error or one that led to it says that there is no room."""
    while error is not None:
        # TensorStore and safetensors give no error number, but they do quote the system.
        if reason := next((reason for reason in _REASONS if reason in str(error)), None):
            return f"{reason}. Make room, and run the same command again."
        error = error.__cause__
    return None


@contextlib.contextmanager
def explaining_full_disk(workdir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if (reason := lack_of_room(error)) is None:
            raise
        raise TrainingError(f"Writing to {error.filename or workdir} failed: {reason}") from error
