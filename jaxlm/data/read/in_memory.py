"""Data that a Python program holds, as the splits of a source."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from jaxlm.data.read.folders import canonical_split
from jaxlm.data.read.readers import Row
from jaxlm.data.read.sources import Source
from jaxlm.errors import require

GIVEN_DATA = "the given data"  # its name, in messages and in config.json
_FORMS = "a list of strings or of dicts, a Dataset, a DataFrame, or a dict of those with a 'train' split"


def splits_of(data: Any) -> dict[str, Source]:
    if not isinstance(data, Mapping):
        return {"train": _source(data, GIVEN_DATA)}
    splits = {canonical_split(str(name)): rows for name, rows in data.items()}
    names = ", ".join(map(repr, data))
    require("train" in splits, f"data must be {_FORMS}. This dict has {names or 'nothing'}.")
    require(len(splits) == len(data), f"Two of data's splits mean the same: {names}.")
    return {name: _source(rows, f"{GIVEN_DATA} ({name})") for name, rows in splits.items()}


def _source(rows: Any, name: str) -> Source:
    cure = "Give one text as text=, or a file as data.train in the config."
    require(not isinstance(rows, str), f"data takes rows. {cure}")
    is_listed = isinstance(rows, Iterable) and not isinstance(rows, bytes | set | frozenset | Mapping)
    require(is_listed, f"data must be {_FORMS}, not {type(rows).__name__}.")
    if hasattr(rows, "to_records"):  # a DataFrame would list its columns' names
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    elif isinstance(rows, Iterator):
        rows = list(rows)
    require(hasattr(rows, "__len__"), f"data is read several times, so it must have a length. Give {_FORMS}.")

    def read(wanted: Collection[str] = ()) -> Iterator[Row]:
        for number, row in enumerate(rows, 1):
            where = f"{name}, row {number}"
            require(isinstance(row, str | Mapping), f"{where} must be a string or a dict, not {type(row).__name__}.")
            yield Row(where, row if isinstance(row, str) else {str(key): _plain(x) for key, x in row.items()})

    content = hashlib.sha256()
    for row in read():
        content.update(json.dumps(row.cells, default=repr).encode())
    return Source(name, [name, content.hexdigest()], read, size=len(rows))


def _plain(cell: Any) -> Any:
    """Arrays and tuples as the lists that a file would have."""
    if isinstance(cell, list | tuple):
        return [_plain(item) for item in cell]
    return cell.tolist() if hasattr(cell, "tolist") else cell
