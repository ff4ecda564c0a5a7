"""Documents become examples of token ids: checked, given BOS and EOS, cut to length and counted."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxlm.data.options import IGNORED, REJECTED
from jaxlm.data.read.columns import Document
from jaxlm.data.text.chat_format import ESCAPE, TRAINING_DAY, ChatFormat
from jaxlm.data.text.replies import Pieces, Replies
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.errors import UserError, require
from jaxlm.util import notices

CHUNK = 2**16  # characters given to the tokenizer as one text
CHUNKS_AT_ONCE = 8  # enough for it to use several cores
_BEYOND_LIMIT = "no target within the length limit"
# Where a cut leaves the tokens the same, best first: between words, then around a line break.
_CUTS = [re.compile(x, re.DOTALL) for x in (r".*\S(?= \S)", r".*\S\n(?=\S)", r".*\S(?=\s)")]


class Example(NamedTuple):
    """The model reads ids[:-1] and predicts labels[1:]."""

    ids: np.ndarray  # an encoder-decoder's begin with its start token
    labels: np.ndarray | None = None  # None if they are the ids
    source: np.ndarray | None = None

    @property
    def targets(self) -> np.ndarray:
        return (self.ids if self.labels is None else self.labels)[1:]


@dataclasses.dataclass(frozen=True)
class Limits:
    """What the model and the config ask of an example."""

    vocab_size: int
    length: int  # of a row: the decoder's, for an encoder-decoder
    source_length: int = 0  # above 0 for an encoder-decoder, which also has the next two
    start_id: int = 0
    pad_id: int = 0
    prefix: str = ""
    truncate: bool = False
    min_tokens: int = 0
    bos: bool = True  # whether a decoder's text starts with BOS, if its tokenizer adds one
    skip_unseen: bool = False  # leave out characters that the tokenizer lacks, with a warning


def chunks(blocks: Iterable[str]) -> Iterator[str]:
    """The same text in parts of at most CHUNK characters, which bounds the tokenizer's memory."""
    rest = ""
    for block in blocks:
        text, start = rest + block, 0
        while len(text) - start > CHUNK:
            cuts = (pattern.match(text, start, start + CHUNK) for pattern in _CUTS)
            stop = next((cut.end() for cut in cuts if cut), start + CHUNK)
            yield text[start:stop]
            start = stop
        rest = text[start:]
    if rest:
        yield rest


def with_prefix(prompt: str, prefix: str) -> str:
    return prompt if prompt.startswith(prefix) else prefix + prompt


def framed(tokenizer: Tokenizer, ids: np.ndarray, limit: int | None) -> tuple[np.ndarray, bool]:
    """An encoder-decoder's source or target with its special tokens, and whether it was cut."""
    before, after = tokenizer.frame
    ids = tokenizer.with_bos(ids)[len(before) :]  # the text may have the tokenizer's own start typed in it
    room = len(ids) if limit is None else limit - len(before) - len(after)
    require(limit is None or room > 0, f"A limit of {limit} tokens leaves no room beside the special tokens.")
    return np.concatenate([before, ids[:room], after]).astype(np.int64), len(ids) > room


def check_ids(ids: np.ndarray, vocab_size: int, where: str, what: str = "token id") -> None:
    """JAX would clamp an id outside the vocabulary, or turn it into NaN."""
    if ids.size and not 0 <= ids.min() <= ids.max() < vocab_size:
        bad = ids[(ids < 0) | (ids >= vocab_size)][0]
        raise UserError(
            f"{where}: {what} {bad} is outside the model's vocabulary of {vocab_size} "
            f"(0 to {vocab_size - 1}). Was it made by another tokenizer?"
        )


