"""Progress and warnings, on standard error: bars on a terminal, plain lines elsewhere."""

import contextlib
import errno
import logging
import os
import re
import sys
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TextIO

from tqdm import tqdm

log = logging.getLogger("jaxlm")
PLAIN_INTERVAL = 15.0  # seconds between progress lines when there is no terminal
WIDTH = 80  # columns
AS_IT_IS = {"as_it_is": True}  # a message's `extra` if it must not be wrapped, such as a command to copy
# What a terminal obeys: control characters but tabs and line breaks, and those that override the text's direction.
_CONTROL = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202d\u202e]")


def printable(text: str) -> str:
    """The text with its escape codes spelt out, as in `\\x1b[2J`."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def fitted(text: str) -> str:
    """On a terminal, a message wrapped between its words. In a file or a pipe it stays one line, for grep."""
    if sys.stderr is None or not sys.stderr.isatty():
        return text
    wrap = textwrap.TextWrapper(WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrap.fill, text.split("\n")))


def packed(start: str, parts: Sequence[str]) -> str:
    """The parts with commas between them, on as few lines as hold them."""
    lines = [start]
    for part in [*(f"{part}," for part in parts[:-1]), *parts[-1:]]:
        if len(lines[-1]) + len(part) >= WIDTH:
            lines.append(" ")
        lines[-1] += f" {part}"
    return "\n".join(lines)


def sample_text(row: Mapping[str, Any]) -> str:
    """The sample in a line of metrics, after its prompt in brackets."""
    return f"[{row['sample_prompt']}]{row['sample']}"


def set_apart(text: str) -> str:
    """A model's text behind a margin, so that it cannot be taken for a message."""
    margin = "  | "
    lines = (part for line in printable(text).split("\n") for part in textwrap.wrap(line, WIDTH - len(margin)) or [""])
    return "\n".join((margin + line).rstrip() for line in lines)


class Terminal:
    """Stands in for standard output on a terminal, so that no data, name or model can send it escape codes."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._is_mid_line = False

    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        if text:
            self._is_mid_line = not text.endswith("\n")
        return len(text)

    def end_line(self) -> None:
        if self._is_mid_line:
            self.write("\n")
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def end_line() -> None:
    """Ends a text that is being shown as it is produced, so that a message does not run on from it."""
    if isinstance(sys.stdout, Terminal):
        sys.stdout.end_line()


@contextlib.contextmanager
def unless_unread() -> Iterator[None]:
    """For writing to standard error. If its reader has gone, as `| tee` does on Ctrl-C, a run must still save.

    So too if it is a file on a full disk.
    """
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        text = prefix + printable(record.getMessage())
        with unless_unread():
            end_line()
            tqdm.write(text if hasattr(record, "as_it_is") else fitted(text), file=sys.stderr)  # above any bar


log.addHandler(_Handler())
log.setLevel(logging.INFO)
log.propagate = False


class Progress(contextlib.AbstractContextManager):
    """Shows how far a job is and the time left. Short jobs show nothing."""

    def __init__(self, label: str, total: int | None, unit: str, start: int = 0) -> None:
        self._label, self._total, self._unit, self._start, self._done = label, total, unit, start, start
        self._began = self._shown = time.monotonic()
        self._bar = None
        if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            self._bar = tqdm(
                desc=printable(label),
                total=total,
                initial=start,
                unit=f" {unit}",
                leave=False,
                delay=1,
                dynamic_ncols=True,
            )

    def advance(self, count: int = 1) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif (now := time.monotonic()) - self._shown >= PLAIN_INTERVAL and self._done > self._start:
            self._shown, text = now, f"{self._done:,} {self._unit}"
            if self._total:
                left = (now - self._began) * (self._total - self._done) / (self._done - self._start)
                text = f"{self._done:,} of {self._total:,} {self._unit}, {tqdm.format_interval(left)} left"
            log.info(f"{self._label}: {text}")

    def annotate(self, note: str) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Shows only warnings for a while."""
    level = log.level
    log.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        log.setLevel(level)
