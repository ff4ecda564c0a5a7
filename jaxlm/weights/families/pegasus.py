"""Pegasus and BART as transformers saves them."""

import dataclasses
from typing import Any

import numpy as np

from jaxlm.models.pegasus import Bart, BartConfig, Pegasus, sinusoids
from jaxlm.weights.layout import PROJECTIONS, Layout, with_defaults, within

_BLOCK = {
    **within("attention", "self_attn", PROJECTIONS),
    **within("cross", "encoder_attn", PROJECTIONS),
    "attention_norm": "self_attn_layer_norm",
    "cross_norm": "encoder_attn_layer_norm",
    "mlp.up": "fc1",
    "mlp.down": "fc2",
    "mlp_norm": "final_layer_norm",
}


def _names(config: Any) -> dict[str, str]:
    names = {"embed": "model.shared", "lm_head": "lm_head", "logits_bias": "final_logits_bias"}
    names["decoder_embed"] = "model.decoder.embed_tokens"
    norm = "layernorm_embedding" if isinstance(config, BartConfig) else "layer_norm"
    for side in ("encoder", "decoder"):
        names |= within(f"{side}.blocks.{{}}", f"model.{side}.layers.{{}}", _BLOCK)
        names[f"{side}.norm"] = f"model.{side}.{norm}"
        names[f"{side}.positions"] = f"model.{side}.embed_positions"
        names[f"{side}.sinusoids"] = f"model.{side}.embed_positions.weight"
    return names


def _computed(config: Any) -> dict[str, np.ndarray]:
    table = sinusoids(config.max_positions, config.d_model)
    return {"logits_bias": np.zeros(config.vocab_size), "encoder.sinusoids": table, "decoder.sinusoids": table}


PEGASUS = Layout(
    family=Pegasus,
    architecture="PegasusForConditionalGeneration",
    options={
        "vocab_size": ("vocab_size", 50265),
        "max_positions": ("max_position_embeddings", 1024),
        "d_model": ("d_model", 1024),
        "n_layers": ("encoder_layers", 12),
        "decoder_layers": ("decoder_layers", 12),
        "n_heads": ("encoder_attention_heads", 16),
        "decoder_heads": ("decoder_attention_heads", 16),
        "d_ff": ("encoder_ffn_dim", 4096),
        "decoder_d_ff": ("decoder_ffn_dim", 4096),
        "activation": ("activation_function", "gelu"),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.0),
        "activation_dropout": ("activation_dropout", 0.0),
        "encoder_layerdrop": ("encoder_layerdrop", 0.0),
        "decoder_layerdrop": ("decoder_layerdrop", 0.0),
        "scale_embedding": ("scale_embedding", False),
        "tie_head": ("tie_word_embeddings", True),
        "start_id": ("decoder_start_token_id", 0),
        "pad_id": ("pad_token_id", 0),
    },
    required={"is_encoder_decoder": True},
    write_options=lambda ours: {"is_encoder_decoder": True},
    names=_names,
    prefix="model.",
    copies=("model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight"),
    unties_copies=True,
    ignored=r"(en|de)coder\.version",
    computed=_computed,
)

BART = dataclasses.replace(
    PEGASUS,
    family=Bart,
    architecture="BartForConditionalGeneration",
    options=with_defaults(PEGASUS.options, start_id=2, pad_id=1),
)
