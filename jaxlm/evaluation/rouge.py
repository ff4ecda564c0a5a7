"""ROUGE scores, by the rouge-score package. Nothing is downloaded."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import regex

from jaxlm.decoding.generate import LINE_BREAK
from jaxlm.util.console import log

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


def rouge(lines: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """The mean F1 of predictions, from 0 to 100. Each kind takes a row's best reference."""
    from rouge_score import rouge_scorer

    words = Words()
    scorer = rouge_scorer.RougeScorer(KINDS, tokenizer=words)
    scores, blind = [], 0
    for line in (line for line in lines if line["reference"]):
        given = line["reference"]
        references = list(map(_sentences, [given] if isinstance(given, str) else given))
        scores.append(scorer.score_multi(references, _sentences(line["prediction"])))
        blind += not any(map(words.tokenize, references))
    if blind:
        count = f"{blind} of {len(scores)} references"
        log.warning(f"ROUGE reads only letters and digits. {count} have none, and score 0.")
    return {kind: 100 * float(np.mean([x[kind].fmeasure for x in scores])) for kind in KINDS}


def _sentences(text: str) -> str:
    """One sentence a line. Without that, ROUGE-Lsum is just ROUGE-L."""
    text = _SENTENCE_END.sub("\\1\n", text.replace(LINE_BREAK, "\n"))
    return _OTHER_SENTENCE_END.sub("\\g<0>\n", text)
