"""What a model answers on each row of a source, beside what was expected."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm.data.batch import Piece
from jaxlm.data.options import IGNORED
from jaxlm.data.read.columns import Document, cell_text
from jaxlm.data.read.documents import Documents
from jaxlm.data.read.tables import column_key
from jaxlm.data.text.chat_format import ChatFormat
from jaxlm.data.text.corpus import Corpus
from jaxlm.data.text.encoding import Encoder, Example, Limits
from jaxlm.data.text.prompts import with_row
from jaxlm.decoding.as_trained import trained_limits
from jaxlm.decoding.chat import REPLY_TOKENS, ends_of_turn
from jaxlm.decoding.generate import Generator
from jaxlm.decoding.options import MAX_TOKENS
from jaxlm.errors import require
from jaxlm.evaluation.scoring import score_pieces
from jaxlm.models.params import Params
from jaxlm.weights.card import Card

Line = dict[str, Any]
_SKIPPED = {"input": "", "reference": "", "prediction": "", "skipped": True}


def written(
    card: Card,
    params: Params,
    documents: Iterable[Document],
    limits: Limits,
    options: Mapping[str, Any],
    references: Sequence[str] = (),
) -> list[Line]:
    """What the model writes for each pair's target or chat's last reply, beside the whole of that.

    `references` are the columns of other right answers.
    """
    tokenizer, documents = card.tokenizer, list(documents)
    form = ChatFormat(tokenizer) if any(x.chat for x in documents) else None
    generator = _generator(card, params, limits, options, is_chat=bool(form))

    def text(ids: np.ndarray) -> str:
        ids = ids[~np.isin(ids, generator.options.eos_token_id)]
        return form.reply_text(ids) if form else generator.text(ids, goes_on=not limits.source_length)

    encoder = Encoder(tokenizer, dataclasses.replace(limits, length=MAX_TOKENS))
    lines, prompts = [], {}
    for i, (document, others) in enumerate(zip(documents, _cells(documents, references))):
        if others and document.is_empty and document.chat is None:
            document = document._replace(text=others.pop(0))
        encoder.counts.clear()
        if not (examples := encoder.examples([document])[0]):
            lines.append(_SKIPPED | {"input": document.prompt or ""})
            continue
        prompts[i], answer = _prompt_and_answer(examples[-1])
        line: Line = {
            "input": document.prompt or tokenizer.decode(prompts[i], keep_special=bool(form)),
            "reference": text(answer) if document.prompt is None else document.text,
        }
        if references:
            line["reference"] = [line["reference"], *others]
        if encoder.counts["source cut"] or len(examples[-1].targets) > limits.length:
            line["cut"] = True
        lines.append(line)
    for i, ids in zip(prompts, generator.ids(list(prompts.values()))):
        lines[i]["prediction"] = text(ids)
    return [with_row(line, x.number, x.others) for line, x in zip(lines, documents)]


def _prompt_and_answer(example: Example) -> tuple[np.ndarray, np.ndarray]:
    """An encoder-decoder's source and target. A decoder's answer is its last run of targets."""
    targets = example.targets
    if example.source is not None:
        return example.source, targets[targets != IGNORED]
    start = np.flatnonzero(targets == IGNORED).max(initial=-1) + 1
    return example.ids[: start + 1], targets[start:]


def _cells(documents: list[Document], columns: Sequence[str]) -> list[list[str]]:
    """Each document's texts in these columns, without the empty ones."""
    rows = [{column_key(name): cell for name, cell in x.others.items()} for x in documents]
    for column in columns:
        require(any(column in row for row in rows), f"No row has the target column {column!r}.")
    return [
        list(filter(str.strip, (cell_text(row, name, x.where) for name in columns if name in row)))
        for row, x in zip(rows, documents)
    ]


def _generator(card: Card, params: Params, limits: Limits, options: Mapping[str, Any], is_chat: bool) -> Generator:
    """A model keeps its own length for new text, unless its targets have been given another."""
    defaults: dict[str, Any] = {"eos_token_id": ends_of_turn(card)} if is_chat else {}
    trained = trained_limits(card)
    keeps_own = _has_length(card.generation) if trained is None else trained.length == limits.length
    if not (keeps_own or _has_length(options)):
        defaults["max_new_tokens"] = limits.length if limits.source_length else REPLY_TOKENS
    generator = Generator(card, params, {**defaults, **options})
    is_single = generator.options.num_return_sequences == 1
    require(is_single, "There is one prediction a row: num_return_sequences=1.")
    return generator


def _has_length(options: Mapping[str, Any]) -> bool:
    return "max_length" in options or "max_new_tokens" in options


def top_tokens(card: Card, params: Params, documents: Documents, corpus: Corpus, limits: Limits) -> list[Line]:
    """The likeliest token at each target, given the true ones before it. A line for each piece."""
    rows: Iterable[tuple[Document, list[Example]]]
    if corpus.is_continuous or corpus.is_of_shards:
        rows = ((Document(corpus.name, number=i + 1), [corpus[i]]) for i in range(len(corpus)))
    else:
        encoder = Encoder(card.tokenizer, limits)
        rows = ((document, encoder.examples([document])[0]) for document in documents.read())
    owned: list[tuple[Document, Piece | None]] = []
    for document, examples in rows:
        pieces: list[Piece | None] = [
            Piece.of(example, start, start + limits.length)
            for example in examples
            for start in range(0, len(example.targets), limits.length)
        ]
        owned += itertools.product([document], pieces or [None])

    scores = iter(score_pieces(card.blueprint, params, [piece for _, piece in owned if piece]))
    lines = []
    for document, piece in owned:
        line = _SKIPPED
        if piece:
            found = next(scores)
            ids: dict[str, Any] = {"input": piece.inputs, "reference": found.target, "prediction": found.top}
            line = {key: card.tokenizer.decode(x, keep_special=True) for key, x in ids.items()}
        lines.append(with_row(line, document.number, document.others))
    return lines
