"""CSV and TSV as people save them: any usual delimiter, a title above the header, and so on."""

import csv
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from jaxlm.data.read.text_files import MAX_RECORD, format_of, numbered_lines
from jaxlm.errors import UserError, require
from jaxlm.util import notices

TITLE_LINES = 20  # how far down a table's header may be
_NO_DELIMITER = "\x1f"  # one column is never split
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,:/ -]*")  # or a date
# A cell such as ` "a, b"`, or its start, whose quotes csv took for text because of the space.
_SPACED_QUOTE = re.compile(r' +"(?:[^"]|"")*+"?')


def column_key(name: str) -> str:
    """A column's name without the differences that people do not mean."""
    return name.strip().casefold()


class _Line:
    """One of a table's first lines, cut at one delimiter. `start` has them all."""

    def __init__(self, start: list[str], number: int, delimiter: str) -> None:
        self.number = number
        self.delimiter = delimiter
        self.text = start[number - 1]
        self._below = start[number:]
        self._cut = functools.partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
        self.cells = next(self._cut([self.text]), [])
        self.filled = sum(bool(cell.strip()) for cell in self.cells)
        self.has_number = any(map(_NUMBER.fullmatch, self.cells))
        self.follows_gap = number > 1 and not start[number - 2].strip(f" \n{delimiter}")

    def names_any(self, wanted: Collection[str]) -> bool:
        return any(column_key(cell) in wanted for cell in self.cells)

    def could_be_header(self) -> bool:
        """Names, of which only the first may be missing, as pandas writes its index."""
        has_names = len(self.cells) > 1 and all(cell.strip() for cell in self.cells[1:])
        return has_names and not self.has_number and self.fits()

    def fits(self) -> bool:
        rows = self._rows_below()
        return sum(len(cells) == len(self.cells) for cells in rows) > 0.6 * len(rows)

    def heads_numbers(self) -> bool:
        columns = zip(*(cells for cells in self._rows_below() if len(cells) == len(self.cells)))
        return any(all(map(_NUMBER.fullmatch, column)) for column in columns)

    def _rows_below(self) -> list[list[str]]:
        return [cells for cells in self._cut(self._below) if "".join(cells).strip()]


def _header(path: Path, wanted: Collection[str], encoding: str) -> _Line | None:
    """Usually the first line to name a wanted column, or else the first with any text."""
    start = list(itertools.islice(_lines_below(path, encoding, 0), 2 * TITLE_LINES))
    numbers = range(1, min(len(start), TITLE_LINES) + 1)
    delimiters = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"
    every = (_Line(start, number, x) for number in numbers for x in delimiters)
    lines = sorted((x for x in every if x.filled), key=lambda x: (x.number, -len(x.cells)))
    if not lines:
        is_empty = not any(map(str.strip, _lines_below(path, encoding, TITLE_LINES)))
        require(is_empty, f"{path} has no header in its first {TITLE_LINES} lines.")
        return None
    found = next((line for line in lines if line.names_any(wanted)), lines[0])
    # A wanted word may also be a value below the header, or a title above it.
    rivals = [line for line in lines if line.could_be_header()]
    is_convincing = found.follows_gap or (found.fits() and found.heads_numbers())
    if rivals and rivals[0].number < found.number and (found.has_number or not is_convincing):
        return rivals[0]
    for line in (x for x in rivals if x.number > found.number and x.names_any(wanted)):
        is_wider = line.filled > found.filled
        if line.follows_gap and (is_wider or line.number == found.number + 2):
            return line
        if is_wider:
            problem = f"{path}: line {found.number} or line {line.number} may be the header."
            cure = f"Delete what is above the header, or quote cells that hold {line.delimiter!r}."
            require(line.heads_numbers(), f"{problem} {cure}")
            return line
    return found


def table_rows(path: Path, wanted: Collection[str], encoding: str) -> Iterator[tuple[str, Any]]:
    """Each row's place and cells. Cells stay text, so "NA" and "007" arrive as typed."""
    # The limit is the whole process's. Readers overlap, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    version = path.stat().st_ctime_ns, path.stat().st_size
    number, names, dialect = _layout(path, frozenset(wanted), encoding, version)
    if not names:
        return
    if number > 1:
        notices.remark(f"Not read: what stands above the header of {path}, which is line {number}")
    for name in wanted:
        is_single = [column_key(x) for x in names].count(name) < 2
        require(is_single, f"{path}, line {number}: two columns are named {name!r}.")

    reader = csv.reader(_lines_below(path, encoding, number), strict=True, **dialect)
    short, first_short = 0, ""
    try:
        while True:
            where = f"{path}, line {number + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            if any(cell.strip() for cell in cells[len(names) :]):
                cure = f"Quote cells that hold {dialect['delimiter']!r}."
                raise UserError(f"{where}: more cells than the header's {len(names)}. {cure}")
            if len(cells) < len(names) and "".join(cells).strip():
                first_short = first_short or where
                short += 1
            if len(names) > 1 and [cell.lstrip("\ufeff") for cell in cells] == names:
                notices.remark(f"Not read: the lines of {path} that repeat its header")
            else:
                yield where, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
    except csv.Error as error:
        cure = 'Write a quote inside a cell as "".'
        raise UserError(f"{where}: broken quoting ({error}). {cure}") from error
    finally:  # also when a cap on rows ends the reading
        if short:
            notices.warn(
                f"{first_short}: fewer cells than the header's {len(names)}. "
                f"The last ones are taken to be empty. Such rows in this file: {short:,}."
            )


def _lines_below(path: Path, encoding: str, above: int) -> Iterator[str]:
    return (line for number, line in numbered_lines(path, encoding) if number > above)


@functools.lru_cache(maxsize=4096)
def _layout(path: Path, wanted: frozenset[str], encoding: str, version: Any) -> tuple[int, list[str], Any]:
    """The header's line number, its names, and the options for `csv.reader`."""
    header = _header(path, wanted, encoding)
    if header is None:
        return 0, [], {}
    gaps = len(header.cells) - 1
    delimiter = header.delimiter if gaps else _NO_DELIMITER
    lines = functools.partial(_lines_below, path, encoding, header.number)
    dialect: dict[str, Any] = {"delimiter": delimiter}
    if format_of(path) != ".tsv":
        # A space that starts a cell is text, as in a completion, unless one follows every comma.
        is_spaced = header.text.count(f"{delimiter} ") >= gaps > 0
        cells = itertools.chain.from_iterable(csv.reader(lines(), delimiter=delimiter))
        dialect["skipinitialspace"] = is_spaced or any(map(_SPACED_QUOTE.fullmatch, cells))
    elif not _is_quoted(lines, delimiter, gaps):
        dialect["quoting"] = csv.QUOTE_NONE
    return header.number, header.cells, dialect


def _is_quoted(lines: Callable[[], Iterator[str]], delimiter: str, gaps: int) -> bool:
    """Spreadsheets quote a TSV file's cells. Most programs do not, and a quote is then text."""
    reader = csv.reader(lines(), delimiter=delimiter, strict=True)
    try:
        joins_lines = sum(1 for _ in reader) < reader.line_num
    except csv.Error:
        return False
    # If each line is a whole row by itself, quotes that would join lines have met by chance.
    are_whole = (line.count(delimiter) == gaps for line in lines() if line.strip())
    return not (joins_lines and gaps and all(are_whole))
