"""CSV and TSV as people save them: any usual delimiter, a title above the header, spaces after the commas."""

import csv
import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from jaxlm.data.options import Reading
from jaxlm.data.read.text_files import MAX_RECORD, numbered_lines
from jaxlm.errors import UserError, require
from jaxlm.util import borrowed, notices

TITLE_LINES = 20  # how far down a table's header may be
_NO_DELIMITER = "\x1f"  # one column is never split
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,:/ -]*")  # or a date
_SPACED_QUOTE = re.compile(r' +"(?:[^"]|"")*+"?')  # a quoted cell, or its start, that the space kept from being one


def column_key(name: str) -> str:
    """A column's name without the differences that people do not mean."""
    return name.strip().casefold()


@dataclasses.dataclass(frozen=True)
class _Line:
    """One of a table's first lines, cut at one delimiter."""

    number: int
    text: str
    delimiter: str

    @functools.cached_property
    def cells(self) -> list[str]:
        return next(csv.reader([self.text], delimiter=self.delimiter, skipinitialspace=True), [])

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def has_number(self) -> bool:
        return any(map(_NUMBER.fullmatch, self.cells))

    @property
    def could_be_header(self) -> bool:
        """Names, of which only the first may be missing, as pandas writes its index."""
        return len(self.cells) > 1 and all(cell.strip() for cell in self.cells[1:]) and not self.has_number

    def names_any(self, wanted: Collection[str]) -> bool:
        return any(column_key(cell) in wanted for cell in self.cells)


class _Start:
    """A table's first lines, among which is its header."""

    def __init__(self, path: Path, reading: Reading, delimiters: str) -> None:
        self._path = path
        self._texts = [text for _, text in itertools.islice(numbered_lines(path, reading), 2 * TITLE_LINES)]
        lines = (_Line(i, text, x) for i, text in enumerate(self._texts[:TITLE_LINES], 1) for x in delimiters)
        self._lines = sorted((x for x in lines if x.filled), key=lambda x: (x.number, -len(x.cells)))

    def first_naming(self, wanted: Collection[str]) -> _Line | None:
        """With no wanted column in sight, the first line that has any text."""
        return next(itertools.chain((x for x in self._lines if x.names_any(wanted)), self._lines), None)

    def header(self, found: _Line, wanted: Collection[str]) -> _Line:
        """A wanted word may also be a value below the header, or a title above it."""
        rivals = [line for line in self._lines if line.could_be_header and self._fits(line)]
        above = [line for line in rivals if line.number < found.number]
        is_convincing = self._fits(found) and self._heads_numbers(found)
        if above and (found.has_number or not (is_convincing or self._follows_gap(found))):
            return above[0]
        for line in rivals:
            is_wider = line.filled > found.filled
            if line.number > found.number and line.names_any(wanted):
                if self._follows_gap(line) and (is_wider or line.number == found.number + 2):
                    return line
                if is_wider:
                    require(
                        self._heads_numbers(line),
                        f"{self._path}: line {found.number} or line {line.number} may be the header. "
                        f"Delete what is above the header, or quote cells that hold {line.delimiter!r}.",
                    )
                    return line
        return found

    def _rows_below(self, line: _Line) -> list[list[str]]:
        reader = csv.reader(self._texts[line.number :], delimiter=line.delimiter, skipinitialspace=True)
        return [cells for cells in reader if "".join(cells).strip()]

    def _fits(self, line: _Line) -> bool:
        rows = self._rows_below(line)
        return sum(len(cells) == len(line.cells) for cells in rows) > 0.6 * len(rows)

    def _heads_numbers(self, line: _Line) -> bool:
        columns = zip(*(cells for cells in self._rows_below(line) if len(cells) == len(line.cells)))
        return any(all(map(_NUMBER.fullmatch, column)) for column in columns)

    def _follows_gap(self, line: _Line) -> bool:
        return line.number > 1 and not self._texts[line.number - 2].strip(f" \n{line.delimiter}")


