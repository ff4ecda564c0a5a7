"""A source that is read as training goes. It resumes from its own state, at the same commit, without replaying."""

import glob
import itertools
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import grain

from jaxlm.data.options import RULES, DataConfig
from jaxlm.data.read import readers, sources
from jaxlm.data.read.documents import Columns, Document, Documents
from jaxlm.data.read.folders import file_splits
from jaxlm.data.text.corpus import describe_counts
from jaxlm.data.text.encoding import Encoder, Example
from jaxlm.data.text.tokenizer import UnknownCharacter
from jaxlm.errors import TrainingError, UserError, require
from jaxlm.util import hub, notices
from jaxlm.util.console import log
from jaxlm.util.files import digest

FIRST_PAUSE = 1.0  # seconds before a stream is reopened; doubled each time
BLOCK_DOCUMENTS = 64  # tokenised in one call, which spreads them over the cores
BLOCK_CHARACTERS = 2**19  # a block of long documents ends early, to bound the tokenizer's memory
_STRICT = "Streamed files must be well formed, in UTF-8, and all have the same columns."
_SUBSET_KEY = 'its "subset" in data.mixture'  # only a mixture's sources are streamed
_OPENING = threading.Lock()  # each stream has a thread, and datasets does not promise to load in several at once
_BUILDERS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet", ".arrow": "arrow"}

_Block = list[tuple[Document, dict[str, Any]]]  # each document, and the reader's state just after it
_Encoded = tuple[Example | None, dict[str, Any]]  # the same once tokenised; None if the document is dropped


def revision_of(config: DataConfig) -> str | None:
    """The commit that a streamed repository is at now. None for local files, and offline."""
    if _local_files(config.train, config.split, config.rules) or hub.is_offline():
        return None
    return hub.patiently(config.train, lambda: hub.commit_of(config.train))


def open_stream(spec: str, subset: str, split: str = "", revision: str | None = None, rules: int = RULES) -> Any:
    """A `datasets.IterableDataset`, not shuffled: its own shuffle loses the buffer on resuming."""
    if paths := _local_files(spec, split, rules):
        return _open_files(spec, paths)
    if hub.is_offline():  # a data set that was once downloaded whole is streamed from the cache
        builder = hub.cached_builder(spec, subset, revision)
        require(builder, f"Cannot stream {spec}: it is not a local path or in the cache, and HF_HUB_OFFLINE is set.")
        splits = builder.info.splits
    else:
        builder = hub.open_builder(spec, subset, hub.commit_of(spec, revision), key=_SUBSET_KEY)
        splits = builder.config.data_files
    return builder.as_streaming_dataset(_chosen_split(spec, split, [str(name) for name in splits]))


def _open_files(spec: str, paths: list[Path]) -> Any:
    builders = {_BUILDERS.get(readers.format_of(path)) for path in paths}
    require(None not in builders and len(builders) < 2, f"{spec}: streaming takes JSON, parquet or Arrow files.")
    # datasets fails on an empty file, with an error that says nothing.
    patterns = [glob.escape(str(path)) for path in paths if path.stat().st_size]
    require(patterns, f"{spec} is empty.")
    return hub.import_datasets().load_dataset(builders.pop(), data_files=patterns, split="train", streaming=True)


def _local_files(spec: str, split: str, rules: int) -> list[Path]:
    """Those of the split. Empty for a Hub data set."""
    with notices.Notices(quiet=True):  # each pass opens the stream again
        splits = file_splits(spec, rules)
    return splits[_chosen_split(spec, split, splits)] if splits else []


def _chosen_split(spec: str, split: str, splits: Collection[str]) -> str:
    if split:
        return sources.split_named(splits, spec, split)
    if len(splits) == 1:
        return next(iter(splits))
    require(
        "train" in splits, f'{spec} has no train split. Set its "split" in data.mixture to one of: {", ".join(splits)}.'
    )
    return "train"


def _start(revision: str | None) -> dict[str, Any]:
    """A reader's state before its first row."""
    return {"rows": 0, "dataset": None, "revision": revision}


