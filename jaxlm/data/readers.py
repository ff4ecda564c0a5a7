"""One reader for each file format. Each yields rows that know where they came from."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.data.text_files import BLOCK, MAX_RECORD, numbered_lines, open_bytes, open_text
from jaxlm.errors import UserError, first_line, require

SEPARATOR = "<|endoftext|>"  # a line that reads this ends a document in a text file
_SEPARATOR_LINE = re.compile(rf"^[ \t]*{re.escape(SEPARATOR)}[ \t]*$\n?", re.MULTILINE)
TITLE_LINES = 20  # how far down a table's header may be
TABLES = "A table is known by its extension, such as .jsonl or .csv."


class Row(NamedTuple):
    where: str  # for messages: "a.csv, line 3"
    cells: dict[str, Any] | str  # a text file's document has no columns


def column_key(name: str) -> str:
    """A column's name without the differences that people do not mean."""
    return name.strip().casefold()


def format_of(path: Path) -> str:
    """The file's extension, in lower case and without .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_text(path: Path) -> bool:
    return READERS.get(format_of(path), read_text) is read_text


def read_rows(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """A file's rows. A table's header is the first line that has one of the `wanted` columns."""
    return READERS.get(format_of(path), read_text)(path, wanted)


def text_blocks(path: Path) -> Iterator[str]:
    """A text file in blocks that end, where they can, with a line."""
    with open_text(path) as file:
        while block := file.read(BLOCK):
            yield block + file.readline(BLOCK)


def has_separator(blocks: Iterable[str]) -> bool:
    return any(SEPARATOR in block and _SEPARATOR_LINE.search(block) for block in blocks)


def split_documents(blocks: Iterable[str], name: str) -> Iterator[Row]:
    """The documents of a text. The line break before a separator belongs to the separator."""
    parts: list[str] = []
    line = 1
    for block in blocks:
        *ended, rest = _SEPARATOR_LINE.split(block)
        for part in ended:
            text, parts = "".join([*parts, part]), []
            yield Row(f"{name}, line {line}", text.removesuffix("\n"))
            line += text.count("\n") + 1
        parts.append(rest)
    if (text := "".join(parts)) or line == 1:
        yield Row(f"{name}, line {line}", text if line == 1 else text.removesuffix("\n"))


def read_text(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    return split_documents(text_blocks(path), str(path))


def read_json_lines(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """One row a line, or a list of rows that was saved under this extension."""
    with open_text(path) as file:
        is_list = file.read(BLOCK).lstrip().startswith("[")
    return read_json(path, wanted) if is_list else _json_lines(path)


def _json_lines(path: Path) -> Iterator[Row]:
    for number, line in numbered_lines(path):
        if line := line.lstrip("\ufeff").strip():  # files that were joined keep their byte order marks
            yield _json_row(_parse_json(line, path, number), f"{path}, line {number}")


def read_json(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """A list of rows, an object that holds one such list, or one row a line."""
    with open_text(path) as file:
        lines = list(itertools.islice(filter(None, map(str.strip, file)), 2))
    if not lines or (len(lines) == 2 and lines[0].endswith("}") and lines[1].startswith("{")):
        yield from _json_lines(path)
        return
    with open_text(path) as file:
        value = _parse_json(file.read(), path, 1)
    if isinstance(value, dict) and not any(column_key(x) in wanted and not _is_rows(value[x]) for x in value):
        lists = [item for item in value.values() if isinstance(item, list)]
        value = lists[0] if len(lists) == 1 else value
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        yield _json_row(item, f"{path}, row {number}")


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _parse_json(text: str, path: Path, first_line_number: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        line = first_line_number + error.lineno - 1
        raise UserError(f"{path}, line {line}: not valid JSON ({error.msg}, column {error.colno}).") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}, line {first_line_number}: JSON that is nested too deeply or too large.") from error


def _json_row(value: Any, where: str) -> Row:
    require(isinstance(value, dict | str | None), f'{where}: expected an object such as {{"text": "..."}}.')
    return Row(where, value or "")


def read_table(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """CSV or TSV. Cells stay text, so "NA" and "007" arrive as typed."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    header_line, delimiter, header = _find_header(path, wanted)
    names = [column_key(name) for name in header]
    for name in wanted:
        require(names.count(name) < 2, f"{path}, line {header_line}: two columns are named {name!r}.")

    def lines() -> Iterator[str]:
        return (line for number, line in numbered_lines(path) if number > header_line)

    # Spreadsheets quote the cells of a TSV file. Most other programs do not, and a quote is then just text.
    literal = format_of(path) == ".tsv" and not _is_quoted(lines, delimiter, len(header))
    reader = csv.reader(lines(), delimiter=delimiter, strict=True, quoting=csv.QUOTE_NONE if literal else 0)
    while True:
        where = f"{path}, line {header_line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UserError(f'{where}: broken quoting ({error}). Write a quote inside a cell as "".') from error
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{where}: more cells than the header's {len(header)}. Quote cells that hold {delimiter!r}."
            )
        yield Row(where, dict(itertools.zip_longest(header, cells[: len(header)], fillvalue="")))


def _find_header(path: Path, wanted: Collection[str]) -> tuple[int, str, list[str]]:
    """The header's line, delimiter and names. With no wanted column in sight, the first line that has any text."""
    candidates: list[tuple[bool, int, int, int, str, list[str]]] = []
    for number, line in itertools.islice(numbered_lines(path), TITLE_LINES):
        for delimiter in "\t,;|" if format_of(path) == ".tsv" else ",;\t|":
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if any(name.strip() for name in names):
                found = any(column_key(name) in wanted for name in names)
                candidates.append((not found, number, -len(names), len(candidates), delimiter, names))
    if not candidates:
        return TITLE_LINES, ",", []
    _, number, _, _, delimiter, names = min(candidates)
    return number, delimiter if len(names) > 1 else "\x1f", names  # one column is never split


def _is_quoted(lines: Callable[[], Iterable[str]], delimiter: str, width: int) -> bool:
    reader = csv.reader(lines(), delimiter=delimiter, strict=True)
    try:
        joins_lines = sum(1 for _ in reader) < reader.line_num
    except csv.Error:
        return False
    # If each line is a whole row by itself, quotes that would join lines have met by chance.
    return not (joins_lines and width > 1 and all(x.count(delimiter) == width - 1 for x in lines() if x.strip()))


def read_columnar(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """Parquet or Arrow, a batch of rows at a time."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open_bytes(path) as file:
        try:
            magic = file.peek(6)
            if format_of(path) == ".parquet":
                batches = pq.ParquetFile(file).iter_batches(batch_size=256, use_threads=False)
            elif magic.startswith(b"ARROW1"):
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
            yield from numbered_rows((row for batch in batches for row in batch.to_pylist()), str(path))
        except pa.ArrowException as error:
            raise UserError(f"Cannot read {path}: {first_line(error)}") from error


def numbered_rows(rows: Iterable[dict[str, Any]], name: str) -> Iterator[Row]:
    return (Row(f"{name}, row {number}", cells) for number, cells in enumerate(rows, 1))


READERS: dict[str, Callable[[Path, Collection[str]], Iterator[Row]]] = {
    ".txt": read_text,
    ".md": read_text,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_columnar,
    ".arrow": read_columnar,
}
