"""Chooses a validation set of bounded size: a part held out of a source, or a split's start."""

import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from jaxlm.data.options import DataConfig
from jaxlm.data.read.columns import CHARACTERS_PER_TOKEN, Document
from jaxlm.data.read.documents import Documents
from jaxlm.errors import require
from jaxlm.util import notices

DEFAULT_FRACTION = 0.1
DEFAULT_TOKENS = 1_000_000


def fraction_of(config: DataConfig) -> float:
    return DEFAULT_FRACTION if config.validation_fraction is None else config.validation_fraction


def bounded(documents: Documents, config: DataConfig, share: float = 1.0) -> Documents:
    """The start of a validation split. `share` is that of its source in a mixture."""
    most = _most_tokens(config, share, is_sized=bool(config.max_validation_rows))
    if most == math.inf or documents.generated:
        return documents

    def read() -> Iterator[Document]:
        room, is_one_text = most, documents.is_continuous()
        for document in documents.read():
            is_first_document = room == most and not is_one_text  # which is kept at any size
            if document.tokens > room and not is_first_document:
                if is_one_text and room:
                    yield document._replace(text=document.text[: int(room * CHARACTERS_PER_TOKEN)])
                rest = f"all after about {most:,} tokens"
                notices.remark(f"Left out of {documents.name} by data.max_validation_tokens: {rest}")
                return
            room -= document.tokens
            yield document

    return documents.part(documents.name, most, read, lambda count: range(int(min(count, most))))


class HoldOut:
    """A seeded choice of validation documents. Of a continuous text or token shards, it is the end."""

    def __init__(self, documents: Documents, config: DataConfig, seed: int, share: float = 1.0) -> None:
        self._documents = documents
        self._fraction = fraction_of(config)
        self._most_rows = config.max_validation_rows
        is_sized = bool(config.max_validation_rows or config.validation_fraction)
        self._most_tokens = _most_tokens(config, share, is_sized=is_sized)
        self._seed = seed
        detail = [self._fraction, self._most_rows, str(self._most_tokens), seed]
        self.train = documents.part(
            documents.name,
            ["train", *detail],
            lambda: self._read(held=False),
            lambda count: range(self._cut(count, 1)),
        )
        self.validation = documents.part(
            f"the validation part of {documents.name}",
            detail,
            lambda: self._read(held=True),
            lambda count: range(self._cut(count, 1), count),
        )

    def _read(self, held: bool) -> Iterable[Document]:
        if not self._documents.is_continuous():
            last = self._last_held_fingerprint
            for document in self._documents.read():
                if (not document.is_empty and document.fingerprint(self._seed) <= last) == held:
                    yield document
            return
        before_cut = self._cut(self._characters, CHARACTERS_PER_TOKEN)
        for block in self._documents.read():
            cut = max(before_cut, 0)
            before_cut -= len(block.text)
            if text := block.text[cut:] if held else block.text[:cut]:
                yield block._replace(text=text)

    def _cut(self, count: int, per_token: int) -> int:
        """How many of `count` ids or characters are trained on."""
        return int(max((1 - self._fraction) * count, count - self._most_tokens * per_token))

    @functools.cached_property
    def _characters(self) -> int:
        return sum(len(block.text) for block in self._documents.read())

    @functools.cached_property
    def _last_held_fingerprint(self) -> int:
        """The documents with the smallest fingerprints are held out, wherever they stand."""
        name = self._documents.name
        every = ((x.fingerprint(self._seed), x.tokens) for x in self._documents.read() if not x.is_empty)
        table = np.fromiter(every, [("fingerprint", np.uint64), ("tokens", np.float32)])
        distinct, places = np.unique(table["fingerprint"], return_inverse=True)
        require(len(distinct), f"{name} is empty: it holds no text.")
        require(
            len(distinct) > 1,
            f"{name} has only one distinct document, so none can be held out. "
            "Set data.validation, or data.validation_fraction=0.",
        )
        wanted = round(self._fraction * len(distinct))
        fitting = np.sum(np.bincount(places, table["tokens"]).cumsum() <= self._most_tokens)
        count = min(wanted, int(fitting), len(distinct) - 1, self._most_rows or wanted)
        return int(distinct[max(count, 1) - 1])


def _most_tokens(config: DataConfig, share: float, *, is_sized: bool) -> float:
    """`is_sized` says that another key sets the size, which then wins over the default."""
    most = config.max_validation_tokens
    if most is None and not is_sized:
        most = DEFAULT_TOKENS
    return math.ceil(most * share) if most else math.inf
