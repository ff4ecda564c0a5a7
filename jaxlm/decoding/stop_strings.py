"""Stop strings as an automaton over tokens, which the compiled loop matches across tokens."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.util.arithmetic import round_up

STATES_STEP = 16  # a table has a multiple of this many states, so that new strings seldom compile


class StopTable(NamedTuple):
    """Arrays of [states, vocab]. A state is the longest start of a stop string ending the text."""

    next_state: Any
    completes: Any  # whether a stop string ends within the token

    def state_after(self, ids: Sequence[int] | np.ndarray) -> int:
        return functools.reduce(lambda state, token: int(self.next_state[state, token]), ids, 0)


@functools.lru_cache(maxsize=8)
def stop_table(strings: tuple[str, ...], tokenizer: Tokenizer, vocab_size: int) -> StopTable:
    stops = tuple(string.encode() for string in strings)
    starts = sorted({b""} | {stop[:i] for stop in stops for i in range(len(stop))}, key=len)
    index = {start: i for i, start in enumerate(starts)}
    states = round_up(len(starts), STATES_STEP) if stops else 1
    by_byte, ends = np.zeros((states, 256), np.int32), np.zeros((states, 256), bool)
    for start, state in index.items():
        for byte in set(b"".join(stops)):
            text = start + bytes([byte])
            endings = (text[i:] for i in range(len(text) + 1))
            by_byte[state, byte] = next(index[x] for x in endings if x in index)
            ends[state, byte] = text.endswith(stops)

    # Run every token from every state, a byte at a time.
    shape = states, vocab_size
    table = StopTable(np.indices(shape, np.int32)[0], np.zeros(shape, bool))
    pieces = tokenizer.token_bytes[:vocab_size] if stops else []
    lengths = np.array([len(piece) for piece in pieces], int)
    content = np.frombuffer(b"".join(pieces), np.uint8)
    offsets = np.cumsum(lengths) - lengths
    for i in range(lengths.max(initial=0)):
        (tokens,) = np.nonzero(lengths > i)
        at = table.next_state[:, tokens], content[offsets[tokens] + i]
        table.completes[:, tokens] |= ends[at]
        table.next_state[:, tokens] = by_byte[at]
    return table
