"""Qwen3.5's text model as transformers saves it, alone or beside its vision and draft weights."""

import re

from jaxlm.models.qwen3_5 import Qwen35, Qwen35Config
from jaxlm.weights.families import llama, rotary
from jaxlm.weights.layout import Json, Layout, within

_LINEAR = "linear_attention"
_DELTA = {
    "qkv": "in_proj_qkv",
    "gate": "in_proj_z",
    "strength": "in_proj_b",
    "fade": "in_proj_a",
    "fade_bias": "dt_bias",
    "fade_log_scale": "A_log",
    "conv": "conv1d",
    "norm": "norm",
    "out": "out_proj",
}
_BLOCK = {"delta_norm": "input_layernorm"} | within("delta", "linear_attn", _DELTA)


def text_config(whole: Json) -> Json:
    """Of a checkpoint that has vision too. Either config may say that the head is tied."""
    text = whole.get("text_config") or {}
    outer = {key: whole[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in whole}
    is_tied = bool(whole.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
    return outer | text | {"model_type": "qwen3_5_text", "tie_word_embeddings": is_tied}


def _respelt(name: str) -> str:
    is_other_part = re.search(r"(^|\.)(visual|mtp)\.", name)
    return "" if is_other_part else name.replace("language_model.", "")


def _read(theirs: Json) -> Json:
    pattern = rotary.read_pattern(theirs, _LINEAR, theirs.get("full_attention_interval", 4))
    return pattern | rotary.read_rope(theirs, fraction=0.25)


def _write(ours: Qwen35Config) -> Json:
    rope = rotary.write_rope(ours)["rope_scaling"] or {"rope_type": "default"}
    rope |= {"rope_theta": ours.rope_theta, "partial_rotary_factor": ours.rope_fraction}
    # Pairs take turns among an image's three axes. In text, all three hold the position.
    pairs = int(ours.head_dim * ours.rope_fraction) // 2
    rope |= {"mrope_section": [len(range(i, pairs, 3)) for i in range(3)], "mrope_interleaved": True}
    pattern = rotary.write_pattern(ours, _LINEAR, "full_attention_interval")
    positions = {"rope_parameters": rope, "partial_rotary_factor": ours.rope_fraction}
    return pattern | positions | {"hidden_act": "silu"}


_SIZES = {"vocab_size": 248320, "d_ff": 12288, "n_heads": 16, "n_kv_heads": 4, "d_head": 256}
QWEN3_5 = Layout(
    family=Qwen35,
    architecture="Qwen3_5ForCausalLM",
    options={
        **rotary.sizes("activation", **_SIZES, max_positions=32768),
        "attention_bias": ("attention_bias", False),
        "delta_heads": ("linear_num_value_heads", 32),
        "delta_key_heads": ("linear_num_key_heads", 16),
        "delta_key_dim": ("linear_key_head_dim", 128),
        "delta_value_dim": ("linear_value_head_dim", 128),
        "conv_taps": ("linear_conv_kernel_dim", 4),
    },
    required={"hidden_act": "silu", "attn_output_gate": True},
    replaced=(*rotary.ROPE_KEYS, "rope_theta", "full_attention_interval", "mtp_num_hidden_layers"),
    read_options=_read,
    write_options=_write,
    names=lambda config: llama.names(llama.ATTENTION | llama.MLP | _BLOCK),
    prefix="model.",
    respelt=_respelt,
)
