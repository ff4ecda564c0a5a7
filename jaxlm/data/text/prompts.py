"""Prompts from a file or standard input, through the same readers as training data."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxlm.data.options import check_encoding
from jaxlm.data.read import readers, sources
from jaxlm.data.read.documents import cell_text
from jaxlm.data.read.tables import column_key
from jaxlm.errors import UserError, require
from jaxlm.util import notices
from jaxlm.util.console import log

# "text" comes before "source", which beside it says where the text is from.
USUAL_COLUMNS = ("prompt", "input", "text", "source", "content")


def read_prompts(spec: str, column: str = "", encoding: str = "") -> list[str]:
    """A text's lines or documents, or one column of a table. "-" is standard input."""
    check_encoding(encoding)
    with notices.Notices() as heard, tempfile.TemporaryDirectory() as folder:
        if spec == "-":
            path = _save_input(Path(folder), bool(column), encoding)
            prompts = _read(str(path), path.stem, column, encoding)
        else:
            prompts = _read(spec, spec, column, encoding)
    for remark in heard.remarks:
        log.info(remark)
    return prompts


def _save_input(folder: Path, is_table: bool, encoding: str) -> Path:
    path = folder / "standard input"
    with path.open("wb") as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
    if not is_table:
        return path
    is_json = next(readers.text_blocks(path, encoding), "").lstrip().startswith(("{", "["))
    return path.rename(path.with_suffix(".json" if is_json else ".csv"))


def _read(spec: str, name: str, column: str, encoding: str) -> list[str]:
    source = sources.scoring_split(spec, encoding=encoding)
    problem = f"{name} is plain text, which has no column {column!r}. {readers.TABLES}"
    require(not (column and source.blocks), problem)
    found = list(_prompts(source, (column_key(column),) if column else USUAL_COLUMNS))
    prompts = [prompt for prompt in found if prompt.strip()]
    require(prompts, f"{name} holds no prompts.")
    if len(prompts) < len(found):
        log.info(f"Skipped {len(found) - len(prompts)} empty rows of {name}.")
    return prompts


def _prompts(source: sources.Source, columns: tuple[str, ...]) -> Iterator[str]:
    by_line = source.blocks is not None and not readers.has_separator(source.blocks())
    for row in source.rows(columns):
        if isinstance(row.cells, str):
            text = "".join([*(row.opening or ()), row.cells])
            yield from text.removesuffix("\n").split("\n") if by_line else [text]
            continue
        cells = {column_key(name): value for name, value in row.cells.items()}
        column = next((name for name in columns if name in cells), None)
        if column is None:
            names = ", ".join(map(repr, row.cells))
            problem = f"no column {columns[0]!r}. Its columns are {names}"
            raise UserError(f"{row.where}: {problem}. Set --input_column.")
        yield cell_text(cells, column, row.where)
