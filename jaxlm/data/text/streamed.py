"""A streamed source's examples, tokenised a block at a time as training goes."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Generator, Iterable

from jaxlm.data.options import DataConfig
from jaxlm.data.read import streams
from jaxlm.data.read.columns import Columns, Document
from jaxlm.data.read.streams import Position
from jaxlm.data.text.corpus import describe_counts, in_blocks
from jaxlm.data.text.encoding import Encoder, Example
from jaxlm.data.text.tokenizer import UnknownCharacter
from jaxlm.errors import UserError, require
from jaxlm.util.console import log

BLOCK_DOCUMENTS = 64  # tokenised in one call, which spreads them over the cores
BLOCK_CHARACTERS = 2**19  # a block of long documents ends early, to bound the tokenizer's memory
_UNSTREAMABLE = "the chat template rewrites earlier turns. Such chats cannot be streamed: turn streaming off."


@dataclasses.dataclass
class Stream:
    config: DataConfig
    columns: Columns
    encoder: Encoder
    is_held: Callable[[Document], bool]
    start: Position
    _reported: int = 0  # documents that were dropped or cut, as last logged
    _has_warned: bool = False

    def resumed_at(self, saved: Position) -> Position:
        # Resuming refuses changed files, but a run of format 2 has no record of their hashes.
        if saved.file_sizes not in (None, self.start.file_sizes):
            name = self.config.train
            log.warning(f"The files of {name} have changed, so the run goes on with other rows.")
        revision = saved.revision or self.start.revision
        return saved._replace(revision=revision, file_sizes=self.start.file_sizes)

    def examples(
        self,
        position: Position,
        closing: threading.Event,
    ) -> Generator[tuple[Example, Position], None, None]:
        """Pass after pass from `position` on, each example with the position after it."""
        most = min(BLOCK_DOCUMENTS, self.config.shuffle_window)  # a small window saves memory
        while True:
            found_any = False
            with contextlib.closing(streams.read_rows(self.config, position, closing)) as rows:
                documents = ((self.columns.read(row), after) for row, after in rows)
                kept = (pair for pair in documents if not self.is_held(pair[0]))
                for block in in_blocks(kept, most, BLOCK_CHARACTERS, lambda pair: pair[0].size):
                    found = self._encode([document for document, _ in block])
                    for examples, (document, after) in zip(found, block):
                        require(len(examples) < 2, f"{document.where}: {_UNSTREAMABLE}")
                        if examples:
                            found_any = True
                            yield examples[0], after
            problem = f"{self.config.train} has no usable row for training. See data.min_tokens."
            require(found_any or position.row > 0, problem)
            position = position.next_pass()

    def _encode(self, documents: list[Document]) -> Iterable[list[Example]]:
        try:
            examples = self.encoder.examples(documents)
        except UserError:  # one at a time and lazily, so that only the document at fault fails
            return map(self._encode_one, documents)
        # No plan has counted a stream, so its counts are logged each time that they grow tenfold.
        counts = +self.encoder.counts
        if documents and counts.total() > 10 * self._reported:
            self._reported = counts.total()
            where = documents[-1].where
            log.info(f"Of the documents streamed so far, up to {where}: {describe_counts(counts)}")
        return examples

    def _encode_one(self, document: Document) -> list[Example]:
        try:
            return self.encoder.examples([document])[0]
        except UnknownCharacter as error:  # a trained tokenizer has seen only the stream's start
            if not self._has_warned:
                cure = "tokenizer.name=byte_bpe can read them all."
                log.warning(f"{error} Such documents are skipped. {cure}")
            self._has_warned = True
            return []
