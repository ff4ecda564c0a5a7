"""Which tokens' rows a LoRA run trains: those that its base never learnt.

An adapter cannot teach a model to write a token whose row is missing, or is like many others'.
"""

from typing import Any

import numpy as np

from jaxlm.data.pipeline import TrainingData
from jaxlm.decoding.chat import ends_of_turn
from jaxlm.models.params import TOKEN_TABLES
from jaxlm.util import notices
from jaxlm.weights.card import Card
from jaxlm.weights.load import Stored

# Of the usual distance from a row to the mean row. SmolLM2's `<|im_end|>` is 0.02 from its
# unused neighbours in the base, and 0.2 once it has been tuned.
NEAR = 0.1
_AT_ONCE = 2**12  # rows
_IDS_AT_ONCE = 2**22


def rows_to_train(
    base: Stored | None, card: Card, data: TrainingData, named: tuple[str, ...], so_far: tuple[int, ...]
) -> tuple[int, ...]:
    """`so_far`, then new tokens, those `named`, and the data's that are reserved or untrained."""
    if base is None:
        return so_far
    size = base.card.tokenizer.size
    added = {i for i in base.card.tokenizer.added_ids if i < base.card.blueprint.config.vocab_size}
    used = _used(data, card.blueprint.config.vocab_size)
    if data.has_streams or any(x.is_of_shards for x in data.train.values()):  # these are never read whole
        used[list(added)] = True
    used_ids = np.flatnonzero(used[:size])

    rows = {*range(size, card.tokenizer.size), *map(card.tokenizer.id_of, named)}
    rows |= _reserved(base.card, card, data) & set(used_ids.tolist())
    for name in TOKEN_TABLES.keys() & base.tensors.keys():
        table = base.tensors[name].read()
        rows.update(_look_untrained(table.T if name == "lm_head.kernel" else table, used_ids, added))
    more = sorted(rows - set(so_far))
    if more:
        tokens = notices.some([repr(card.tokenizer.decode([i], keep_special=True)) for i in more])
        data.splits.notices.remarks.append(f"LoRA also trains the rows of {tokens}")
    return (*so_far, *more)[: len(used) - 1]  # the loss needs one row that stays as it is


def _used(data: TrainingData, vocab_size: int) -> np.ndarray:
    """bool [vocab]: the tokens of the training data."""
    used = np.zeros(vocab_size, bool)
    for corpus in data.train.values():
        for i in range(0 if corpus.is_generated or corpus.is_of_shards else len(corpus)):
            example = corpus[i]
            first = 0 if example.source is None else 1  # every model has met its start token
            for start in range(first, len(example.ids), _IDS_AT_ONCE):
                used[example.ids[start : start + _IDS_AT_ONCE]] = True
            if example.source is not None:
                used[example.source] = True
    return used


def _reserved(base: Card, card: Card, data: TrainingData) -> set[int]:
    """The added tokens that plain text lacks. But a chat model has met those of its template."""
    tokenizer = base.tokenizer
    ends: Any = base.generation.get("eos_token_id", tokenizer.eos_id)
    stops = np.ravel(ends).tolist()
    is_own_template = data.has_chats and card.tokenizer.chat_template == tokenizer.chat_template
    if is_own_template and ends_of_turn(card) == stops:
        return set()
    return set(tokenizer.added_ids) - {*stops, tokenizer.bos_id, tokenizer.unknown_id}


def _look_untrained(table: np.ndarray, ids: np.ndarray, added: set[int]) -> list[int]:
    """Rows that get no training fade to zero, or drift together, or were all set to the mean.

    So these are the `ids` whose rows are near zero, the mean, the last row or an added token's.
    """
    sample = np.asarray(table[:: len(table) // _AT_ONCE + 1], np.float32)
    mean = sample.mean(0)
    reach = NEAR * np.median(np.linalg.norm(sample - mean, axis=1))
    spare = sorted({*added, len(table) - 1})
    marks = np.vstack([np.asarray(table[spare], np.float32) - mean, -mean, 0 * mean])
    found = []
    for chunk in np.array_split(ids, len(ids) // _AT_ONCE + 1):
        rows = np.asarray(table[chunk], np.float32) - mean
        squares = np.square(rows).sum(1)[:, None] - 2 * rows @ marks.T + np.square(marks).sum(1)
        is_another = chunk[:, None] != [*spare, -1, -1]
        found += chunk[((squares < reach**2) & is_another).any(1)].tolist()
    return found
