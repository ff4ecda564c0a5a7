"""The rows of a source that is read as training goes. Resuming rereads only the open shards."""

import contextlib
import glob
import heapq
import itertools
import random
import threading
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.data.options import DataConfig
from jaxlm.data.read import folders, hub_datasets, readers, sources
from jaxlm.data.read.columns import Columns
from jaxlm.data.read.documents import Documents
from jaxlm.errors import TrainingError, UserError, require
from jaxlm.util import hub, notices
from jaxlm.util.arithmetic import ceil_div
from jaxlm.util.console import log
from jaxlm.util.files import digest

FIRST_PAUSE = 1.0  # seconds before a stream is reopened; doubled each time
_STRICT = "Streamed files must be well formed, in UTF-8, and all have the same columns."
# Only a mixture's sources are streamed.
_SUBSET_KEY = 'its "subset" in data.mixture'
_SPLIT_KEY = 'its "split" in data.mixture'
# Each stream has a thread, and datasets does not promise to load in several at once.
_OPENING = threading.Lock()


class Position(NamedTuple):
    """A place in one pass over a stream. Checkpoints store it, under these names."""

    revision: str | None = None  # a Hub data set's commit
    file_sizes: str | None = None  # a digest, since local files have no commit to go back to
    row: int = 0  # how many have been read
    shard: int = 0  # the file to start from, or the group of files that are read at once
    shard_start: int = 0  # rows in the files before that
    shards: int | None = None  # how many files there were
    taken: Sequence[int] = ()  # rows read from each file of the group
    seed: int | None = None  # of this pass's order of files. None is their own order.

    def shuffled(self, config: DataConfig, seed: int) -> "Position":
        """With a cap the files keep their order, since it names a stream's first rows."""
        is_shuffled = config.shuffle and config.shuffle_shards and not config.max_rows
        return self._replace(seed=seed if is_shuffled else None)

    def next_pass(self) -> "Position":
        seed = None if self.seed is None else self.seed + 1
        return Position(self.revision, self.file_sizes, shards=self.shards, seed=seed)


def start_of(config: DataConfig, revision: str | None = None) -> Position:
    """Before the first row. A Hub data set is pinned to `revision`, or to its latest commit."""
    if paths := local_files(config):
        return Position(file_sizes=digest([path.stat().st_size for path in paths]))
    with hub.explained(config.train):
        return Position(revision or _open_builder(config, None).hash)


def source_hash(config: DataConfig, start: Position) -> str:
    return start.revision or folders.sampled_hash(local_files(config))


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
            with contextlib.closing(_rows_from(dataset, position, config.shuffle_shards)) as rows:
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


def _rows_from(
    dataset: Any,
    at: Position,
    at_once: int,
) -> Generator[tuple[Any, Position], None, None]:
    count = dataset.num_shards
    if at.shards not in (None, count):  # files have changed, or the cache stands in for the Hub
        if at.seed is not None and at.revision:
            cure = "Resume online if the run began so, or else offline."
            raise ConnectionError(f"it had {at.shards} shards, and now has {count}. {cure}")
        at = at._replace(row=at.row if at.seed is None else 0, shard=0, shard_start=0, taken=())
    at = at._replace(shards=count)
    for group in _groups(count, at.seed, at_once)[at.shard :]:
        shards = [dataset.shard(count, number) for number in group]
        taken = list(at.taken) or [at.row - at.shard_start] * len(shards)
        with contextlib.ExitStack() as stack:
            numbered = []
            for i, shard in enumerate(shards):
                rows = iter(shard.skip(taken[i]) if taken[i] else shard)
                stack.callback(rows.close)  # an open parquet reader can hold up the exit
                numbered.append(zip(itertools.count(taken[i]), itertools.repeat(i), rows))
            for _, i, cells in heapq.merge(*numbered):  # a row of each in turn
                taken[i] += 1
                at = at._replace(row=at.row + 1, taken=tuple(taken))
                yield cells, at
        size = sum(taken)
        if size and not at.taken:  # a bare count of rows may lie beyond this shard's end
            size = sum(1 for _ in shards[0])
        at = at._replace(shard=at.shard + 1, shard_start=at.shard_start + size, taken=())


def _groups(count: int, seed: int | None, at_once: int) -> list[list[int]]:
    """The shards' numbers, in the order of reading. Those in one group are read at once."""
    if seed is None:
        return [[number] for number in range(count)]
    draw = random.Random(seed).random  # the one method whose numbers every Python keeps
    order = sorted(range(count), key=lambda _: draw())
    groups = ceil_div(count, at_once)
    return [order[i::groups] for i in range(groups)]


def _open(config: DataConfig, revision: str | None) -> Any:
    """A `datasets.IterableDataset`, not shuffled."""
    import datasets

    spec = config.train
    paths = local_files(config)
    if not paths:
        builder = _open_builder(config, revision)
        splits = hub_datasets.split_sizes(builder)
        split = sources.choose_split(splits, spec, config.split, _SPLIT_KEY)
        return builder.as_streaming_dataset(split)
    loader, *others = set(map(readers.kind_of, paths))
    problem = f"{spec}: streaming takes JSON, parquet or Arrow files."
    require(loader in ("json", "parquet", "arrow") and not others, problem)
    # datasets fails on an empty file, with an error that says nothing.
    patterns = [glob.escape(str(path)) for path in paths if path.stat().st_size]
    require(patterns, f"{spec} is empty.")
    return datasets.load_dataset(loader, data_files=patterns, split="train", streaming=True)


def _open_builder(config: DataConfig, revision: str | None) -> Any:
    return hub_datasets.open_builder(config.train, config.subset, revision, _SUBSET_KEY)


def local_files(config: DataConfig) -> list[Path]:
    """Those of the split. Empty for a Hub data set."""
    with notices.Notices(quiet=True):  # each pass opens the stream again
        splits = folders.file_splits(config.train)
    if not splits:
        return []
    return splits[sources.choose_split(splits, config.train, config.split, _SPLIT_KEY)]