class StreamReader:
    """One pass over a stream's documents, reopening the stream where it stopped if it fails."""

    def __init__(
        self,
        config: DataConfig,
        columns: Columns,
        state: dict[str, Any] | None = None,
        give_up: threading.Event | None = None,
        revision: str | None = None,
    ) -> None:
        """Another thread may set `give_up` to end the retries. A state's own revision wins over `revision`."""
        self._config, self._columns = config, columns
        self._give_up = give_up or threading.Event()
        state = state or _start(revision)
        revision = state.get("revision") or revision or revision_of(config)  # an older state has none
        self.state: dict[str, Any] = state | {"revision": revision}  # replaced after each row, never changed
        self._dataset: Any = None
        self._rows: Any = None

    def __iter__(self) -> Iterator[Document]:
        return self

    def __next__(self) -> Document:
        row = self.next_row()
        if row is None:
            raise StopIteration
        return self._columns.read(row)

    def next_row(self) -> readers.Row | None:
        config = self._config
        cells = None if self.state["rows"] >= config.max_rows > 0 else self._next_cells()
        if cells is None:
            self.close()
            return None
        self.state = self.state | {"rows": self.state["rows"] + 1, "dataset": self._dataset.state_dict()}
        return readers.Row(f"{config.train}, row {self.state['rows']}", cells)

    def close(self) -> None:
        if self._rows is not None:
            self._rows.close()  # an open parquet reader can keep the process from exiting
            self._rows = None

    def _next_cells(self) -> dict[str, Any] | None:
        config = self._config
        for attempt in itertools.count():
            try:
                if self._rows is None:
                    with _OPENING:
                        revision = self.state["revision"]
                        self._dataset = open_stream(config.train, config.subset, config.split, revision, config.rules)
                    if self.state["dataset"] is not None:
                        self._dataset.load_state_dict(self.state["dataset"])
                    self._rows = iter(self._dataset)
                return next(self._rows, None)
            except UserError:
                raise
            except Exception as error:  # the HTTP clients' errors share no narrower base class
                self.close()
                problem = f"Reading {config.train} failed after {self.state['rows']:,} rows: {hub.explain(error)}"
                if attempt == config.retries or not self._may_pass(error):
                    is_content = isinstance(error, ValueError) and self._dataset is not None
                    raise TrainingError(f"{problem} {_STRICT}" if is_content else problem) from error
                pause = max(hub.asked_wait(error), FIRST_PAUSE * 2**attempt)
                log.warning(f"{problem} Retry {attempt + 1} of {config.retries} in {pause:.0f} s.")
                if self._give_up.wait(pause):
                    raise TrainingError(problem) from error
        raise AssertionError

    def _may_pass(self, error: Exception) -> bool:
        """Bad content, or a wrong name at the very start, will not mend by waiting. A mounted disk may come back."""
        if hub.network_cause(error) is not None:
            return hub.may_pass(error)
        return isinstance(error, OSError) and self._dataset is not None


def first_documents(config: DataConfig, columns: Columns, count: int, revision: str | None = None) -> Documents:
    """The start of a stream, held in memory."""
    reader = StreamReader(config, columns, revision=revision)
    try:
        rows = itertools.islice(iter(reader.next_row, None), count)
        documents = list(columns.read_all(rows, config.train))
    except TrainingError as error:  # no run has begun, so it is the input that is wrong
        raise UserError(str(error)) from error
    finally:
        reader.close()
    require(not all(document.is_empty for document in documents), f"{config.train} is empty.")
    return Documents(config.train, digest([document.fingerprint(0) for document in documents]), lambda: documents)


class Stream(grain.IterDataset):
    """A stream's examples, over and over, all from one commit: `revision`, or else the latest."""

    def __init__(
        self,
        config: DataConfig,
        columns: Columns,
        encoder: Encoder,
        is_held: Callable[[Document], bool],
        revision: str | None = None,
    ) -> None:
        super().__init__()
        self.revision = revision or revision_of(config)
        self.config, self.columns, self.encoder, self.is_held = config, columns, encoder, is_held

    def __iter__(self) -> grain.DatasetIterator:
        return _ReadAhead(_StreamIterator(self), self.config.shuffle_window)


