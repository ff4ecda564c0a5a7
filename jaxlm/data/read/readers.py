"""One reader for each file format. Each yields rows that know where they came from."""

import itertools
import json
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.data.read.chats import is_chat
from jaxlm.data.read.shards import is_shard
from jaxlm.data.read.tables import column_key, table_rows
from jaxlm.data.read.text_files import BLOCK, format_of, numbered_lines, open_bytes, open_text
from jaxlm.errors import UserError, first_line, require
from jaxlm.util import notices

SEPARATOR = "<|endoftext|>"  # a line that reads this ends a document in a text file
_SEPARATOR_LINE = re.compile(rf"^[ \t]*{re.escape(SEPARATOR)}[ \t]*$\n?", re.MULTILINE)
_CONTROL = re.compile("[\0-\7\x0e-\x1a]")  # without white space, escape codes and separators
TABLES = "A table is known by its extension, such as .jsonl or .csv."
FORMATS = {  # each extension's kind of file. The last three kinds also name datasets' loaders.
    **dict.fromkeys((".txt", ".md"), "text"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
LONG = 2**22  # characters of one document that are held in memory


class Opening:
    """All but the end of a very long document. It waits in a file, so that memory stays flat."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogatepass", newline="")  # noqa: SIM115
        self.lines = 0

    def add(self, text: str) -> None:
        self._file.write(text)
        self.lines += text.count("\n")

    def __iter__(self) -> Iterator[str]:
        self._file.seek(0)
        while block := self._file.read(BLOCK):
            yield block


class Row(NamedTuple):
    where: str  # for messages: "a.csv, line 3"
    cells: dict[str, Any] | str  # a text file's document has no columns
    opening: Opening | None = None  # what comes before that text


def kind_of(path: Path) -> str:
    """A value of FORMATS, or "shard". A file with an unknown extension is text."""
    return "shard" if is_shard(path) else FORMATS.get(format_of(path), "text")


def read_rows(path: Path, wanted: Collection[str], encoding: str) -> Iterator[Row]:
    """A file's rows. The `wanted` columns help to find a table's header."""
    kind = kind_of(path)
    if kind == "table":
        return itertools.starmap(Row, table_rows(path, wanted, encoding))
    if kind == "json":
        return _json_rows(path, wanted, encoding)
    if kind in ("parquet", "arrow"):
        return _columnar_rows(path)
    return split_documents(text_blocks(path, encoding), str(path))


def text_blocks(path: Path, encoding: str) -> Iterator[str]:
    """A text file in blocks that end, where they can, with a line."""
    with open_text(path, encoding) as file:
        while block := file.read(BLOCK):
            sample = block[:4096]
            is_binary = len(_CONTROL.findall(sample)) > max(len(sample) / 20, 8)
            require(not is_binary, f"{path} holds binary data, not text.")
            yield block + file.readline(BLOCK)


def has_separator(blocks: Iterable[str]) -> bool:
    return any(SEPARATOR in block and _SEPARATOR_LINE.search(block) for block in blocks)


def split_documents(blocks: Iterable[str], name: str) -> Iterator[Row]:
    """The documents of a text. The line break before a separator belongs to the separator."""
    parts: list[str] = []
    opening = None
    line = 1
    for block in blocks:
        *ended, rest = _SEPARATOR_LINE.split(block)
        for part in ended:
            text = "".join([*parts, part])
            yield Row(f"{name}, line {line}", text.removesuffix("\n"), opening)
            line += text.count("\n") + 1 + (opening.lines if opening else 0)
            parts, opening = [], None
        if rest and sum(map(len, parts)) > LONG:
            opening = opening or Opening()
            opening.add("".join(parts))
            parts = []
        parts.append(rest)
    if (text := "".join(parts)) or line == 1:
        yield Row(f"{name}, line {line}", text if line == 1 else text.removesuffix("\n"), opening)


def _json_rows(path: Path, wanted: Collection[str], encoding: str) -> Iterator[Row]:
    """One row a line, a list of rows, or an object that holds one such list."""
    if _has_json_lines(path, encoding):
        for number, line in numbered_lines(path, encoding):
            if line := line.lstrip("\ufeff").strip():  # joined files keep their byte order marks
                yield _json_row(_parse_json(line, path, number), f"{path}, line {number}")
        return
    with open_text(path, encoding) as file:
        value = _parse_json(file.read(), path, 1)
    if isinstance(value, dict):
        value = _list_inside(value, wanted, path)
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        yield _json_row(item, f"{path}, row {number}")


def _has_json_lines(path: Path, encoding: str) -> bool:
    """People save lines as .json, and lists as .jsonl."""
    with open_text(path, encoding) as file:
        if format_of(path) != ".json" and not file.read(BLOCK).lstrip().startswith("["):
            return True
    with open_text(path, encoding) as file:
        lines = list(itertools.islice(filter(None, map(str.strip, file)), 2))
    return not lines or (len(lines) == 2 and lines[0][-1] + lines[1][0] in ("}{", "]["))


def _list_inside(value: dict[str, Any], wanted: Collection[str], path: Path) -> Any:
    """An object's one list of rows. Or the object, if it is a row itself."""
    is_row = any(column_key(key) in wanted and not _is_rows(x) for key, x in value.items())
    lists = [key for key, item in value.items() if isinstance(item, list)]
    if is_row or len(lists) != 1 or is_chat(value[lists[0]]):
        return value
    if others := [repr(key) for key in value if key not in lists]:
        listed = notices.some(others)
        notices.remark(f"Not read from {path}, beside its list {lists[0]!r}: {listed}")
    return value[lists[0]]


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _parse_json(text: str, path: Path, first_line_number: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line_number + error.lineno - 1}"
        raise UserError(f"{where}: not valid JSON ({error.msg}, column {error.colno}).") from error
    except (RecursionError, ValueError) as error:
        where = f"{path}, line {first_line_number}"
        raise UserError(f"{where}: JSON that is nested too deeply or too large.") from error


def _json_row(value: Any, where: str) -> Row:
    if is_chat(value):
        return Row(where, {"messages": value})
    if not isinstance(value, dict | str | None):
        raise UserError(f'{where}: expected an object such as {{"text": "..."}}.')
    return Row(where, value or "")


def _columnar_rows(path: Path) -> Iterator[Row]:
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
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from numbered_rows(rows, str(path))
        except pa.ArrowException as error:
            raise UserError(f"Cannot read {path}: {first_line(error)}") from error


def numbered_rows(rows: Iterable[dict[str, Any]], name: str) -> Iterator[Row]:
    return (Row(f"{name}, row {number}", cells) for number, cells in enumerate(rows, 1))
