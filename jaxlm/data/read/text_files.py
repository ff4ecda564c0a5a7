"""Opens a file as text. xopen unpacks it, and chardet names an encoding other than UTF-8."""

import contextlib
import functools
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import chardet
from xopen import xopen

from jaxlm.errors import UserError, first_line, require
from jaxlm.util import notices

BLOCK = 2**20
MAX_RECORD = 2**26  # characters in a line or a cell
COMPRESSIONS = (".gz", ".zst", ".xz", ".bz2")
_SAMPLE = 200_000  # bytes shown to chardet
_SURE = 0.1  # a few accented letters give chardet less confidence than this, whatever it guesses
_MARKED = ("UTF-8", "UTF-32-LE", "UTF-32-BE", "UTF-16-LE", "UTF-16-BE")  # longer marks first
_CURE = "set data.encoding (--encoding)"
_NOT_TEXT = {
    (".xlsx", ".xlsm", ".xls", ".ods"): "is a spreadsheet. Save it as CSV",
    (".bin", ".npy", ".npz"): "holds binary data, not text. Only an uncompressed .bin or .npy is a token shard",
}


def format_of(path: Path) -> str:
    """The file's extension, in lower case and without that of a compression."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSIONS else name).suffix


def refuse_binary_format(path: Path) -> None:
    """By its name, since token ids can be valid text in any encoding."""
    for formats, problem in _NOT_TEXT.items():
        require(format_of(path) not in formats, f"{path} {problem}.")


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The file's content, unpacked if it is compressed."""
    try:
        # Given no name, xopen goes by the content. A browser may have unpacked a file named .gz.
        with (
            path.open("rb") as file,
            xopen(open(file.fileno(), "rb", closefd=False), "rb", threads=0) as unpacked,
        ):
            yield unpacked
    except UserError:
        raise
    except Exception as error:  # each decompressor has an error class of its own
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from error


@contextlib.contextmanager
def open_text(path: Path, encoding: str = "") -> Iterator[IO[str]]:
    """The file's text, with no byte order mark, and a line feed for every kind of line end."""
    refuse_binary_format(path)
    if not encoding:
        encoding = _detect(path, path.stat().st_ctime_ns, path.stat().st_size)
        if encoding not in _MARKED:
            notices.warn(f"{path} is not UTF-8, and is read as {encoding}. If wrong, {_CURE}.")
    with open_bytes(path) as file:
        try:
            text = io.TextIOWrapper(file, encoding=encoding)
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield text
        except UnicodeError as error:
            where = f"{path}, line {_first_bad_line(path, encoding)}"
            cure = f"Mend that line, or {_CURE}."
            raise UserError(f"{where}: bytes that are not {encoding}. {cure}") from error


def numbered_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
            if len(line) > MAX_RECORD:
                limit = f"{MAX_RECORD:,} characters"
                raise UserError(f"{path}, line {number}: longer than the limit, {limit}.")
            yield number, line


@functools.lru_cache(maxsize=4096)
def _detect(path: Path, *version: int) -> str:
    with open_bytes(path) as file:
        start = file.peek(4096)[:4096]
        for encoding in _MARKED:
            if start.startswith("\ufeff".encode(encoding)):
                return encoding
        # chardet would take token ids for UTF-16.
        require(b"\0" not in start, f"{path} holds binary data. If it is text after all, {_CURE}.")
        lines = _lines_beyond_ascii(file)
    # chardet would misread all of a UTF-8 file for one damaged line, which we report by number.
    valid = [line for line in lines if line.decode(errors="ignore").encode() == line]
    if len(valid) >= len(lines) / 4:
        return "UTF-8"
    guess = chardet.detect(b"".join(lines), encoding_era=chardet.EncodingEra.MODERN_WEB)
    require(guess["encoding"], f"{path} holds binary data, not text.")
    return str(guess["encoding"]) if guess["confidence"] >= _SURE else "Windows-1252"


def _lines_beyond_ascii(file: IO[bytes]) -> list[bytes]:
    """The first such lines. Plain ASCII says nothing of the encoding, and would drown them."""
    lines: list[bytes] = []
    while sum(map(len, lines)) < _SAMPLE and (block := file.read(BLOCK)):
        block += file.readline(MAX_RECORD)
        if not block.isascii():
            lines += [line for line in block.splitlines(keepends=True) if not line.isascii()]
    return lines


def _first_bad_line(path: Path, encoding: str) -> int:
    with open_bytes(path) as first, open_bytes(path) as second:
        marked = io.TextIOWrapper(first, encoding, errors="replace")
        cleaned = io.TextIOWrapper(second, encoding, errors="ignore")
        bad = (number for number, line in enumerate(marked, 1) if line != cleaned.readline())
        return next(bad, 1)
