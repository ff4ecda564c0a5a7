"""From a config's documents and a tokenizer to training batches."""

import itertools
import threading
from typing import Any

from jaxlm.data.batch import Batch, Shape
from jaxlm.data.mixture import Mixture
from jaxlm.data.packing import Layout
from jaxlm.data.prefetch import Prefetcher
from jaxlm.data.read.documents import Documents
from jaxlm.data.splits import DataSplits, Part
from jaxlm.data.text.corpus import Corpus
from jaxlm.data.text.encoding import Encoder, Limits
from jaxlm.data.text.streamed import Stream
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.data.validation import fraction_of
from jaxlm.errors import require
from jaxlm.util.console import log
from jaxlm.util.files import digest

PREFETCHED_BATCHES = 2


class TrainingData:
    """A run's tokens, and the batches that they make."""

    def __init__(
        self,
        splits: DataSplits,
        tokenizer: Tokenizer,
        limits: Limits,
        leading: tuple[int, int],
        *,
        can_pack: bool,
        can_carry: bool,
        may_carry: bool = True,
    ) -> None:
        """`leading` is (micro-batches, rows in each). The flags say what the model can do,
        and `may_carry` what its objective allows.
        """
        self.splits = splits
        self.tokenizer = tokenizer
        self.limits = limits
        self.can_pack = can_pack
        self.shape = Shape(2 * limits.length if splits.has_sides else limits.length, limits.source_length)
        with splits.notices:
            self.train = {x.label: self._training_corpus(x.train) for x in splits.parts if x.train}
            held = splits.validation.items()
            self.validation = {label: Corpus.of(x, tokenizer, limits) for label, x in held}
        self.is_generated = splits.task_tokenizer is not None
        self.has_streams = len(self.train) < len(splits.parts)
        corpora = [*self.train.values(), *self.validation.values()]
        streams_chats = splits.config.chat and self.has_streams
        self.has_chats = streams_chats or any(corpus.has_chats for corpus in corpora)
        self._check_use()
        self.batching = self._choose_batching(can_carry, may_carry)

        form = self.batching, self.shape, leading, splits.seed, splits.config
        self._batcher: Layout | Mixture
        if splits.config.mixture:
            sources = [self.train[x.label] if x.train else self._stream(x) for x in splits.parts]
            self._batcher = Mixture(*form, sources, [part.weight for part in splits.parts])
        else:
            self._batcher = Layout(*form, self.train[""])
        self.steps_per_epoch = self._batcher.steps_per_epoch  # None for a mixture
        self.shapes = self._batcher.shapes  # that the training batches may have, the largest first

    @property
    def has_single_documents(self) -> bool:
        """Whether every training row is one piece of one document, and then only padding."""
        if self.splits.has_sides or any(corpus.may_hold_ends for corpus in self.train.values()):
            return False
        is_one_text = not self.splits.config.mixture and self.train[""].is_continuous
        return self.batching == "padded" or is_one_text

    @property
    def fingerprints(self) -> dict[str, str]:
        """Identify the tokens, wherever the files now are. A stream is known by its name."""
        parts = self.splits.parts
        train = [self.train[x.label].fingerprint if x.train else x.config.train for x in parts]
        validation = [corpus.fingerprint for corpus in self.validation.values()]
        return {"train": digest(train), "validation": digest(validation)}

    def file_hashes(self) -> dict[str, str]:
        """Identify what the tokens were made from, however jaxlm turns that into tokens."""
        train = [part.source_hash() for part in self.splits.parts]
        validation = [documents.source_hash() for documents in self.splits.validation.values()]
        hashes = {"train": digest(train), "validation": digest(validation)}
        if self.has_streams:
            hashes["streams"] = digest([part.source_hash() for part in self.splits.parts if not part.train])
        return hashes

    def batches(self, state: dict[str, Any] | None = None) -> Prefetcher[Batch]:
        """Endless batches of [micro-batches, rows, time], from the start or a `get_state()`."""
        source = self._batcher
        closing = threading.Event()
        if isinstance(source, Mixture):
            state = state or source.start
            batches = source.batches(state, closing)
        else:
            state = state or {"step": 0}
            batches = ((source.batch(i), {"step": i + 1}) for i in itertools.count(state["step"]))
        return Prefetcher(batches, state, PREFETCHED_BATCHES, closing)

    def realised_mix(self, state: dict[str, Any]) -> dict[str, float]:
        """Each source's share of the documents drawn up to that state of the batches."""
        drawn = state.get("drawn", [])
        total = max(sum(drawn), 1)
        return {part.label: count / total for part, count in zip(self.splits.parts, drawn)}

    def describe(self) -> list[str]:
        lines = []
        for part in self.splits.parts:
            if corpus := self.train.get(part.label):
                lines.append(f"Training on {corpus.name}: {corpus.describe()}")
            else:
                lines.append(f"Streaming {part.config.train}")
        lines += [f"Validating on {x.name}: {x.describe()}" for x in self.validation.values()]
        return lines + self.splits.notices.remarks

    def _training_corpus(self, documents: Documents) -> Corpus:
        corpus = Corpus.of(documents, self.tokenizer, self.limits, by_document=False)
        length = self.limits.length
        require(
            not corpus.is_continuous or corpus.lengths[0] >= length,
            f"{corpus.name} is too short: it has {corpus.describe()} to train on, and one window "
            f"of data.seq_len={length} needs {length + 1}. Give more text, or lower data.seq_len.",
        )
        return corpus

    def _check_use(self) -> None:
        """Finds options that do not do to this data what the user will expect."""
        config, parts = self.splits.config, self.splits.parts
        if config.prefix:
            require(
                any(not x.train or self.train[x.label].has_pairs for x in parts),
                "data.prefix goes before prompts, and this data has only plain text. "
                "Clear it, or name columns of pairs.",
            )
            require(not self.has_chats, "data.prefix does not apply to chats. Use a system turn.")
        if config.chat and not self.has_chats:
            outcome = "It is trained on as it stands."
            log.warning(f"data.chat is set, but the data has no chats or pairs. {outcome}")
        for label in (x.label for x in parts if x.train and x.validation and not x.validation_split):
            held = self.validation[label].lengths.sum()
            share = held / (held + self.train[label].lengths.sum())
            if share > fraction_of(config) + 0.25:
                log.warning(
                    f"Whole documents are held out of {self.train[label].name}, and they are "
                    f"{share:.0%} of the tokens. Set data.validation, or join the files into one."
                )

    def _choose_batching(self, can_carry: bool, may_carry: bool) -> str:
        config, corpora = self.splits.config, self.train.values()
        asked = config.batching
        problem = "data.batching=streams carries state, so it needs a recurrent model."
        require(asked != "streams" or can_carry, problem)
        is_continuous = not config.mixture and all(corpus.is_continuous for corpus in corpora)
        has_pairs = self.limits.source_length or any(corpus.has_pairs for corpus in corpora)
        has_no_windows = has_pairs or config.mixture
        is_unfit = (asked == "windows" and has_no_windows) or (asked == "streams" and not may_carry)
        if self.is_generated:
            chosen = "padded"  # an answer must share a row with its question
        elif self.splits.has_sides:  # a row holds whole pairs, and by default one
            chosen = "packed" if asked == "packed" and not config.mixture else "padded"
        elif not self.can_pack and not is_continuous:
            chosen = "padded"  # the model would see one document from another
        elif asked != "auto" and not is_unfit:
            chosen = asked
        elif is_continuous:
            chosen = "windows"
        else:
            chosen = "padded" if has_pairs and not self.has_chats else "packed"
        for corpus in (x for x in corpora if x.may_hold_ends and not x.is_continuous):
            if chosen == "padded" and asked == "auto" and self.can_pack:  # for a mixture's pairs
                chosen = "packed"
            cause = "data.batching=padded" if self.can_pack else "a model that reads ahead in its row"
            require(
                chosen != "padded",
                f"{corpus.name} holds token shards, whose documents share rows. "
                f"That rules out {cause}. `jaxlm prepare` can part them.",
            )
        if asked not in ("auto", chosen):
            log.info(f"data.batching={asked} does not suit this run, so rows are {chosen}.")
        return chosen

    def _stream(self, part: Part) -> Stream:
        encoder = Encoder(self.tokenizer, self.limits)
        return Stream(part.config, part.columns, encoder, self.splits.is_held, part.start)
