"""Progress and warnings, on standard error: bars on a terminal, plain lines elsewhere."""

import contextlib
import errno
import logging
import os
import re
import sys
import textwrap
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TextIO

from tqdm import tqdm

log = logging.getLogger("jaxlm")
PLAIN_INTERVAL = 15.0  # seconds between progress lines when there is no terminal
WIDTH = 80  # columns
AS_IT_IS = {"as_it_is": True}  # the `extra` of a message not to wrap, such as a command to copy
# What a terminal obeys: control characters but tabs and line breaks, and overrides of direction.
_CONTROL = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202d\u202e]")
# Not rich, which would cut a long path in two.
_WRAPPER = textwrap.TextWrapper(WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def printable(text: str) -> str:
    """The text with its escape codes spelt out, as in `\\x1b[2J`."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def fitted(text: str) -> str:
    """On a terminal, a message wrapped between its words. Elsewhere one line, for grep."""
    if sys.stderr is None or not sys.stderr.isatty():
        return text
    return "\n".join(map(_WRAPPER.fill, text.split("\n")))


def packed(start: str, parts: Sequence[str]) -> str:
    """The parts with commas between them, wrapped only between parts."""
    unbreakable = ", ".join(part.replace(" ", "\xa0") for part in parts)
    return _WRAPPER.fill(f"{start} {unbreakable}").replace("\xa0", " ")


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """Rows as aligned plain text, never cut or wrapped. `right` lists columns of numbers."""
    from rich.table import Column, Table
    from rich.text import Text

    columns = [Column(justify="right" if i in right else "left") for i in range(len(rows[0]))]
    grid = Table.grid(*columns, padding=(0, 2))
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))  # a str would be read as markup
    return "\n".join(_rendered(grid, width=10**6))


def set_apart(text: str) -> str:
    """A model's text behind a margin, so that it cannot be taken for a message."""
    from rich.text import Text

    margin = "  | "
    lines = _rendered(Text(printable(text)), WIDTH - len(margin))
    return "\n".join((margin + line).rstrip() for line in lines)


def _rendered(content: Any, width: int) -> list[str]:
    from rich.console import Console

    console = Console(width=width, height=1, force_jupyter=False)
    lines = console.render_lines(content, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def sample_text(row: Mapping[str, Any]) -> str:
    """The sample in a line of metrics, after its prompt in brackets."""
    return f"[{row['sample_prompt']}]{row['sample']}"


class Terminal:
    """Standard output on a terminal, to which no data, name or model may send escape codes."""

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
    """Ends a text that is being streamed, so that a message does not run on from it."""
    if isinstance(sys.stdout, Terminal):
        sys.stdout.end_line()


@contextlib.contextmanager
def unless_unread() -> Iterator[None]:
    """For writing to standard error: a run must still save if that fails.

    Its reader may have gone, as `| tee` does on Ctrl-C, or it may be a file on a full disk.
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
        if not hasattr(record, "as_it_is"):
            text = fitted(text)
        with unless_unread():
            end_line()
            tqdm.write(text, file=sys.stderr)  # above any bar


log.addHandler(_Handler())
log.setLevel(logging.INFO)
log.propagate = False


class Progress(contextlib.AbstractContextManager):
    """Shows how far a job is and the time left. Short jobs show nothing."""

    def __init__(self, label: str, total: int | None, unit: str, start: int = 0) -> None:
        self._label, self._total, self._unit = label, total, unit
        self._start = self._done = start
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
            return
        now = time.monotonic()
        if now - self._shown < PLAIN_INTERVAL or self._done == self._start:
            return
        self._shown = now
        text = f"{self._done:,} {self._unit}"
        if self._total:
            seconds_each = (now - self._began) / (self._done - self._start)
            left = tqdm.format_interval(seconds_each * (self._total - self._done))
            text = f"{self._done:,} of {self._total:,} {self._unit}, {left} left"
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
