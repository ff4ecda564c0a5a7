"""Summaries and their ROUGE scores, by the rouge-score package. Nothing is downloaded."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm.data.read.documents import Documents
from jaxlm.data.text.encoding import IGNORED, Encoder, Limits
from jaxlm.decoding.generate import LINE_BREAK, Generator
from jaxlm.decoding.lengths import trained_limits
from jaxlm.errors import require
from jaxlm.evaluation.words import Words
from jaxlm.models.params import Params
from jaxlm.util.console import log
from jaxlm.weights.card import Card

KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
# After a full stop, question or exclamation mark and any closing quote, except in a title or after an initial.
_SENTENCE_END = re.compile(r"(?<!\bMr)(?<!\bMrs)(?<!\bMs)(?<!\bDr)(?<!\bSt)(?<!\.[A-Za-z])([.!?]+[\"')\]]*)\s+")
_OTHER_SENTENCE_END = re.compile("[。！？।॥؟۔։።။។]+")  # of other scripts, where no space need follow


def predict(
    card: Card, params: Params, documents: Documents, limits: Limits, options: Mapping[str, Any], most: int = 0
) -> list[dict[str, str]]:
    """Each source, with its whole reference and the model's prediction. `most` takes only the first ones."""
    tokenizer, encoder = card.tokenizer, Encoder(card.tokenizer, limits)
    generator = Generator(card, params, _with_length(card, limits, options))
    require(generator.options.num_return_sequences == 1, "ROUGE takes one prediction a row: num_return_sequences=1.")
    encoded = ((document, encoder([document])[0]) for document in documents.read())
    rows, sources = [], []
    for document, example in itertools.islice((pair for pair in encoded if pair[1]), most or None):
        assert example is not None and example.source is not None
        labels = document.labels
        reference = document.text if labels is None else tokenizer.decode(labels[labels != IGNORED])
        rows.append({"input": document.prompt or tokenizer.decode(example.source), "reference": reference})
        sources.append(example.source)
    return [row | {"prediction": generator.text(ids)} for row, ids in zip(rows, generator.ids(sources))]


def rouge(rows: Sequence[Mapping[str, str]]) -> dict[str, float]:
    """The mean F1 of the rows that `predict` gives, from 0 to 100. English words are stemmed."""
    from rouge_score import rouge_scorer

    words = Words()
    if blind := sum(not words.tokenize(row["reference"]) for row in rows):
        log.warning(f"ROUGE reads only letters and digits. {blind} of {len(rows)} references have none, and score 0.")
    scorer = rouge_scorer.RougeScorer(KINDS, tokenizer=words)
    scores = [scorer.score(_sentences(row["reference"]), _sentences(row["prediction"])) for row in rows]
    return {kind: 100 * float(np.mean([score[kind].fmeasure for score in scores])) for kind in KINDS}


def _with_length(card: Card, limits: Limits, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The model writes as it does for `generate`, unless it has no length of its own or targets are given another."""
    names = {"max_length", "max_new_tokens"}
    trained = trained_limits(card)
    keeps_own = names & card.generation.keys() if trained is None else trained.length == limits.length
    return options if keeps_own or names & options.keys() else {"max_new_tokens": limits.length, **options}


def _sentences(text: str) -> str:
    """One sentence a line. Without that, ROUGE-Lsum is just ROUGE-L."""
    text = _SENTENCE_END.sub("\\1\n", text.replace(LINE_BREAK, "\n"))
    return _OTHER_SENTENCE_END.sub("\\g<0>\n", text)
