"""Summaries and their ROUGE scores, by the rouge-score package. Nothing is downloaded."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import regex

from jaxlm.data.options import IGNORED
from jaxlm.data.read.documents import Documents
from jaxlm.data.text.encoding import Encoder, Limits
from jaxlm.decoding.generate import LINE_BREAK, Generator
from jaxlm.decoding.lengths import trained_limits
from jaxlm.errors import require
from jaxlm.models.params import Params
from jaxlm.util.console import log
from jaxlm.weights.card import Card

KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_NO_TITLE_OR_INITIAL = r"(?<!\bMr)(?<!\bMrs)(?<!\bMs)(?<!\bDr)(?<!\bSt)(?<!\.[A-Za-z])"
_SENTENCE_END = re.compile(_NO_TITLE_OR_INITIAL + r"([.!?]+[\"')\]]*)\s+")  # with any closing quote
_OTHER_SENTENCE_END = re.compile("[。！？।॥؟۔։።။។]+")  # of other scripts. No space need follow.
# Scripts with no spaces between words. Each of their letters counts as a word, with its marks.
_UNSPACED = r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_MARK = r"[[\p{Mn}\p{Mc}]--\p{Variation_Selector}]"
# These are letters to Unicode, but English uses them as signs: an apostrophe, degrees and an emoji.
_LETTER = r"[[\p{L}\p{Nd}]--[\u02bc\u00ba\u2139]]"
_WORD = rf"(?V1)[{_LETTER}&&{_UNSPACED}]{_MARK}*|(?:[{_LETTER}--{_UNSPACED}]{_MARK}*)+"


class Words:
    """A tokenizer of any script for rouge-score, whose own reads only a-z and digits."""

    def __init__(self) -> None:
        from rouge_score import tokenizers

        self._english = tokenizers.DefaultTokenizer(use_stemmer=True)

    def tokenize(self, text: str) -> list[str]:
        words: list[str] = []
        for word in regex.findall(_WORD, unicodedata.normalize("NFC", text).lower()):
            words += self._english.tokenize(word) if word.isascii() else [word]
        return words


def predict(
    card: Card,
    params: Params,
    documents: Documents,
    limits: Limits,
    options: Mapping[str, Any],
    most: int | None = None,
) -> list[dict[str, str]]:
    """The first `most` sources, each with its whole reference and the model's prediction."""
    tokenizer, encoder = card.tokenizer, Encoder(card.tokenizer, limits)
    if not (_has_length(options) or _keeps_own_length(card, limits)):
        options = {"max_new_tokens": limits.length, **options}
    generator = Generator(card, params, options)
    is_single = generator.options.num_return_sequences == 1
    require(is_single, "ROUGE takes one prediction a row: num_return_sequences=1.")
    rows, sources = [], []
    for document in documents.read():
        if not (example := encoder([document])[0]):
            continue
        assert example.source is not None
        reference = document.text
        if document.labels is not None:
            reference = tokenizer.decode(document.labels[document.labels != IGNORED])
        source = document.prompt or tokenizer.decode(example.source)
        rows.append({"input": source, "reference": reference})
        sources.append(example.source)
        if len(rows) == most:
            break
    texts = map(generator.text, generator.ids(sources))
    return [row | {"prediction": text} for row, text in zip(rows, texts)]


def rouge(rows: Sequence[Mapping[str, str]]) -> dict[str, float]:
    """The mean F1 of the rows that `predict` gives, from 0 to 100. English words are stemmed."""
    from rouge_score import rouge_scorer

    words = Words()
    if blind := sum(not words.tokenize(row["reference"]) for row in rows):
        count = f"{blind} of {len(rows)} references"
        log.warning(f"ROUGE reads only letters and digits. {count} have none, and score 0.")
    scorer = rouge_scorer.RougeScorer(KINDS, tokenizer=words)
    scores = [scorer.score(_sentences(x["reference"]), _sentences(x["prediction"])) for x in rows]
    return {kind: 100 * float(np.mean([x[kind].fmeasure for x in scores])) for kind in KINDS}


def _has_length(options: Mapping[str, Any]) -> bool:
    return "max_length" in options or "max_new_tokens" in options


def _keeps_own_length(card: Card, limits: Limits) -> bool:
    """Whether the model has a length for `generate`, and targets have not been given another."""
    trained = trained_limits(card)
    return _has_length(card.generation) if trained is None else trained.length == limits.length


def _sentences(text: str) -> str:
    """One sentence a line. Without that, ROUGE-Lsum is just ROUGE-L."""
    text = _SENTENCE_END.sub("\\1\n", text.replace(LINE_BREAK, "\n"))
    return _OTHER_SENTENCE_END.sub("\\g<0>\n", text)
