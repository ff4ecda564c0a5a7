"""The documents that a `data` config names, divided into training and validation."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping

from jaxlm.data.options import DataConfig, TokenizerConfig
from jaxlm.data.read import folders, shards, sources, streams, tasks
from jaxlm.data.read.columns import Columns, Document
from jaxlm.data.read.documents import Documents
from jaxlm.data.text import vocabulary
from jaxlm.data.text.tokenizer import EOS, Tokenizer, number_tokenizer
from jaxlm.data.validation import HoldOut, bounded, fraction_of
from jaxlm.errors import require
from jaxlm.util import notices
from jaxlm.util.console import log

STREAM_VALIDATION_ROWS = 1000
SAMPLE_ROWS = 10_000  # a trained tokenizer learns from this many rows of each stream
_CAP = "data.max_validation_rows"
_SPLIT = "data.validation_split"


@dataclasses.dataclass
class Part:
    """One source of training documents."""

    label: str
    weight: float
    config: DataConfig
    columns: Columns
    train: Documents | None = None  # None if it is streamed
    validation: Documents | None = None
    # Its other splits, which a trained tokenizer must also encode.
    others: dict[str, Documents] = dataclasses.field(default_factory=dict)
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
        self._columns = functools.partial(Columns.of, pairs_only=pairs_only, has_sides=has_sides)
        self._held_out = bool(fraction_of(config)) and not config.validation
        self._split_seed = seed if config.split_seed is None else config.split_seed
        self.notices = notices.Notices()
        if text is not None:
            given = {"train": sources.from_string(text)}
        with self.notices:
            self.validation_split, self._other = _other_source(config)
            if config.mixture:
                self.parts = list(self._ingredients())
            else:
                self.parts = [self._open(Part("", 1.0, config, self._columns(config)), given)]
            self.validation = {x.label: x.validation for x in self.parts if x.validation}
            self._withheld = list(self.validation.values())  # what no source may train on
            if self._other:
                self._validate_on(self._other)
            self._check_shard_keys()
        if config.mixture:  # one source's validation document may also stand in another source
            for part in self.parts:
                part.train = part.train and self._without_held(part.train)

    @property
    def task_tokenizer(self) -> Tokenizer | None:
        """That of the generated task, if the run trains on one."""
        for part in self.parts:
            if part.train and part.train.generated:
                return number_tokenizer(part.train.generated.task.vocab)
        return None

    def _validate_on(self, source: sources.Source) -> None:
        columns, cap = self._columns(self.config), self.config.max_validation_rows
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
        of_shards = [(x.name, config) for x, config in used if x and x.shards]
        has_text = len(of_shards) < len(used)
        for name, config in of_shards:
            if keys := ", ".join(shards.keys_for_text(config)):
                holds = f"{name} holds token shards"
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
            yield part.train or self._without_held(self._sample(part.config, part.start, SAMPLE_ROWS))

    def _other_texts(self) -> list[Documents]:
        others = (documents for part in self.parts for documents in part.others.values())
        return [*self.validation.values(), *others]

    def _sample(self, config: DataConfig, start: streams.Position, count: int) -> Documents:
        """A stream's first rows, in an order that does not vary with `seed` alone."""
        start = start.shuffled(config, self._split_seed)
        return streams.first_documents(config, self._columns(config), count, start)

    def _ingredients(self) -> Iterator[Part]:
        mixture = self.config.mixture
        total = sum(ingredient.weight for ingredient in mixture)
        labels = [ingredient.label for ingredient in mixture]
        for number, (label, ingredient) in enumerate(zip(labels, mixture), 1):
            if labels.count(label) > 1:
                label += f"-{number}"
            config, share = self.config.for_ingredient(ingredient), ingredient.weight / total
            rows = config.max_validation_rows or (STREAM_VALIDATION_ROWS if ingredient.streaming else 0)
            if rows:
                config = dataclasses.replace(config, max_validation_rows=max(round(rows * share), 1))
            part = Part(label, share, config, self._columns(config))
            yield self._open_stream(part) if ingredient.streaming else self._open(part)

    def _open_stream(self, part: Part) -> Part:
        config, spec = part.config, part.config.train
        require(not tasks.is_task(spec), f"{spec} is generated as it is read. Turn streaming off.")
        files = folders.file_splits(spec)  # this also says what a folder's stream leaves out
        has_shards = any(map(shards.is_shard, itertools.chain(*files.values())))
        require(not has_shards, f"{spec} holds token shards, which are read in place. Turn streaming off.")
        if config.max_rows:
            notices.remark(f"Left out of {spec} by max_rows={config.max_rows}: any later rows")
        part.start = streams.start_of(config, self.revisions.get(spec)).shuffled(config, self.seed)
        if part.start.revision is not None:
            self.revisions[spec] = part.start.revision
        if config.validation_split and not config.validation:
            part.validation_split = config.validation_split
            own = dataclasses.replace(config, split=config.validation_split, max_rows=0)
            sample = self._sample(own, part.start, config.max_validation_rows)
            part.validation = bounded(sample, config, part.weight)
        elif self._held_out:  # drawn from the stream's start, by the same rule as from a file
            needed = round(config.max_validation_rows / fraction_of(config))
            first = self._sample(config, part.start, max(min(needed, SAMPLE_ROWS), 2))
            part.validation = HoldOut(first, config, self._split_seed, part.weight).validation
        return part

    def _open(self, part: Part, given: Mapping[str, sources.Source] | None = None) -> Part:
        config, spec = part.config, part.config.train
        splits = given or sources.open_splits(
            spec,
            config.subset,
            self._other.files if self._other else (),
            encoding=config.encoding,
            token_dtype=config.token_dtype,
            subset_key="its subset in data.mixture" if self.config.mixture else "data.subset",
            seed=self.seed,
            split_seed=config.split_seed,
        )
        trained = sources.choose_split(splits, spec, config.split, "data.split")
        cap_key = "max_rows" if part.label else "data.max_rows"
        part.train = Documents.of(splits[trained], part.columns, config.max_rows, cap_key)
        others = {name: source for name, source in splits.items() if name != trained}

        own = ""
        if config.validation_split and not config.validation:
            own = sources.choose_split(splits, spec, config.validation_split, _SPLIT)
            problem = f"{_SPLIT} names the split that is trained on, {part.train.name}."
            require(own != trained, problem)
        elif self._held_out:
            own = next((name for name in folders.SPLIT_WORDS["validation"] if name in others), "")
            if not own and config.validate_on_test and "test" in others:
                own = "test"
                outcome = "so its test split is used. Do not report it as unseen data"
                notices.warn(f"{spec} has no validation split, {outcome}.")
        if own:
            documents = Documents.of(splits[own], part.columns, config.max_validation_rows, _CAP)
            part.validation, part.validation_split = bounded(documents, config, part.weight), own
        elif self._held_out:
            problem = f"{spec} has fresh validation rows of its own. Unset data.split."
            require(part.train.generated is None, problem)
            split = HoldOut(part.train, config, self._split_seed, part.weight)
            part.train, part.validation = split.train, split.validation

        idle = ", ".join(name for name in others if name != own)
        if idle and config.validation != spec:
            notices.remark(f"Splits of {spec} that are neither trained nor validated on: {idle}")
        for name, source in others.items():
            # With a cap, a whole split of the Hub is not worth a download just for its alphabet.
            cap = config.max_rows if source.first else 0
            part.others[name] = Documents.of(source, part.columns, cap, "")
        return part


def _other_source(config: DataConfig) -> tuple[str, sources.Source | None]:
    """The name of data.validation's split, or "" if it has no splits, and its rows."""
    if not config.validation:
        return "", None
    spec, named = config.validation, config.validation_split
    splits = sources.open_splits(
        spec,
        config.validation_subset or config.subset,
        encoding=config.encoding,
        token_dtype=config.token_dtype,
        subset_key="data.validation_subset",
        subset_is_optional=not config.validation_subset,
        split_seed=config.split_seed,
    )
    name = sources.choose_split(splits, spec, named, _SPLIT, sources.SCORED_SPLITS)
    is_asked = named or config.validate_on_test or len(splits) == 1
    cure = f"Set {_SPLIT} to one of: {', '.join(splits)}."
    require(name != "test" or is_asked, f"{spec} has no validation split. {cure}")
    return "" if list(splits) == ["train"] else name, splits[name]
