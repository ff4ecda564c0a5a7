"""Prompts from a file or standard input, through the same readers as training data."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxlm.console import log
from jaxlm.data import readers, sources
from jaxlm.data.documents import cell_text
from jaxlm.errors import UserError, require

USUAL_COLUMNS = ("prompt", "input", "text", "source", "content")  # beside "text", "source" says where it is from


def read_prompts(spec: str, column: str = "") -> list[str]:
    """A text's lines (or its documents, if it has separators), or one column of a table. "-" is standard input."""
    if spec != "-":
        return _read(spec, spec, column)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "standard input"
        with path.open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        if column:  # then it is a table
            is_json = next(readers.text_blocks(path), "").lstrip().startswith(("{", "["))
            path = path.rename(path.with_suffix(".json" if is_json else ".csv"))
        return _read(str(path), path.stem, column)


def _read(spec: str, name: str, column: str) -> list[str]:
    source = sources.scoring_split(spec)
    require(not (column and source.blocks), f"{name} is plain text, which has no column {column!r}. {readers.TABLES}")
    found = list(_prompts(source, (readers.column_key(column),) if column else USUAL_COLUMNS))
    prompts = [prompt for prompt in found if prompt.strip()]
    require(prompts, f"{name} holds no prompts.")
    if len(prompts) < len(found):
        log.info(f"Skipped {len(found) - len(prompts)} empty rows of {name}.")
    return prompts


def _prompts(source: sources.Source, columns: tuple[str, ...]) -> Iterator[str]:
    by_line = source.blocks is not None and not readers.has_separator(source.blocks())
    for row in source.rows(columns):
        if isinstance(row.cells, str):
            yield from row.cells.removesuffix("\n").split("\n") if by_line else [row.cells]
            continue
        cells = {readers.column_key(name): value for name, value in row.cells.items()}
        column = next((name for name in columns if name in cells), None)
        if column is None:
            names = ", ".join(map(repr, row.cells))
            raise UserError(f"{row.where}: no column {columns[0]!r}. Its columns are {names}. Set --input_column.")
        yield cell_text(cells, column, row.where)
