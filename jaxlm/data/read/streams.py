"""The rows of a source that is read as training goes. Resuming reads one shard again, at most."""

import contextlib
import glob
import itertools
import threading
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.data.options import DataConfig
from jaxlm.data.read import folders, hub_datasets, readers, sources
from jaxlm.data.read.documents import Columns, Documents
from jaxlm.errors import TrainingError, UserError, require
from jaxlm.util import hub, notices
from jaxlm.util.console import log
from jaxlm.util.files import digest

FIRST_PAUSE = 1.0  # seconds before a stream is reopened; doubled each time
_STRICT = "Streamed files must be well formed, in UTF-8, and all have the same columns."
# Only a mixture's sources are streamed.
_SUBSET_KEY = 'its "subset" in data.mixture'
_SPLIT_KEY = 'its "split" in data.mixture'
# Each stream has a thread, and datasets does not promise to load in several at once.
_OPENING = threading.Lock()
_LOADERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}


class Position(NamedTuple):
    """A place in one pass over a stream. Checkpoints store it, under these names."""

    revision: str | None = None  # a Hub data set's commit
    file_sizes: str | None = None  # a digest, since local files have no commit to go back to
    row: int = 0  # how many have been read
    shard: int = 0  # the file to start from
    shard_start: int = 0  # rows in the files before that one
    shards: int | None = None  # how many files there were


def start_of(config: DataConfig, revision: str | None = None) -> Position:
    """Before the first row. A Hub data set is pinned to `revision`, or to its latest commit."""
    if paths := _local_files(config):
        return Position(file_sizes=digest([path.stat().st_size for path in paths]))
    with hub.explained(config.train):
        return Position(revision or _open_builder(config, None).hash)


def source_hash(config: DataConfig, start: Position) -> str:
    return start.revision or folders.sampled_hash(_local_files(config))


def first_documents(config: DataConfig, columns: Columns, count: int, start: Position) -> Documents:
    """The start of a stream, held in memory."""
    try:
        with contextlib.closing(read_rows(config, start, threading.Event())) as rows:
            first = (row for row, _ in itertools.islice(rows, count))
            documents = list(columns.read_all(first, config.train))
    except TrainingError as error:  # no run has begun, so it is the input that is wrong
        raise UserError(str(error)) from error
    require(not all(document.is_empty for document in documents), f"{config.train} is empty.")
    signature = digest([document.fingerprint(0) for document in documents])
    return Documents(config.train, signature, lambda: documents, lambda: source_hash(config, start))


def read_rows(
    config: DataConfig,
    position: Position,
    closing: threading.Event,
) -> Generator[tuple[readers.Row, Position], None, None]:
    """The rest of a pass, each row with the position after it.

    A stream that fails is reopened where it stopped, until another thread sets `closing`.
    """
    failures = 0  # in a row
    while True:
        dataset = None
        try:
            with _OPENING:
                dataset = _open(config, position.revision)
            left = max(config.max_rows - position.row, 0) if config.max_rows else None
            with contextlib.closing(_rows_from(dataset, position)) as rows:
                for cells, position in itertools.islice(rows, left):
                    failures = 0
                    yield readers.Row(f"{config.train}, row {position.row}", cells), position
            return
        except UserError:
            raise
        except Exception as error:  # the HTTP clients' errors share no narrower base class
            problem = f"Reading {config.train} failed after {position.row:,} rows: "
            problem += hub.explain(error)
            was_open = dataset is not None
            if failures == config.retries or not _may_pass(error, was_open):
                if was_open and isinstance(error, ValueError):
                    problem += f" {_STRICT}"
                raise TrainingError(problem) from error
            pause = FIRST_PAUSE * 2**failures
            failures += 1
            log.warning(f"{problem} Retry {failures} of {config.retries} in {pause:.0f} s.")
            if closing.wait(pause):
                raise TrainingError(problem) from error


def _may_pass(error: Exception, was_open: bool) -> bool:
    """Waiting mends neither bad content nor a wrong name. A mounted disk may come back."""
    if hub.network_cause(error) is not None:
        return hub.may_pass(error)
    return was_open and isinstance(error, OSError)


def _rows_from(dataset: Any, at: Position) -> Generator[tuple[Any, Position], None, None]:
    count = dataset.num_shards
    if at.shards not in (None, count):  # as when the cache stands in for the Hub
        at = at._replace(shard=0, shard_start=0)
    at = at._replace(shards=count)
    while at.shard < count:
        shard = dataset.shard(count, at.shard)
        skipped = at.row - at.shard_start
        # An open parquet reader can keep the process from exiting.
        with contextlib.closing(iter(shard.skip(skipped) if skipped else shard)) as rows:
            for cells in rows:
                at = at._replace(row=at.row + 1)
                yield cells, at
        size = at.row - at.shard_start
        if skipped and size == skipped:  # the position may lie beyond this shard's end
            size = sum(1 for _ in shard)
        at = at._replace(shard=at.shard + 1, shard_start=at.shard_start + size)


def _open(config: DataConfig, revision: str | None) -> Any:
    """A `datasets.IterableDataset`, not shuffled."""
    import datasets

    spec = config.train
    paths = _local_files(config)
    if not paths:
        builder = _open_builder(config, revision)
        splits = hub_datasets.split_sizes(builder)
        split = sources.training_split(splits, spec, config.split, _SPLIT_KEY)
        return builder.as_streaming_dataset(split)
    loader, *others = {_LOADERS.get(readers.format_of(path)) for path in paths}
    require(loader and not others, f"{spec}: streaming takes JSON, parquet or Arrow files.")
    # datasets fails on an empty file, with an error that says nothing.
    patterns = [glob.escape(str(path)) for path in paths if path.stat().st_size]
    require(patterns, f"{spec} is empty.")
    return datasets.load_dataset(loader, data_files=patterns, split="train", streaming=True)


def _open_builder(config: DataConfig, revision: str | None) -> Any:
    return hub_datasets.open_builder(config.train, config.subset, revision, _SUBSET_KEY)


def _local_files(config: DataConfig) -> list[Path]:
    """Those of the split. Empty for a Hub data set."""
    with notices.Notices(quiet=True):  # each pass opens the stream again
        splits = folders.file_splits(config.train)
    if not splits:
        return []
    return splits[sources.training_split(splits, config.train, config.split, _SPLIT_KEY)]