class _ReadAhead(grain.experimental.ThreadPrefetchDatasetIterator):
    """A thread prepares the next shuffle window while this one is in use, so that a refill finds it ready."""

    def __init__(self, examples: "_StreamIterator", window: int) -> None:
        super().__init__(examples, window)
        self._give_up = examples.give_up

    def close(self) -> None:
        self._give_up.set()  # closing waits for the thread, which may be retrying rows that nobody will need
        super().close()


class _StreamIterator(grain.DatasetIterator):
    """Reads and tokenises a block at a time. Its state is still that of the last example that it gave out."""

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self.give_up = threading.Event()
        self._stream = stream
        self._encoder = _BlockEncoder(stream.encoder)
        paths = _local_files(stream.config.train, stream.config.split, stream.config.rules)
        self._sizes = digest([path.stat().st_size for path in paths])
        self._begin(_start(stream.revision))

    def __next__(self) -> Example:
        for _ in range(2):  # the rest of this pass, then a whole one
            for example, state in self._examples:
                if example is not None:
                    self._state = state
                    return example
            self._begin(_start(self._state["revision"]))
        raise UserError(f"{self._stream.config.train} has no usable row for training. See data.min_tokens.")

    def _begin(self, state: dict[str, Any]) -> None:
        stream = self._stream
        self._reader = StreamReader(stream.config, stream.columns, state, self.give_up, stream.revision)
        self._state = self._reader.state
        block_size = min(BLOCK_DOCUMENTS, stream.config.shuffle_window)  # a small window asks for little memory
        blocks = _blocks(self._reader, stream.is_held, block_size)
        self._examples: Iterator[_Encoded] = itertools.chain.from_iterable(map(self._encoder, blocks))

    def get_state(self) -> dict[str, Any]:
        return self._state | {"sizes": self._sizes}

    def set_state(self, state: dict[str, Any]) -> None:
        if state.get("sizes", self._sizes) != self._sizes:  # local files have no commit to go back to
            log.warning(f"The files of {self._stream.config.train} have changed, so the run goes on with other rows.")
        self._reader.close()
        self._begin(state)

    def close(self) -> None:
        self._reader.close()
        super().close()


def _blocks(reader: StreamReader, is_held: Callable[[Document], bool], size: int) -> Iterator[_Block]:
    """The rest of a pass, without the documents that are held out."""
    block: _Block = []
    characters = 0
    try:
        for document in reader:
            if is_held(document):
                continue
            block.append((document, reader.state))
            characters += len(document.text) + len(document.prompt or "")
            if len(block) == size or characters >= BLOCK_CHARACTERS:
                yield block
                block = []
                characters = 0
    except Exception:
        yield block  # a run that ends before the bad row must not fail
        raise
    yield block


class _BlockEncoder:
    """Tokenises a block in one call, unless one of its documents is refused."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._warned = False
        self._reported = 0

    def __call__(self, block: _Block) -> Iterator[_Encoded]:
        documents = [document for document, _ in block]
        states = [state for _, state in block]
        try:
            examples = self._encoder(documents)
        except UserError:  # one at a time and lazily, so that only the document at fault is skipped or raises
            return zip(map(self._encode_one, documents), states)
        if documents:
            self._report(documents[-1].where)
        return zip(examples, states)

    def _report(self, where: str) -> None:
        """A stream has no plan to count in, so its counts are given each time that they have grown tenfold."""
        counts = {reason: count for reason, count in self._encoder.counts.items() if count}
        if sum(counts.values()) > 10 * self._reported:
            self._reported = sum(counts.values())
            log.info(f"Of the documents streamed so far, up to {where}: {describe_counts(counts)}")

    def _encode_one(self, document: Document) -> Example | None:
        try:
            return self._encoder([document])[0]
        except UnknownCharacter as error:  # a trained tokenizer has seen only the stream's start
            if not self._warned:
                log.warning(f"{error} Such documents are skipped.")
            self._warned = True
            return None
