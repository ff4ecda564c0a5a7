"""The documents that a `data` config names, divided into training and validation."""

import dataclasses
import functools
from collections.abc import Mapping

from jaxlm.data import streaming
from jaxlm.data.options import DataConfig, Ingredient, TokenizerConfig
from jaxlm.data.read import probes, sources
from jaxlm.data.read.documents import Columns, Document, Documents, HoldOut, excluding
from jaxlm.data.text.tokenizer import EOS, Tokenizer
from jaxlm.data.text.vocabulary import TRAINED, make_tokenizer
from jaxlm.errors import require
from jaxlm.util import notices
from jaxlm.util.console import log

STREAM_VALIDATION_ROWS = 1000
STREAM_SAMPLE_ROWS = 10_000  # a trained tokenizer learns from this many rows of each stream
_VALIDATION_CAP = "data.max_validation_rows"


@dataclasses.dataclass
class Part:
    """One source of training documents."""

    label: str
    weight: float
    config: DataConfig
    columns: Columns
    train: Documents | None  # None if it is streamed
    validation: Documents | None
    others: dict[str, Documents]  # its other splits, which a trained tokenizer must be able to encode too
    revision: str | None = None  # the commit of a streamed repository


class Texts:
    """A config's documents, divided into training and validation."""

    def __init__(
        self,
        config: DataConfig,
        seed: int,
        *,
        pairs_only: bool,
        text: str | None = None,
        revisions: Mapping[str, str] | None = None,
        splits: Mapping[str, sources.Source] | None = None,
    ) -> None:
        """`text` or `splits` stand in for `data.train`.

        `revisions` pins streamed repositories, by name, to the commits that a run began with.
        """
        self.revisions = dict(revisions or {})
        require(config.train or config.mixture or text is not None, "There is no data. Set data.train.")
        self.config, self.seed, self._pairs_only = config, seed, pairs_only
        self._held_out = bool(config.validation_fraction) and not config.validation
        self._split_seed = seed if config.split_seed is None else config.split_seed
        self.notices = notices.Notices()
        with self.notices:
            self._open(splits if text is None else {"train": sources.from_string(text)})

    @property
    def task_tokenizer(self) -> Tokenizer | None:
        """That of the generated task, if the run trains on one."""
        tasks = (part.train.generated for part in self.parts if part.train)
        return next((rows.tokenizer for rows in tasks if rows is not None), None)

    def _open(self, given: Mapping[str, sources.Source] | None) -> None:
        config, seed = self.config, self._split_seed
        if config.mixture:
            total = sum(ingredient.weight for ingredient in config.mixture)
            labels = [ingredient.label for ingredient in config.mixture]
            labels = [f"{x}-{i}" if labels.count(x) > 1 else x for i, x in enumerate(labels, 1)]
            self.parts = [self._ingredient(x, label, x.weight / total) for x, label in zip(config.mixture, labels)]
        else:
            self.parts = [self._part("", 1.0, config, given)]
        self.validation = {part.label: part.validation for part in self.parts if part.validation}
        if config.validation:
            self.validation = {"": self._other_source()}
        if config.mixture:  # one source's validation document may also stand in another source
            signatures = [documents.signature for documents in self.validation.values()]
            for part in self.parts:
                part.train = part.train and excluding(part.train, self.is_held, [signatures, seed])

    def is_held(self, document: Document) -> bool:
        return not document.is_empty and document.fingerprint(self._split_seed) in self._held

    def make_tokenizer(self, config: TokenizerConfig) -> Tokenizer:
        if self.task_tokenizer is not None:
            return self.task_tokenizer
        others = [*self.validation.values(), *(documents for part in self.parts for documents in part.others.values())]
        with self.notices:
            train = [part.train or self._stream_sample(part) for part in self.parts] if config.name in TRAINED else []
            return self.with_eos(make_tokenizer(config, train, others, self.config.prefix, needs_pad=self._pairs_only))

    def with_eos(self, tokenizer: Tokenizer) -> Tokenizer:
        """Documents need an EOS, which a tokenizer made for a continuous text lacks. Prepared ids are left alone."""
        trains = [part.train for part in self.parts]
        is_prepared = any(x and x.vocabulary for x in [*trains, *self.validation.values()])
        with self.notices:
            if tokenizer.eos_id is not None or is_prepared or all(x and x.is_continuous() for x in trains):
                return tokenizer
        log.info(f"The tokenizer has no EOS token to end documents with, so {EOS} is added.")
        return tokenizer.with_special_tokens([EOS])

    @functools.cached_property
    def _held(self) -> frozenset[int]:
        documents = (document for source in self.validation.values() for document in source.read())
        return frozenset(document.fingerprint(self._split_seed) for document in documents)

    def _stream_sample(self, part: Part) -> Documents:
        sample = streaming.first_documents(part.config, part.columns, STREAM_SAMPLE_ROWS, part.revision)
        return excluding(sample, self.is_held, [documents.signature for documents in self.validation.values()])

    def _ingredient(self, ingredient: Ingredient, label: str, share: float) -> Part:
        rows = self.config.max_validation_rows or (STREAM_VALIDATION_ROWS if ingredient.streaming else 0)
        config = self.config.for_ingredient(ingredient)
        config = dataclasses.replace(config, max_validation_rows=rows and max(round(rows * share), 1))
        if not ingredient.streaming:
            return self._part(label, share, config)
        require(not probes.is_task(config.train), f"{config.train} is generated as it is read. Turn its streaming off.")
        columns, validation = Columns.of(config, self._pairs_only), None
        sources.file_splits(config.train, config.rules)  # to say what a folder's stream leaves out
        if config.max_rows:
            notices.remark(f"Left out of {config.train} by max_rows={config.max_rows}: any later rows")
        revision = self.revisions.get(config.train) or streaming.revision_of(config)
        if revision is not None:
            self.revisions[config.train] = revision
        if self._held_out:  # drawn from the stream's start, by the same rule as from a file
            count = min(round(config.max_validation_rows / config.validation_fraction), STREAM_SAMPLE_ROWS)
            start = streaming.first_documents(config, columns, max(count, 2), revision)
            split = HoldOut(start, config.validation_fraction, config.max_validation_rows, self._split_seed)
            validation = split.validation
        return Part(label, share, config, columns, None, validation, {}, revision)

    def _other_source(self) -> Documents:
        config = self.config
        source = sources.scoring_split(
            config.validation,
            config.validation_subset or config.subset,
            config.validation_split,
            key="data.validation_split",
            reading=config.reading,
            subset_key="data.validation_subset",
            subset_is_optional=not config.validation_subset,
            split_seed=config.split_seed,
        )
        return Documents.of(source, Columns.of(config, self._pairs_only), config.max_validation_rows, _VALIDATION_CAP)

    def _part(
        self, label: str, share: float, config: DataConfig, given: Mapping[str, sources.Source] | None = None
    ) -> Part:
        splits = self._splits(config) if given is None else dict(given)
        columns = Columns.of(config, self._pairs_only)
        source = sources.training_split(splits, config.train, config.split)
        train = Documents.of(source, columns, config.max_rows, "max_rows" if label else "data.max_rows")
        own = validation = None
        if config.validation_split and not config.validation:
            own = sources.named_split(splits, config.train, config.validation_split)
            require(own is not source, f"data.validation_split names the split that is trained on, {source.name}.")
        elif self._held_out:
            own = sources.validation_split(splits, config.train, source)
        if own is not None:
            validation = Documents.of(own, columns, config.max_validation_rows, _VALIDATION_CAP)
        elif self._held_out:
            require(train.generated is None, f"{config.train} has fresh validation rows of its own. Unset data.split.")
            split = HoldOut(train, config.validation_fraction, config.max_validation_rows, self._split_seed)
            train, validation = split.train, split.validation

        others = {name: other for name, other in splits.items() if other is not source}
        idle = [name for name, other in others.items() if other is not own]
        if idle and config.validation != config.train:
            notices.remark(f"Splits of {config.train} that are neither trained nor validated on: {', '.join(idle)}")
        # With a cap, a whole split is not worth a download just for its alphabet.
        caps = {name: config.max_rows if other.first else 0 for name, other in others.items()}
        documents = {name: Documents.of(other, columns, caps[name], "") for name, other in others.items()}
        return Part(label, share, config, columns, train, validation, documents)

    def _splits(self, config: DataConfig) -> dict[str, sources.Source]:
        held = []
        if config.validation:
            held = sources.scoring_files(config.validation, config.validation_split, config.rules)
        key = "its subset in data.mixture" if self.config.mixture else "data.subset"
        return sources.open_splits(
            config.train,
            config.subset,
            held,
            reading=config.reading,
            subset_key=key,
            seed=self.seed,
            split_seed=config.split_seed,
        )
