"""What a model's training decides about its use: the ids of a prompt, and the default lengths."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlm.data.read.chats import checked_text
from jaxlm.data.text.encoding import Encoder, Limits, framed, with_prefix
from jaxlm.util import notices
from jaxlm.weights.card import Card


def encode_prompts(
    card: Card, encoder: Encoder, prompts: Sequence[str], places: Sequence[str], seq_len: int | None = None
) -> list[np.ndarray]:
    """An empty prompt may get no ids. A source is cut to `seq_len` and the model's positions."""
    tokenizer, model = card.tokenizer, card.blueprint.abstract
    prompts = [with_prefix(x, card.usage.prefix) for x in map(checked_text, prompts, places)]
    if not model.is_encoder_decoder:
        encoded = encoder.encode_texts(prompts, places)
        return list(map(tokenizer.with_bos, encoded)) if card.usage.bos else encoded
    encoded = encoder.encode_texts(list(map(tokenizer.without_eos, prompts)), places)
    positions = model.max_positions
    most = min(filter(None, (seq_len, positions)), default=None)
    sources = [framed(tokenizer, ids, most) for ids in encoded]
    if cut := sum(was_cut for _, was_cut in sources):
        limit = f"the model's {most} positions" if most == positions else f"{most} tokens. For more, raise seq_len"
        notices.warn(f"{cut} of {len(sources)} sources were cut to {limit}.")
    return [ids for ids, _ in sources]


def trained_limits(card: Card) -> Limits | None:
    """None for a decoder, and for a model that has no record of its training."""
    if not (card.blueprint.family.is_encoder_decoder and card.usage.seq_len):
        return None
    return card.limits(card.usage.seq_len, card.usage.target_len)


def generation_defaults(card: Card) -> dict[str, Any]:
    """The model's generation config, over its trained lengths.

    Training writes `max_new_tokens`, which wins over a pretrained model's `max_length`.
    """
    limits = trained_limits(card)
    if limits is None:
        return card.generation
    return {"max_new_tokens": limits.length, "seq_len": limits.source_length} | card.generation
