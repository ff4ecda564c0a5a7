"""The lengths that an encoder-decoder was trained with, as its defaults for generating."""

from typing import Any

from jaxlm.data.text.encoding import Limits
from jaxlm.weights.card import Card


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
