"""Opens a file as text, however it was saved: compressed or not, in UTF-8, UTF-16, UTF-32 or Windows-1252."""

import codecs
import contextlib
import functools
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from jaxlm.console import log
from jaxlm.errors import UserError, first_line, require

BLOCK = 2**20
MAX_RECORD = 2**26  # characters in a line or a cell
STRAY_BYTES = 4  # more control bytes than this at a file's start mean UTF-16 or no text
_MARKS = [  # UTF-32's marks begin like UTF-16's, so they come first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The file's content, unpacked if it is gzipped."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from error


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """The file's text, with every kind of line end turned into a line feed."""
    with open_bytes(path) as file:
        encoding = _encoding(path, path.stat().st_ctime_ns, path.stat().st_size)
        try:
            yield io.TextIOWrapper(file, encoding=encoding)
        except UnicodeError as error:
            raise UserError(f"{path} is not valid {encoding} text. Save it as UTF-8.") from error


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
            require(
                len(line) <= MAX_RECORD, f"{path}, line {number}: longer than the limit, {MAX_RECORD:,} characters."
            )
            yield number, line


@functools.lru_cache(maxsize=4096)
def _encoding(path: Path, *version: int) -> str:
    with open_bytes(path) as file:
        block = file.read(BLOCK)
        for mark, encoding in _MARKS:
            if block.startswith(mark):
                return encoding
        if b"\0" in block[:4096] and len(re.findall(b"[\0-\x08]", block[:4096])) > min(STRAY_BYTES, len(block) // 4):
            # Latin text in UTF-16 has a zero in every other byte.
            even, odd = block[:4096:2].count(0), block[1:4096:2].count(0)
            if max(even, odd) > len(block[:4096]) / 4 and min(even, odd) < max(even, odd) / 10:
                return "utf-16-be" if even > odd else "utf-16-le"
            raise UserError(f"{path} holds binary data, not text.")
        # This handler turns each byte that is not UTF-8 into a surrogate, which valid text never holds.
        decoder, line, bad_line, has_utf8 = codecs.getincrementaldecoder("utf-8")("surrogateescape"), 1, None, False
        while block:
            following = file.read(BLOCK)
            text = decoder.decode(block, final=not following)
            if not text.isascii():
                has_utf8 = has_utf8 or bool(re.search("[^\0-\x7f\udc80-\udcff]", text))
                if bad_line is None and (bad := re.search("[\udc80-\udcff]", text)):
                    bad_line = line + text.count("\n", 0, bad.start())
            line, block = line + text.count("\n"), following
    if bad_line is None:
        return "utf-8-sig"
    require(not has_utf8, f"{path}, line {bad_line}: bytes that are not UTF-8, in a file that otherwise is.")
    log.warning(f"{path} is not UTF-8 (see line {bad_line}), so it is read as Windows-1252.")
    return "cp1252"
