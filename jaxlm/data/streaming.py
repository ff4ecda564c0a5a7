"""A source that is read as training goes. It resumes from the data set's own state, without replaying."""

import glob
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import grain

from jaxlm.console import log
from jaxlm.data import readers
from jaxlm.data.documents import Columns, Document, Documents
from jaxlm.data.encoding import Encoder, Example
from jaxlm.data.options import DataConfig
from jaxlm.data.sources import file_splits, import_datasets
from jaxlm.data.tokenizer import UnknownCharacter
from jaxlm.errors import TrainingError, UserError, first_line, require
from jaxlm.files import digest

FIRST_PAUSE = 1.0  # seconds before a stream is reopened; doubled each time
_STRICT = ". Streamed files must be well formed, in UTF-8, and all have the same columns."
_BUILDERS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet", ".arrow": "arrow"}


def open_stream(spec: str, subset: str) -> Any:
    """A `datasets.IterableDataset`, not shuffled: its own shuffle loses the buffer on resuming."""
    paths = file_splits(spec).get("train", [])
    builders = {_BUILDERS.get(readers.format_of(path)) for path in paths}
    require(None not in builders and len(builders) < 2, f"{spec}: streaming takes JSON, parquet or Arrow files.")
    if paths:  # datasets fails on an empty file, with an error that looks worth retrying
        paths = [path for path in paths if path.stat().st_size]
        require(paths, f"{spec} is empty.")
    files = {"data_files": [glob.escape(str(path)) for path in paths]} if paths else {"name": subset or None}
    return import_datasets().load_dataset(builders.pop() if paths else spec, split="train", streaming=True, **files)


class StreamReader:
    """One pass over a stream's documents, reopening the stream where it stopped if it fails."""

    def __init__(self, config: DataConfig, columns: Columns, state: dict[str, Any] | None = None) -> None:
        self._config, self._columns = config, columns
        self.state = state or {"rows": 0, "dataset": None}  # replaced after each row, never changed
        self._dataset: Any = None
        self._rows: Any = None

    def __iter__(self) -> Iterator[Document]:
        return self

    def __next__(self) -> Document:
        config = self._config
        cells = None if self.state["rows"] >= config.max_rows > 0 else self._next_row()
        if cells is None:
            self.close()
            raise StopIteration
        self.state = {"rows": self.state["rows"] + 1, "dataset": self._dataset.state_dict()}
        return self._columns.read(readers.Row(f"{config.train}, row {self.state['rows']}", cells))

    def close(self) -> None:
        if self._rows is not None:
            self._rows.close()  # an open parquet reader can keep the process from exiting
            self._rows = None

    def _next_row(self) -> dict[str, Any] | None:
        config = self._config
        for attempt in itertools.count():
            try:
                if self._rows is None:
                    self._dataset = open_stream(config.train, config.subset)
                    if self.state["dataset"] is not None:
                        self._dataset.load_state_dict(self.state["dataset"])
                    self._rows = iter(self._dataset)
                return next(self._rows, None)
            except UserError:
                raise
            except Exception as error:  # the HTTP clients' errors share no narrower base class
                self.close()
                # Bad content, or a wrong name at the very start, will not mend by waiting.
                lasting = isinstance(error, ValueError) or (isinstance(error, FileNotFoundError) and not self._dataset)
                problem = f"Reading {config.train} failed after {self.state['rows']:,} rows: {first_line(error)}"
                if lasting or attempt == config.retries:
                    is_content = isinstance(error, ValueError) and self._dataset is not None
                    raise TrainingError(problem + _STRICT * is_content) from error
                log.warning(f"{problem}. Retry {attempt + 1} of {config.retries}.")
                time.sleep(FIRST_PAUSE * 2**attempt)
        raise AssertionError


def first_documents(config: DataConfig, columns: Columns, count: int) -> Documents:
    """The start of a stream, held in memory."""
    reader = StreamReader(config, columns)
    try:
        documents = list(itertools.islice(reader, count))
    except TrainingError as error:  # no run has begun, so it is the input that is wrong
        raise UserError(str(error)) from error
    finally:
        reader.close()
    require(not all(document.is_empty for document in documents), f"{config.train} is empty.")
    return Documents(config.train, digest([document.fingerprint(0) for document in documents]), lambda: documents)


class Stream(grain.IterDataset):
    """A stream's examples, over and over."""

    def __init__(self, config: DataConfig, columns: Columns, encoder: Encoder, is_held: Callable[[Document], bool]):
        super().__init__()
        self.config, self.columns, self.encoder, self.is_held = config, columns, encoder, is_held

    def __iter__(self) -> grain.DatasetIterator:
        return _StreamIterator(self)


class _StreamIterator(grain.DatasetIterator):
    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._stream, self._warned = stream, False
        self._reader = StreamReader(stream.config, stream.columns)

    def __next__(self) -> Example:
        for _ in range(2):  # the rest of this pass, then a whole one
            for document in self._reader:
                if not self._stream.is_held(document) and (example := self._encode(document)):
                    return example
            self._reader = StreamReader(self._stream.config, self._stream.columns)
        raise UserError(f"{self._stream.config.train} has no usable row for training. See data.min_tokens.")

    def _encode(self, document: Document) -> Example | None:
        try:
            return self._stream.encoder([document])[0]
        except UnknownCharacter as error:  # a trained tokenizer has seen only the stream's start
            if not self._warned:
                log.warning(f"{error} Such documents are skipped.")
            self._warned = True
            return None

    def get_state(self) -> dict[str, Any]:
        return self._reader.state

    def set_state(self, state: dict[str, Any]) -> None:
        self._reader.close()
        self._reader = StreamReader(self._stream.config, self._stream.columns, state)

    def close(self) -> None:
        self._reader.close()
        super().close()
