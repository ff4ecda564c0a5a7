"""The documents that a `data` config names, divided into training and validation."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping

from jaxlm.data.options import DataConfig, Ingredient, TokenizerConfig
from jaxlm.data.read import folders, shards, sources, streams, tasks
from jaxlm.data.read.documents import Columns, Document, Documents
from jaxlm.data.text import vocabulary
from jaxlm.data.text.tokenizer import EOS, Tokenizer, number_tokenizer
from jaxlm.data.validation import HoldOut, bounded, fraction_of
from jaxlm.errors import require
from jaxlm.util import notices
from jaxlm.util.console import log

STREAM_VALIDATION_ROWS = 1000
STREAM_SAMPLE_ROWS = 10_000  # a trained tokenizer learns from this many rows of each stream
_CAP = "data.max_validation_rows"


@dataclasses.dataclass
class Part:
    """One source of training documents."""

    label: str
    weight: float
    config: DataConfig
    columns: Columns
    train: Documents | None  # None if it is streamed
    validation: Documents | None
    others: dict[str, Documents]  # its other splits, which a trained tokenizer must also encode
    validation_split: str = ""  # its name, or "" if `validation` is held out of `train`
    start: streams.Position = streams.Position()  # if it is streamed  # noqa: RUF009

    def source_hash(self) -> str:
        if self.train is None:
            return streams.source_hash(self.config, self.start)
        return self.train.source_hash()


class DataSplits:
    """A config's documents, divided into training and validation."""

    def __init__(
        self,
        config: DataConfig,
        seed: int,
        *,
        pairs_only: bool,
        has_sides: bool = False,
        text: str | None = None,
        revisions: Mapping[str, str] | None = None,
        given: Mapping[str, sources.Source] | None = None,
    ) -> None:
        """`text`, or the splits in `given`, stand in for `data.train`.

        `revisions` pins streamed repositories, by name, to the commits that a run began with.
        """
        has_data = config.train or config.mixture or text is not None
        require(has_data, "There is no data. Set data.train.")
        self.config = config
        self.seed = seed
        self.revisions = dict(revisions or {})
        self._pairs_only = pairs_only
        self.has_sides = has_sides
        self._held_out = bool(fraction_of(config)) and not config.validation
        self._split_seed = seed if config.split_seed is None else config.split_seed
        self.notices = notices.Notices()
        with self.notices:
            self._open(given if text is None else {"train": sources.from_string(text)})

    @property
    def task_tokenizer(self) -> Tokenizer | None:
        """That of the generated task, if the run trains on one."""
        for part in self.parts:
            if part.train and part.train.generated:
                return number_tokenizer(part.train.generated.task.vocab)
        return None

    def _open(self, given: Mapping[str, sources.Source] | None) -> None:
        config = self.config
        self.validation_split, self._other = _other_source(config)
        self.parts = [] if config.mixture else [self._part("", 1.0, config, given)]
        total = sum(ingredient.weight for ingredient in config.mixture)
        labels = [ingredient.label for ingredient in config.mixture]
        for number, ingredient in enumerate(config.mixture, 1):
            label = ingredient.label
            if labels.count(label) > 1:
                label += f"-{number}"
            self.parts.append(self._ingredient(ingredient, label, ingredient.weight / total))
        self.validation = {part.label: part.validation for part in self.parts if part.validation}
        self._withheld = list(self.validation.values())  # what no source may train on
        if self._other:
            self._validate_on(self._other)
        self._check_shard_keys()
        if config.mixture:  # one source's validation document may also stand in another source
            for part in self.parts:
                part.train = part.train and self._without_held(part.train)

    def _validate_on(self, source: sources.Source) -> None:
        columns, cap = Columns.of(self.config, self._pairs_only, self.has_sides), self.config.max_validation_rows
        self.validation = {"": bounded(Documents.of(source, columns, cap, _CAP), self.config)}
        streamed = (streams.local_files(part.config) for part in self.parts if not part.train)
        files = set(map(folders.identity, itertools.chain(*streamed)))
        # A stream reads a validation file in its folder, and must skip all of its rows.
        is_streamed = any(folders.identity(path) in files for path in source.files)
        self._withheld = [Documents.of(source, columns) if is_streamed else self.validation[""]]

    def _check_shard_keys(self) -> None:
        """A key for text is an error, unless another source of the run can use it."""
        used = [(part.train, part.config) for part in self.parts]
        used += [(x, self.config) for x in self.validation.values() if self._other]
        has_text = not all(documents and documents.shards for documents, _ in used)
        for documents, config in used:
            if not (documents and documents.shards):
                continue
            holds = f"{documents.name} holds token shards"
            if keys := ", ".join(shards.keys_for_text(config)):
                require(has_text, f"{holds}, which these keys of data cannot apply to: {keys}.")
                notices.warn(f"{holds}, which these keys of data do not apply to: {keys}.")
        for part in (x for x in self.parts if x.train and x.train.shards):
            problem = f"{part.config.train} holds token shards, whose documents are never counted."
            require(not part.config.max_rows, f"{problem} Replace max_rows with train.steps.")
            is_cut = part.validation and not part.validation_split
            cure = f"Replace {_CAP} with data.max_validation_tokens."
            require(not (is_cut and part.config.max_validation_rows), f"{problem} {cure}")

    def is_held(self, document: Document) -> bool:
        return not document.is_empty and document.fingerprint(self._split_seed) in self._held

    def make_tokenizer(self, config: TokenizerConfig) -> Tokenizer:
        if self.task_tokenizer is not None:
            return self.task_tokenizer
        is_trained = config.name in vocabulary.TRAINED
        with self.notices:
            train = list(self._training_texts()) if is_trained else []
            tokenizer = vocabulary.make_tokenizer(
                config, train, self._other_texts(), self.config.prefix, self._pairs_only
            )
        tokenizer = self.with_eos(tokenizer)
        return tokenizer if is_trained else self.grown(tokenizer)

    def grown(self, tokenizer: Tokenizer) -> Tokenizer:
        """With ids for any characters of the data that a `char` or `bpe` tokenizer lacks."""
        every = itertools.chain(self._training_texts(), self._other_texts())
        texts = (x for x in every if not (x.vocabulary or x.generated or x.shards))
        with self.notices:
            return vocabulary.grown(tokenizer, texts, self.config.prefix)

    def with_eos(self, tokenizer: Tokenizer) -> Tokenizer:
        """Documents need an EOS, which a tokenizer made for a continuous text lacks."""
        trains = [part.train for part in self.parts]
        every = filter(None, [*trains, *self.validation.values()])
        if tokenizer.eos_id is not None or any(x.vocabulary or x.generated for x in every):
            return tokenizer  # ready-made ids are left alone
        with self.notices:
            if all(x and (x.shards or x.is_continuous()) for x in trains):
                return tokenizer
        log.info(f"The tokenizer has no EOS token to end documents with, so {EOS} is added.")
        return tokenizer.with_special_tokens([EOS])

    @functools.cached_property
    def _held(self) -> frozenset[int]:
        texts = (source for source in self._withheld if not source.shards)
        documents = (document for source in texts for document in source.read())
        return frozenset(document.fingerprint(self._split_seed) for document in documents)

    def _without_held(self, documents: Documents) -> Documents:
        def read() -> Iterable[Document]:
            if documents.is_continuous():
                return documents.read()
            return itertools.filterfalse(self.is_held, documents.read())

        signatures = [held.signature for held in self._withheld]
        return documents.part(documents.name, [signatures, self._split_seed], read)

    def _training_texts(self) -> Iterator[Documents]:
        """Of a stream it is a sample, which is fetched only when its turn comes."""
        for part in self.parts:
            yield part.train or self._without_held(self._sample(part, STREAM_SAMPLE_ROWS))

    def _other_texts(self) -> list[Documents]:
        others = (documents for part in self.parts for documents in part.others.values())
        return [*self.validation.values(), *others]

    def _sample(self, part: Part, count: int) -> Documents:
        """A stream's first rows, in an order that does not vary with `seed` alone."""
        start = part.start.shuffled(part.config, self._split_seed)
        return streams.first_documents(part.config, part.columns, count, start)

    def _ingredient(self, ingredient: Ingredient, label: str, share: float) -> Part:
        config = self.config.for_ingredient(ingredient)
        rows = config.max_validation_rows or (STREAM_VALIDATION_ROWS if ingredient.streaming else 0)
        if rows:
            config = dataclasses.replace(config, max_validation_rows=max(round(rows * share), 1))
        if ingredient.streaming:
            return self._streamed_part(label, share, config)
        return self._part(label, share, config)

    def _streamed_part(self, label: str, share: float, config: DataConfig) -> Part:
        spec = config.train
        require(not tasks.is_task(spec), f"{spec} is generated as it is read. Turn streaming off.")
        files = folders.file_splits(spec)  # this also says what a folder's stream leaves out
        has_shards = any(map(shards.is_shard, itertools.chain(*files.values())))
        require(not has_shards, f"{spec} holds token shards, which are read in place. Turn streaming off.")
        if config.max_rows:
            notices.remark(f"Left out of {spec} by max_rows={config.max_rows}: any later rows")
        start = streams.start_of(config, self.revisions.get(spec))
        if start.revision is not None:
            self.revisions[spec] = start.revision
        start = start.shuffled(config, self.seed)
        columns = Columns.of(config, self._pairs_only, self.has_sides)
        part = Part(label, share, config, columns, None, None, {}, start=start)
        if config.validation_split and not config.validation:
            part.validation_split = config.validation_split
            own = dataclasses.replace(config, split=config.validation_split, max_rows=0)
            rows = config.max_validation_rows
            sample = self._sample(dataclasses.replace(part, config=own), rows)
            part.validation = bounded(sample, config, share)
        elif self._held_out:  # drawn from the stream's start, by the same rule as from a file
            needed = round(config.max_validation_rows / fraction_of(config))
            first = self._sample(part, max(min(needed, STREAM_SAMPLE_ROWS), 2))
            part.validation = HoldOut(first, config, self._split_seed, share).validation
        return part

    def _part(
        self,
        label: str,
        share: float,
        config: DataConfig,
        given: Mapping[str, sources.Source] | None = None,
    ) -> Part:
        spec = config.train
        splits = self._splits(config) if given is None else given
        columns = Columns.of(config, self._pairs_only, self.has_sides)
        trained = sources.training_split(splits, spec, config.split, "data.split")
        cap_key = "max_rows" if label else "data.max_rows"
        train = Documents.of(splits[trained], columns, config.max_rows, cap_key)
        others = {name: source for name, source in splits.items() if name != trained}

        own, validation = "", None
        if config.validation_split and not config.validation:
            own = sources.split_named(splits, spec, config.validation_split)
            problem = f"data.validation_split names the split that is trained on, {train.name}."
            require(own != trained, problem)
        elif self._held_out:
            own = sources.validation_split(others, spec, config.validate_on_test)
        if own:
            validation = Documents.of(splits[own], columns, config.max_validation_rows, _CAP)
            validation = bounded(validation, config, share)
        elif self._held_out:
            problem = f"{spec} has fresh validation rows of its own. Unset data.split."
            require(train.generated is None, problem)
            split = HoldOut(train, config, self._split_seed, share)
            train, validation = split.train, split.validation

        idle = ", ".join(name for name in others if name != own)
        if idle and config.validation != spec:
            notices.remark(f"Splits of {spec} that are neither trained nor validated on: {idle}")
        # With a cap, a whole split of the Hub is not worth a download just for its alphabet.
        documents = {
            name: Documents.of(source, columns, config.max_rows if source.first else 0, "")
            for name, source in others.items()
        }
        return Part(label, share, config, columns, train, validation, documents, own)

    def _splits(self, config: DataConfig) -> dict[str, sources.Source]:
        return sources.open_splits(
            config.train,
            config.subset,
            self._other.files if self._other else (),
            encoding=config.encoding,
            token_dtype=config.token_dtype,
            subset_key="its subset in data.mixture" if self.config.mixture else "data.subset",
            seed=self.seed,
            split_seed=config.split_seed,
        )


def _other_source(config: DataConfig) -> tuple[str, sources.Source | None]:
    """The name of data.validation's split, or "" if it has no splits, and its rows."""
    if not config.validation:
        return "", None
    spec, named, key = config.validation, config.validation_split, "data.validation_split"
    splits = sources.open_splits(
        spec,
        config.validation_subset or config.subset,
        encoding=config.encoding,
        token_dtype=config.token_dtype,
        subset_key="data.validation_subset",
        subset_is_optional=not config.validation_subset,
        split_seed=config.split_seed,
    )
    source = sources.choose_for_scoring(splits, spec, named, key)
    name = next(name for name in splits if splits[name] is source)
    is_asked = named or config.validate_on_test or len(splits) == 1
    cure = f"Set {key} to one of: {', '.join(splits)}."
    require(name != "test" or is_asked, f"{spec} has no validation split. {cure}")
    return "" if list(splits) == ["train"] else name, source