def table_rows(path: Path, wanted: Collection[str], reading: Reading, is_tsv: bool) -> Iterator[tuple[str, Any]]:
    """Each row's place and cells. Cells stay text, so "NA" and "007" arrive as typed."""
    borrowed.csv_cells_up_to(MAX_RECORD)
    start = _Start(path, reading, "\t,;|" if is_tsv else ",;\t|")
    if (header := start.first_naming(wanted)) is None:
        return
    if reading.rules > 1:
        header = start.header(header, wanted)
    if header.number > 1:
        notices.remark(f"Not read: what stands above the header of {path}, which is line {header.number}")
    names = header.cells
    for name in wanted:
        is_single = [column_key(x) for x in names].count(name) < 2
        require(is_single, f"{path}, line {header.number}: two columns are named {name!r}.")

    dialect = _dialect(path, header, reading, is_tsv, path.stat().st_ctime_ns, path.stat().st_size)
    reader = csv.reader(_lines_below(path, header, reading), strict=True, **dialect)
    short, first_short = 0, ""
    try:
        while True:
            where = f"{path}, line {header.number + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            if any(cell.strip() for cell in cells[len(names) :]):
                cure = f"Quote cells that hold {header.delimiter!r}."
                raise UserError(f"{where}: more cells than the header's {len(names)}. {cure}")
            if len(cells) < len(names) and "".join(cells).strip():
                first_short = first_short or where
                short += 1
            if reading.rules > 1 and len(names) > 1 and [cell.lstrip("\ufeff") for cell in cells] == names:
                notices.remark(f"Not read: the lines of {path} that repeat its header")
            else:
                yield where, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
    except csv.Error as error:
        raise UserError(f'{where}: broken quoting ({error}). Write a quote inside a cell as "".') from error
    finally:  # also when a cap on rows ends the reading
        if short:
            notices.warn(
                f"{first_short}: fewer cells than the header's {len(names)}. The last ones are taken to be empty. "
                f"Such rows in this file: {short:,}."
            )


def _lines_below(path: Path, header: _Line, reading: Reading) -> Iterator[str]:
    return (line for number, line in numbered_lines(path, reading) if number > header.number)


@functools.lru_cache(maxsize=4096)
def _dialect(path: Path, header: _Line, reading: Reading, is_tsv: bool, *version: int) -> dict[str, Any]:
    delimiter = header.delimiter if len(header.cells) > 1 else _NO_DELIMITER
    # Spreadsheets quote the cells of a TSV file. Most other programs do not, and a quote is then just text.
    if is_tsv and not _is_quoted(path, header, reading, delimiter):
        return {"delimiter": delimiter, "quoting": csv.QUOTE_NONE}
    if is_tsv or reading.rules == 1:
        return {"delimiter": delimiter}
    # A space that starts a cell is text, as in a completion, unless the file shows that it is typed after commas.
    is_spaced = header.text.count(f"{delimiter} ") >= len(header.cells) - 1 > 0
    cells = itertools.chain.from_iterable(csv.reader(_lines_below(path, header, reading), delimiter=delimiter))
    return {"delimiter": delimiter, "skipinitialspace": is_spaced or any(map(_SPACED_QUOTE.fullmatch, cells))}


def _is_quoted(path: Path, header: _Line, reading: Reading, delimiter: str) -> bool:
    reader = csv.reader(_lines_below(path, header, reading), delimiter=delimiter, strict=True)
    try:
        joins_lines = sum(1 for _ in reader) < reader.line_num
    except csv.Error:
        return False
    # If each line is a whole row by itself, quotes that would join lines have met by chance.
    counts = (line.count(delimiter) for line in _lines_below(path, header, reading) if line.strip())
    return not (joins_lines and len(header.cells) > 1 and all(count == len(header.cells) - 1 for count in counts))
