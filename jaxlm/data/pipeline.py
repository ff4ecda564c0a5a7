"""From a config's documents and a tokenizer to training batches."""

from typing import Any

import grain

from jaxlm.data import layouts, mixture, streaming
from jaxlm.data.batch import Shape
from jaxlm.data.text.corpus import Corpus
from jaxlm.data.text.encoding import Encoder, Limits
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.data.texts import STREAM_SAMPLE_ROWS as STREAM_SAMPLE_ROWS
from jaxlm.data.texts import STREAM_VALIDATION_ROWS as STREAM_VALIDATION_ROWS
from jaxlm.data.texts import Part as Part
from jaxlm.data.texts import Texts as Texts
from jaxlm.errors import require
from jaxlm.util.console import log
from jaxlm.util.files import digest

PREFETCHED_BATCHES = 2


class TrainingData:
    """A run's tokens, and the batches that they make."""

    def __init__(
        self,
        texts: Texts,
        tokenizer: Tokenizer,
        limits: Limits,
        leading: tuple[int, int],
        *,
        can_pack: bool,
        can_carry: bool,
    ) -> None:
        """`leading` is (micro-batches, rows in each). The flags say what the model can do."""
        self.texts, self.tokenizer, self.limits, self.can_pack = texts, tokenizer, limits, can_pack
        self.shape, self._leading, config = Shape(limits.length, limits.source_length), leading, texts.config
        with texts.notices:
            self.train = {x.label: Corpus.of(x.train, tokenizer, limits) for x in texts.parts if x.train}
        for corpus in self.train.values():
            require(
                not corpus.is_continuous or corpus.lengths[0] >= limits.length,
                f"{corpus.name} is too short: it has {corpus.describe()} to train on, and one window of "
                f"data.seq_len={limits.length} needs {limits.length + 1}. Give more text, or lower data.seq_len.",
            )
        with texts.notices:
            self.validation = {label: Corpus.of(x, tokenizer, limits) for label, x in texts.validation.items()}
        self._check_use()
        self.batching = self._choose_batching(can_carry)
        self._layout: layouts.Layout | None = None
        if not config.mixture:
            corpus = self.train[""]
            packed = layouts.PackedPairs if corpus.has_pairs else layouts.Packed
            kinds = {"windows": layouts.Windows, "packed": packed, "streams": layouts.Streams, "padded": layouts.Padded}
            arguments = corpus, self.shape, leading, texts.seed, config.shuffle, config.length_buckets
            self._layout = kinds[self.batching](*arguments)

    @property
    def steps_per_epoch(self) -> int | None:
        """None for a mixture, whose sources each repeat at their own pace."""
        return self._layout.steps_per_epoch if self._layout else None

    @property
    def shapes(self) -> list[Shape]:
        """Those that the training batches may have, the largest first."""
        if self._layout is not None:
            return self._layout.shapes
        return self.shape.halvings(self.texts.config.length_buckets if self.batching == "padded" else 1)

    @property
    def has_single_documents(self) -> bool:
        """Whether every training row is one piece of one document, followed by nothing but padding."""
        return self.batching == "padded" or (
            self._layout is not None and len(self.train[""]) == 1 and self.train[""].is_continuous
        )

    @property
    def has_chats(self) -> bool:
        corpora = [*self.train.values(), *self.validation.values()]
        streams_chats = self.texts.config.chat and len(self.train) < len(self.texts.parts)
        return streams_chats or any(corpus.has_chats for corpus in corpora)

    @property
    def is_generated(self) -> bool:
        return self.texts.task_tokenizer is not None

    @property
    def fingerprints(self) -> dict[str, str]:
        """Identify the tokens, wherever the files now are. A stream is known by its name and its validation rows."""
        train = [self.train[x.label].fingerprint if x.train else x.config.train for x in self.texts.parts]
        return {"train": digest(train), "validation": digest([x.fingerprint for x in self.validation.values()])}

    def batches(self, state: dict[str, Any] | None = None) -> grain.DatasetIterator:
        """Endless batches of [micro-batches, rows, time], from the start or from an iterator's `get_state()`."""
        if self._layout is None:
            dataset: grain.IterDataset = self._mixture()
        else:
            dataset = grain.MapDataset.range(2**62).map(self._layout.batch).to_iter_dataset(mixture.IN_ORDER)
        iterator = grain.experimental.ThreadPrefetchIterDataset(
            dataset, prefetch_buffer_size=PREFETCHED_BATCHES
        ).__iter__()
        if state is not None:
            iterator.set_state(state)
        return iterator

    def realised_mix(self, state: dict[str, Any]) -> dict[str, float]:
        """Each source's share of the documents drawn up to an iterator's state."""
        drawn = state.get("drawn", [])
        return {part.label: count / max(sum(drawn), 1) for part, count in zip(self.texts.parts, drawn)}

    def describe(self) -> list[str]:
        lines = []
        for part in self.texts.parts:
            corpus = self.train.get(part.label)
            lines.append(
                f"Training on {corpus.name}: {corpus.describe()}" if corpus else f"Streaming {part.config.train}"
            )
        lines += [f"Validating on {corpus.name}: {corpus.describe()}" for corpus in self.validation.values()]
        return lines + self.texts.notices.remarks

    def _check_use(self) -> None:
        """Finds options that do not do to this data what the user will expect."""
        config, parts = self.texts.config, self.texts.parts
        require(
            not config.prefix or any(not x.train or self.train[x.label].has_pairs for x in parts),
            "data.prefix goes before prompts, and this data has only plain text. Clear it, or name columns of pairs.",
        )
        require(not (config.prefix and self.has_chats), "data.prefix does not apply to chats. Use a system turn.")
        if config.chat and not self.has_chats:
            log.warning("data.chat is set, but the data has no chats or pairs. It is trained on as it stands.")
        for label in (x.label for x in parts if x.train and x.validation and not x.others):
            held, trained = (corpora[label].lengths.sum() for corpora in (self.validation, self.train))
            if (share := held / (held + trained)) > config.validation_fraction + 0.25:
                log.warning(
                    f"Whole documents are held out of {self.train[label].name}, and they are {share:.0%} of the "
                    "tokens. Set data.validation, or join the files into one text."
                )

    def _choose_batching(self, can_carry: bool) -> str:
        config, corpora = self.texts.config, self.train.values()
        asked = config.batching
        require(asked != "streams" or can_carry, "data.batching=streams carries state, so it needs a recurrent model.")
        continuous = not config.mixture and all(corpus.is_continuous for corpus in corpora)
        pairs = bool(self.limits.source_length) or any(corpus.has_pairs for corpus in corpora)
        if any(corpus.is_generated for corpus in corpora):
            chosen = "padded"  # an answer must share a row with its question
        elif not self.can_pack and not continuous:
            chosen = "padded"  # the model would see one document from another
        elif asked == "auto" or (asked == "windows" and (pairs or (not continuous and config.mixture))):
            chosen = "windows" if continuous else "padded" if pairs and not self.has_chats else "packed"
        else:
            chosen = asked
        if asked not in ("auto", chosen):
            log.info(f"data.batching={asked} does not suit this model and data, so rows are {chosen}.")
        return chosen

    def _mixture(self) -> mixture.Mixture:
        config, documents = self.texts.config, []
        for i, part in enumerate(self.texts.parts):
            seed = (self.texts.seed + i) % 2**32
            if part.train:
                corpus = self.train[part.label]
                documents.append(mixture.corpus_pieces(corpus, self.shape.length, seed, config.shuffle, config.rules))
            else:
                encoder = Encoder(self.tokenizer, self.limits)
                stream = streaming.Stream(part.config, part.columns, encoder, self.texts.is_held, part.revision)
                documents.append(mixture.stream_pieces(stream, config.shuffle_window, seed, config.shuffle))
        weights = [part.weight for part in self.texts.parts]
        return mixture.Mixture(documents, weights, self.shape, self._leading, self.batching, config.length_buckets)