class Encoder:
    """Encodes documents, and counts in `counts` those that it drops or cuts."""

    def __init__(self, tokenizer: Tokenizer, limits: Limits) -> None:
        self.tokenizer, self.limits = tokenizer, limits
        self.counts: collections.Counter[str] = collections.Counter()
        self.characters = 0
        self.has_chats = False
        self.unknown = collections.Counter[str]()  # characters that became the unknown token
        self.unseen = collections.Counter[str]()  # and those that were skipped
        self._eos = np.array([] if tokenizer.eos_id is None else [tokenizer.eos_id], np.int64)

    def encode_texts(
        self, texts: Sequence[str], places: Sequence[str], after: Sequence[str] | None = None
    ) -> list[np.ndarray]:
        """`after` gives the text that each goes on from, if any."""
        after = after or [""] * len(texts)
        is_short = [len(text) <= CHUNK for text in texts]
        of_short = (list(itertools.compress(x, is_short)) for x in (texts, places, after))
        short = iter(self._encode(*of_short))
        return [
            next(short) if fits else np.concatenate(list(self._in_parts([text], place, before)))
            for fits, text, place, before in zip(is_short, texts, places, after)
        ]

    def continuous(self, blocks: Iterable[str], place: str) -> Iterator[np.ndarray]:
        """The ids of one text of any length, in parts. It gets no EOS."""
        for i, ids in enumerate(self._in_parts(blocks, place)):
            yield ids if i else self._started(ids)

    def long_document(self, document: Document) -> Iterator[np.ndarray]:
        """What `examples` would give for a plain text, in parts."""
        blocks = document._replace(text=self.tokenizer.without_eos(document.text)).blocks()
        room = self.limits.length + 1 if self.limits.truncate else 2**62
        for ids in itertools.chain(self.continuous(blocks, document.where), [self._eos]):
            yield ids[:room]
            room -= len(ids)
            if room < 0:
                self.counts["cut"] += 1
                return

    def examples(self, documents: Sequence[Document]) -> list[list[Example]]:
        """Those of each document. A dropped one has none, and only a chat may have several."""
        if any(document.sides for document in documents):
            return list(map(self._of_preference, documents))
        plain = iter(self._plain([document for document in documents if document.chat is None]))
        return [next(plain) if x.chat is None else self._of_chat(x) for x in documents]

    def encode_chat(self, form: ChatFormat, pieces: Pieces, where: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids of an `escaped` chat's text, and which of them are of its replies."""
        tokenizer = self.tokenizer
        parts = "".join(pieces).split(ESCAPE)
        self._encode(parts, [where] * len(parts), [""] * len(parts))  # to check and count characters
        pieces = [ESCAPE.join(map(tokenizer.without_unseen, x.split(ESCAPE))) for x in pieces]
        reader = form.escaping_tokenizer if len(parts) > 1 else tokenizer
        ids, starts, stops = reader.spans("".join(pieces))
        # A token belongs to the piece that it ends in, so one that begins with a space still counts.
        ends = np.cumsum([len(piece) for piece in pieces])
        first, last = np.searchsorted(ends, starts, "right"), np.searchsorted(ends, stops)
        is_special = np.isin(ids, list(tokenizer.special_ids))
        return ids, (first % 2 == 1) | ((last % 2 == 1) & ~is_special)

    @functools.cached_property
    def _chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, TRAINING_DAY)

    @functools.cached_property
    def _replies(self) -> Replies:
        def fits(prompt: str) -> bool:
            length = self.limits.length
            return len(prompt) <= length or len(self.tokenizer.spans(prompt.replace(ESCAPE, ""))[0]) <= length

        return Replies(self._chat_format, fits)

    def _of_preference(self, document: Document) -> list[Example]:
        """Both sides as one example, so that nothing can part them. It is counted once."""
        counts, self.counts = self.counts, collections.Counter()
        try:
            sides = self.examples([side._replace(weight=document.weight) for side in document.sides])
        finally:
            fates, self.counts = self.counts, counts
        require(max(map(len, sides)) < 2, f"{document.where}: the chat template rewrites the turns of a reply.")
        if not all(sides):
            counts[next(x for x in fates if x not in ("cut", "empty turn"))] += 1
            return []
        (chosen,), (rejected,) = sides
        most = self.limits.length  # ids of each side, so a row of twice as many slots holds both
        ids = [side.ids[:most] for side in (chosen, rejected)]
        targets = [side.targets[: most - 1] for side in (chosen, rejected)]
        if any((x == IGNORED).all() for x in targets):
            counts[_BEYOND_LIMIT] += 1
            return []
        if np.array_equal(ids[0], ids[1]):
            counts["no difference within the length limit"] += 1
            return []
        if max(len(chosen.ids), len(rejected.ids)) > most:
            counts["cut"] += 1
        labels = np.concatenate([[IGNORED], targets[0], [REJECTED], targets[1]])
        return [Example(np.concatenate(ids), labels)]

    def _of_chat(self, document: Document) -> list[Example]:
        self.has_chats = True
        chat, where = document.chat, document.where
        assert chat is not None
        texts = self._replies.texts(chat, where) if document.weight else []
        if not texts:
            self.counts["empty" if document.is_empty else "no reply" if document.weight else "weight 0"] += 1
        elif any(turn.is_empty and turn.role in ("user", "assistant") for turn in chat.turns):
            self.counts["empty turn"] += 1
        if len(texts) > 1:
            self.counts["split"] += 1
            unrendered = sum(x.is_target for x in chat.turns) - sum(len(x) // 2 for x in texts)
            self.counts[_BEYOND_LIMIT] += unrendered
        examples = []
        for pieces in texts:
            ids, mask = self.encode_chat(self._chat_format, pieces, where)
            examples += self._kept(Document(where, ids=ids, loss_mask=mask), ids[:0], ids[:0])
        return examples

    def _plain(self, documents: Sequence[Document]) -> list[list[Example]]:
        places = [document.where for document in documents]
        # A prompt is encoded on its own, so that it has the ids that it will have when generating.
        prompts = ["" if x.prompt is None else with_prefix(x.prompt, self.limits.prefix) for x in documents]
        texts = [self.tokenizer.without_eos("".join(x.blocks())) for x in documents]
        if self.limits.source_length:
            prompts = list(map(self.tokenizer.without_eos, prompts))
        text_ids = self.encode_texts(texts, places, None if self.limits.source_length else prompts)
        return list(map(self._kept, documents, self.encode_texts(prompts, places), text_ids))

    def _started(self, ids: np.ndarray) -> np.ndarray:
        return self.tokenizer.with_bos(ids) if self.limits.bos else ids

    def _in_parts(self, blocks: Iterable[str], place: str, before: str = "") -> Iterator[np.ndarray]:
        parts = chunks(blocks)
        while group := list(itertools.islice(parts, CHUNKS_AT_ONCE)):
            yield from self._encode(group, [place] * len(group), [before, *group[:-1]])
            before = group[-1]

    def _encode(self, texts: list[str], places: list[str], after: list[str]) -> list[np.ndarray]:
        tokenizer = self.tokenizer
        if self.limits.skip_unseen:
            seen = list(map(tokenizer.without_unseen, texts))
            for text in (text for text, kept in zip(texts, seen) if text != kept):
                self.unseen.update(tokenizer.unknown_in(text))
            texts = seen
        encoded = tokenizer.encode(texts, places, [text[-1:] for text in after])
        for text, place, ids in zip(texts, places, encoded):
            check_ids(ids, self.limits.vocab_size, place)
            if tokenizer.unknown_id is not None and tokenizer.unknown_id in ids:
                self.unknown.update(tokenizer.unknown_in(text))
            self.characters += len(text)
        return encoded

    def report_lost_characters(self, name: str) -> None:
        for lost, fate in ((self.unknown, "become its unknown token"), (self.unseen, "are left out")):
            if count := lost.total():
                share = count / (self.characters + self.unseen.total())
                examples = notices.some([repr(character) for character, _ in lost.most_common()], 8)
                amount = f"{count:,} characters of {name} ({100 * share:.3g}%)"
                notices.warn(f"The tokenizer lacks {amount}, which {fate}: {examples}.")

    def _kept(self, document: Document, prompt: np.ndarray, text: np.ndarray) -> list[Example]:
        """The document's example, unless it is dropped."""
        outcome = "empty" if document.weight else "weight 0"
        if document.weight and not document.is_empty:
            build = self._for_encoder_decoder if self.limits.source_length else self._for_decoder
            example, length, was_cut = build(document, prompt, text)
            if length < self.limits.min_tokens:
                outcome = "too short"
            elif (example.targets != IGNORED).any():
                if was_cut:
                    self.counts["cut"] += 1
                return [example]
            else:
                outcome = _BEYOND_LIMIT if was_cut else "no target"
        self.counts[outcome] += 1
        return []

    def _for_decoder(self, document: Document, prompt: np.ndarray, text: np.ndarray) -> tuple[Example, int, bool]:
        """The example, the document's whole length and whether it was cut."""
        if document.ids is None:
            ids = self._started(np.concatenate([prompt, text, self._eos]))
            is_prompt = np.arange(len(ids)) < len(ids) - len(text) - len(self._eos)
            labels = None if document.prompt is None else np.where(is_prompt, IGNORED, ids)
        else:
            ids, labels = self._ready_made(document)
            if labels is not None:
                require(len(labels) == len(document.ids), f"{document.where}: labels and input_ids differ in length.")
                labels = labels if document.mask is None else labels[document.mask != 0]
                if np.array_equal(labels, ids):
                    labels = None
                else:  # what follows the last target can affect no loss
                    labels = _through_last(labels, labels != IGNORED)
                    ids = ids[: len(labels)]
        # Plain text can go on in another row. A pair cannot, since its target needs its prompt.
        stop = self.limits.length + 1 if labels is not None or self.limits.truncate else len(ids)
        example = Example(ids[:stop], None if labels is None else labels[:stop])
        return example, len(ids), len(ids) > stop

    def _for_encoder_decoder(
        self, document: Document, prompt: np.ndarray, text: np.ndarray
    ) -> tuple[Example, int, bool]:
        limits, eos, length = self.limits, self.tokenizer.eos_id, len(prompt)
        if document.ids is None:
            source, source_cut = framed(self.tokenizer, prompt, limits.source_length)
            target, target_cut = framed(self.tokenizer, text, limits.length)
            scored = target
        else:
            source, masked = self._ready_made(document)
            if document.labels is None or masked is None:
                raise UserError(f"{document.where}: an encoder-decoder needs labels beside input_ids.")
            target = document.labels
            is_real = target != IGNORED
            if limits.pad_id != eos:  # then padding that has no mask can be told by its id
                source = _through_last(source, source != limits.pad_id)
                is_real &= target != limits.pad_id
            target = _through_last(target, is_real)
            if eos is not None and eos not in source[-1:] and eos not in target[-1:]:
                raise UserError(
                    f"{document.where}: neither input_ids nor labels ends with the tokenizer's "
                    f"EOS id, {eos}. Were they made by another tokenizer?"
                )
            length = len(source)
            scored, _ = _cut(masked[: len(target)], limits.length)
            source, source_cut = _cut(source, limits.source_length)
            target, target_cut = _cut(target, limits.length)
        if source_cut:
            self.counts["source cut"] += 1
        labels = np.concatenate([[IGNORED], scored])
        ids = np.concatenate([[limits.start_id], np.where(target == IGNORED, limits.pad_id, target)])
        return Example(ids, labels, source), length, target_cut

    def _ready_made(self, document: Document) -> tuple[np.ndarray, np.ndarray | None]:
        """A row's ids without padding, and its labels under its loss mask. Both are checked."""
        ids, labels, mask, where = document.ids, document.labels, document.mask, document.where
        assert ids is not None
        check_ids(ids, self.limits.vocab_size, where)
        if labels is not None:
            check_ids(labels[labels != IGNORED], self.limits.vocab_size, where, "label")
        require(mask is None or len(mask) == len(ids), f"{where}: attention_mask and input_ids differ in length.")
        if document.loss_mask is not None:
            labels = np.where(document.loss_mask, ids if labels is None else labels, IGNORED)
        return ids if mask is None else ids[mask != 0], labels


def _through_last(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return values[: np.flatnonzero(wanted)[-1] + 1 if wanted.any() else 0]


def _cut(ids: np.ndarray, limit: int) -> tuple[np.ndarray, bool]:
    """Shortens a sequence and keeps its last token, the EOS."""
    return (ids, False) if len(ids) <= limit else (np.append(ids[: limit - 1], ids[-1]), True)
