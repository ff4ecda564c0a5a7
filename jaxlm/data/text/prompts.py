"""Prompts from a file or standard input, through the same readers as training data."""

import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.data.options import check_encoding
from jaxlm.data.read import readers, sources
from jaxlm.data.read.columns import cell_text
from jaxlm.data.read.tables import column_key
from jaxlm.errors import UserError, require
from jaxlm.util import notices
from jaxlm.util.console import log

# "text" comes before "source", which beside it says where the text is from.
USUAL_COLUMNS = ("prompt", "input", "text", "source", "content")


class Prompt(NamedTuple):
    text: str
    others: dict[str, Any]  # the rest of its row


def with_row(line: Mapping[str, Any], number: int, others: Mapping[str, Any]) -> dict[str, Any]:
    """A line of output, with what joins it to its input. A column whose name is taken gains a `_`."""
    joined = {"row": number, **line}
    for name, value in others.items():
        while name in joined:
            name += "_"
        if value is not ...:  # which stands for a data set's image or sound
            joined[name] = value
    return joined


def read_prompts(spec: str, column: str = "", encoding: str = "") -> list[Prompt]:
    """A text's lines or documents, or a table's rows, empty ones too. "-" is standard input."""
    check_encoding(encoding)
    name = "standard input" if spec == "-" else spec
    with notices.Notices() as heard, tempfile.TemporaryDirectory() as folder:
        if spec == "-":
            spec = str(_save_input(Path(folder, name), bool(column), encoding))
        source = sources.scoring_split(spec, encoding=encoding)
        problem = f"{name} is plain text, which has no column {column!r}. {readers.TABLES}"
        require(not (column and source.blocks), problem)
        prompts = list(_prompts(source, (column_key(column),) if column else USUAL_COLUMNS))
    empty = sum(not prompt.text.strip() for prompt in prompts)
    require(empty < len(prompts), f"{name} holds no prompts.")
    if empty:
        log.info(f"Nothing is written for {empty:,} empty rows of {name}.")
    for remark in heard.remarks:
        log.info(remark)
    return prompts


def _save_input(path: Path, is_table: bool, encoding: str) -> Path:
    with path.open("wb") as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
    if not is_table:
        return path
    is_json = next(readers.text_blocks(path, encoding), "").lstrip().startswith(("{", "["))
    return path.rename(path.with_suffix(".json" if is_json else ".csv"))


def _prompts(source: sources.Source, columns: tuple[str, ...]) -> Iterator[Prompt]:
    by_line = source.blocks is not None and not readers.has_separator(source.blocks())
    for row in source.rows(columns):
        if isinstance(row.cells, str):
            text = "".join([*(row.opening or ()), row.cells])
            texts = text.removesuffix("\n").split("\n") if by_line else [text]
            yield from (Prompt(text, {}) for text in texts)
            continue
        cells = {column_key(name): value for name, value in row.cells.items()}
        column = next((name for name in columns if name in cells), None)
        if column is None:
            names = ", ".join(map(repr, row.cells))
            problem = f"no column {columns[0]!r}. Its columns are {names}"
            raise UserError(f"{row.where}: {problem}. Set --input_column.")
        others = {name: x for name, x in row.cells.items() if column_key(name) != column}
        yield Prompt(cell_text(cells, column, row.where), others)
