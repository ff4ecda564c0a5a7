"""CSV and TSV as people save them: any usual delimiter, a title above the header, and so on."""

import csv
import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from jaxlm.data.read.text_files import MAX_RECORD, numbered_lines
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
        has_names = len(self.cells) > 1 and all(cell.strip() for cell in self.cells[1:])
        return has_names and not self.has_number

    def names_any(self, wanted: Collection[str]) -> bool:
        return any(column_key(cell) in wanted for cell in self.cells)


class _Start:
    """A table's first lines, among which is its header."""

    def __init__(self, path: Path, encoding: str, delimiters: str) -> None:
        self._path = path
        first = itertools.islice(numbered_lines(path, encoding), 2 * TITLE_LINES)
        self._texts = [text for _, text in first]
        numbered = enumerate(self._texts[:TITLE_LINES], 1)
        lines = (_Line(number, text, x) for number, text in numbered for x in delimiters)
        self._lines = sorted((x for x in lines if x.filled), key=lambda x: (x.number, -len(x.cells)))

    def header(self, wanted: Collection[str]) -> _Line | None:
        """Usually the first line to name a wanted column, or else the first with any text."""
        if not self._lines:
            return None
        found = next((line for line in self._lines if line.names_any(wanted)), self._lines[0])
        # A wanted word may also be a value below the header, or a title above it.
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
                        f"{self._path}: line {found.number} or line {line.number} may be the "
                        "header. Delete what is above the header, or quote cells that hold "
                        f"{line.delimiter!r}.",
                    )
                    return line
        return found

    def _rows_below(self, line: _Line) -> list[list[str]]:
        below = self._texts[line.number :]
        reader = csv.reader(below, delimiter=line.delimiter, skipinitialspace=True)
        return [cells for cells in reader if "".join(cells).strip()]

    def _fits(self, line: _Line) -> bool:
        rows = self._rows_below(line)
        return sum(len(cells) == len(line.cells) for cells in rows) > 0.6 * len(rows)

    def _heads_numbers(self, line: _Line) -> bool:
        columns = zip(*(cells for cells in self._rows_below(line) if len(cells) == len(line.cells)))
        return any(all(map(_NUMBER.fullmatch, column)) for column in columns)

    def _follows_gap(self, line: _Line) -> bool:
        return line.number > 1 and not self._texts[line.number - 2].strip(f" \n{line.delimiter}")


def table_rows(
    path: Path,
    wanted: Collection[str],
    encoding: str,
    is_tsv: bool,
) -> Iterator[tuple[str, Any]]:
    """Each row's place and cells. Cells stay text, so "NA" and "007" arrive as typed."""
    # The limit is the whole process's. Readers overlap, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    header = _Start(path, encoding, "\t,;|" if is_tsv else ",;\t|").header(wanted)
    if header is None:
        return
    if header.number > 1:
        where = f"{path}, which is line {header.number}"
        notices.remark(f"Not read: what stands above the header of {where}")
    names = header.cells
    for name in wanted:
        is_single = [column_key(x) for x in names].count(name) < 2
        require(is_single, f"{path}, line {header.number}: two columns are named {name!r}.")

    version = path.stat().st_ctime_ns, path.stat().st_size
    dialect = _dialect(path, header, encoding, is_tsv, version)
    reader = csv.reader(_lines_below(path, header, encoding), strict=True, **dialect)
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


def _lines_below(path: Path, header: _Line, encoding: str) -> Iterator[str]:
    return (line for number, line in numbered_lines(path, encoding) if number > header.number)


@functools.lru_cache(maxsize=4096)
def _dialect(path: Path, header: _Line, encoding: str, is_tsv: bool, version: Any) -> Any:
    """The options for `csv.reader`."""
    delimiter = header.delimiter if len(header.cells) > 1 else _NO_DELIMITER
    # Spreadsheets quote a TSV file's cells. Most other programs do not, and a quote is then text.
    if is_tsv and not _is_quoted(path, header, encoding, delimiter):
        return {"delimiter": delimiter, "quoting": csv.QUOTE_NONE}
    if is_tsv:
        return {"delimiter": delimiter}
    # A space that starts a cell is text, as in a completion, unless one follows every comma.
    is_spaced = header.text.count(f"{delimiter} ") >= len(header.cells) - 1 > 0
    rows = csv.reader(_lines_below(path, header, encoding), delimiter=delimiter)
    is_spaced = is_spaced or any(_SPACED_QUOTE.fullmatch(cell) for row in rows for cell in row)
    return {"delimiter": delimiter, "skipinitialspace": is_spaced}


def _is_quoted(path: Path, header: _Line, encoding: str, delimiter: str) -> bool:
    reader = csv.reader(_lines_below(path, header, encoding), delimiter=delimiter, strict=True)
    try:
        joins_lines = sum(1 for _ in reader) < reader.line_num
    except csv.Error:
        return False
    # If each line is a whole row by itself, quotes that would join lines have met by chance.
    lines = filter(str.strip, _lines_below(path, header, encoding))
    gaps = len(header.cells) - 1
    return not (joins_lines and gaps and all(line.count(delimiter) == gaps for line in lines))
