"""Shows a text while its tokens arrive, at a cost a token that does not grow with the text."""

from collections.abc import Callable

import numpy as np

LONGEST_TAIL = 64  # tokens that are decoded again with each new one
KEPT_TOKENS = 16  # of a cut tail: enough for a new token to read as it does in the whole text
_UNSETTLED = "\ufffd '\r"  # the next token may complete these, or tidy them away
_MOST_HELD = 4  # characters


class LiveText:
    def __init__(self, decode: Callable[[np.ndarray], str], show: Callable[[str], None]) -> None:
        self._decode, self._show = decode, show
        self._start = 0  # the tail's first token
        self._shown = ""  # of the tail's text
        self._count = 0  # characters shown in all

    def update(self, ids: np.ndarray) -> None:
        """Takes all the ids so far."""
        text = self._decode(ids[self._start :])
        if not text.startswith(self._shown):
            return
        settled = max(len(text.rstrip(_UNSETTLED)), len(text) - _MOST_HELD, len(self._shown))
        self._show(text[len(self._shown) : settled])
        self._count += settled - len(self._shown)
        self._shown = text[:settled]
        if len(ids) - self._start > LONGEST_TAIL:
            self._cut_tail(ids, held=text[settled:])

    def finish(self, text: str) -> None:
        """Shows the rest of the whole text."""
        self._show(text[self._count :])

    def _cut_tail(self, ids: np.ndarray, held: str) -> None:
        tail = self._decode(ids[-KEPT_TOKENS:])
        splits_character = tail.startswith("\ufffd")
        if tail.endswith(held) and not splits_character:
            self._start = len(ids) - KEPT_TOKENS
            self._shown = tail.removesuffix(held)
