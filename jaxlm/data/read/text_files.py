"""Opens a file as text. xopen unpacks it, and chardet names its encoding unless that is plainly UTF-8."""

import contextlib
import functools
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import chardet
from xopen import xopen

from jaxlm.data.options import AS_USUAL, Reading
from jaxlm.errors import UserError, first_line, require
from jaxlm.util import notices

BLOCK = 2**20
MAX_RECORD = 2**26  # characters in a line or a cell
STRAY_BYTES = 4  # more zero bytes than this at a file's start mean UTF-16 or no text
COMPRESSIONS = (".gz", ".zst", ".xz", ".bz2")
_SAMPLE = 200_000  # bytes shown to chardet
_SURE = 0.1  # a few accented letters give chardet less confidence than this, in any encoding at all


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The file's content, unpacked if it is compressed."""
    try:
        # Given no name, xopen goes by the content: a browser may have unpacked a file that is still called .gz.
        with path.open("rb") as file, xopen(open(file.fileno(), "rb", closefd=False), "rb", threads=0) as unpacked:
            yield unpacked
    except UserError:
        raise
    except Exception as error:  # each decompressor has an error class of its own
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from error


@contextlib.contextmanager
def open_text(path: Path, reading: Reading = AS_USUAL) -> Iterator[IO[str]]:
    """The file's text, with no byte order mark, and with every kind of line end turned into a line feed."""
    encoding = _encoding(path, reading)
    with open_bytes(path) as file:
        try:
            text = io.TextIOWrapper(file, encoding=encoding)
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield text
        except UnicodeError as error:
            raise UserError(
                f"{path}, line {_first_bad_line(path, encoding)}: bytes that are not {encoding}. "
                "Mend that line, or set data.encoding (--encoding)."
            ) from error


def numbered_lines(path: Path, reading: Reading = AS_USUAL) -> Iterator[tuple[int, str]]:
    with open_text(path, reading) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
            if len(line) > MAX_RECORD:
                raise UserError(f"{path}, line {number}: longer than the limit, {MAX_RECORD:,} characters.")
            yield number, line


def _encoding(path: Path, reading: Reading) -> str:
    if reading.encoding:
        return reading.encoding
    guess = _guess(path, path.stat().st_ctime_ns, path.stat().st_size)
    if guess.startswith("UTF"):
        return guess
    guess = guess if reading.rules > 1 else "Windows-1252"
    notices.warn(f"{path} is not UTF-8, and is read as {guess}. If that is wrong, set data.encoding (--encoding).")
    return guess


@functools.lru_cache(maxsize=4096)
def _guess(path: Path, *version: int) -> str:
    with open_bytes(path) as file:
        zeros = file.peek(4096)[:4096].count(0)
        lines = _telling_lines(file)
    sample = b"".join(lines)
    is_utf8 = [len(line.decode(errors="ignore").encode()) == len(line) for line in lines]
    # Other encodings seldom make a line of valid UTF-8. Such a file has faults, which are then reported by line.
    if zeros <= min(STRAY_BYTES, len(sample) // 4) and sum(is_utf8) >= len(lines) / 4:
        return "UTF-8"
    guess = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB)
    require(guess["encoding"], f"{path} holds binary data, not text.")
    name = str(guess["encoding"]) if guess["confidence"] >= _SURE else "Windows-1252"
    return name.upper() if name.startswith("utf") else name


def _telling_lines(file: IO[bytes]) -> list[bytes]:
    """The first lines that are not plain ASCII, which says nothing of the encoding and would drown them."""
    lines: list[bytes] = []
    while sum(map(len, lines)) < _SAMPLE and (block := file.read(BLOCK) + file.readline(MAX_RECORD)):
        if b"\0" in block:  # probably UTF-16, where a line does not end with a byte
            lines.append(block)
        elif not block.isascii():
            lines += [line for line in block.splitlines(keepends=True) if not line.isascii()]
    return lines


def _first_bad_line(path: Path, encoding: str) -> int:
    with open_bytes(path) as first, open_bytes(path) as second:
        marked = io.TextIOWrapper(first, encoding, errors="replace")
        cleaned = io.TextIOWrapper(second, encoding, errors="ignore")
        return next((number for number, line in enumerate(marked, 1) if line != cleaned.readline()), 1)
