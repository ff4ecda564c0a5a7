"""T5, Flan-T5 and mT5 as transformers saves them."""

import dataclasses
from typing import Any

from jaxlm.models import t5
from jaxlm.weights.layout import Json, Layout, foreign_activation, with_defaults, within

_PROJECTIONS = {"query": "q", "key": "k", "value": "v", "out": "o"}


def _names(config: Any) -> dict[str, str]:
    names = {"embed": "shared", "decoder_embed": "decoder.embed_tokens", "lm_head": "lm_head"}
    for side, last in (("encoder", 1), ("decoder", 2)):
        block = {
            **within("attention", "0.SelfAttention", _PROJECTIONS),
            **within("cross", "1.EncDecAttention", _PROJECTIONS),
            "attention_norm": "0.layer_norm",
            "cross_norm": "1.layer_norm",
            "mlp.gate": f"{last}.DenseReluDense.wi_0",
            "mlp.up": f"{last}.DenseReluDense.{'wi_1' if config.gated else 'wi'}",
            "mlp.down": f"{last}.DenseReluDense.wo",
            "mlp_norm": f"{last}.layer_norm",
        }
        names |= within(f"{side}.blocks.{{}}", f"{side}.block.{{}}.layer", block)
        names[f"{side}.position_bias"] = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias"
        names[f"{side}.norm"] = f"{side}.final_layer_norm"
    return names


def _read_options(theirs: Json) -> Json:
    mlp = str(theirs.get("feed_forward_proj", "relu"))
    implied = "gelu_new" if mlp == "gated-gelu" else mlp.removeprefix("gated-")
    return {
        "gated": theirs.get("is_gated_act", mlp.startswith("gated-")),
        "activation": theirs.get("dense_act_fn", implied),
        # Older configs say with one key that the head is untied and the output is not scaled.
        "scale_output": theirs.get("scale_decoder_outputs", theirs.get("tie_word_embeddings") is not False),
    }


def _write_options(ours: Any) -> Json:
    activation = foreign_activation(ours.activation)
    return {
        "feed_forward_proj": f"gated-{activation}".replace("gelu_new", "gelu") if ours.gated else activation,
        "dense_act_fn": activation,
        "is_gated_act": ours.gated,
        "scale_decoder_outputs": ours.scale_output,
        "is_encoder_decoder": True,
    }


T5 = Layout(
    family=t5.T5,
    architecture="T5ForConditionalGeneration",
    options={
        "vocab_size": ("vocab_size", 32128),
        "d_model": ("d_model", 512),
        "n_layers": ("num_layers", 6),
        "decoder_layers": ("num_decoder_layers", None),
        "n_heads": ("num_heads", 8),
        "d_head": ("d_kv", 64),
        "d_ff": ("d_ff", 2048),
        "dropout": ("dropout_rate", 0.1),
        "position_buckets": ("relative_attention_num_buckets", 32),
        "max_distance": ("relative_attention_max_distance", 128),
        "norm_eps": ("layer_norm_epsilon", 1e-6),
        "tie_head": ("tie_word_embeddings", True),
        "start_id": ("decoder_start_token_id", 0),
        "pad_id": ("pad_token_id", 0),
    },
    required={"is_encoder_decoder": True},
    read_options=_read_options,
    write_options=_write_options,
    names=_names,
    copies=("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
    ignored=r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",  # saved, never used
)

MT5 = dataclasses.replace(
    T5,
    architecture="MT5ForConditionalGeneration",
    options=with_defaults(T5.options, vocab_size=250112, n_layers=8, n_heads=6, d_ff=1024),
    # Its MLP is gated by default, and its output is never scaled, tied or not.
    read_options=lambda theirs: _read_options({"feed_forward_proj": "gated-gelu"} | theirs) | {"scale_output": False},
)
