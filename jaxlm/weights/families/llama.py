"""The Llama family as transformers saves it, under each of its model types."""

import dataclasses
from typing import Any

from jaxlm.errors import require
from jaxlm.models.llama import Llama, LlamaConfig
from jaxlm.weights.families.rotary import FULL, ROPE_KEYS, SLIDING, depth, read_rope, sizes, write_heads, write_rope
from jaxlm.weights.layout import Json, Layout, within

ATTENTION = {
    "attention_norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.out": "self_attn.o_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
}
MLP = {
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
}
# Our options that only some model types have, and their values in the others.
_PLAIN = dict.fromkeys(("qk_norm", "qkv_bias", "out_bias", "mlp_bias"), False)
_PLAIN_BLOCKS = {"window": None, "unwindowed_blocks": (), "unrotated_blocks": ()}


def names(block: dict[str, str]) -> dict[str, str]:
    """A whole model's, from those in a block."""
    outer = {"embed": "model.embed_tokens", "final_norm": "model.norm", "lm_head": "lm_head"}
    return outer | within("blocks.{}", "model.layers.{}", block)


def _holding(*free: str, **fixed: Any) -> dict[str, Any]:
    plain = _PLAIN | _PLAIN_BLOCKS | {"rope_fraction": 1} | fixed
    return {option: value for option, value in plain.items() if option not in free}


def _write_shared(ours: LlamaConfig) -> Json:
    return write_heads(ours) | write_rope(ours)


def _read_biases(theirs: Json) -> Json:
    return dict.fromkeys(("qkv_bias", "out_bias"), theirs.get("attention_bias", False))


def _write_biases(ours: LlamaConfig) -> Json:
    return {"attention_bias": ours.qkv_bias}


def _read_qwen_window(theirs: Json) -> Json:
    window = theirs.get("sliding_window", 4096) if theirs.get("use_sliding_window") else None
    layers, kinds = depth(theirs, 32), theirs.get("layer_types")
    if kinds is None:
        first = theirs.get("max_window_layers", 28) if window else layers
        kinds = [FULL if i < first else SLIDING for i in range(layers)]
    known = {FULL, SLIDING} if window else {FULL}
    require(len(kinds) == layers and set(kinds) <= known, f"layer_types={kinds!r} is not supported.")
    if SLIDING not in kinds:
        return {}
    unwindowed = [i for i, kind in enumerate(kinds) if kind == FULL]
    return {"window": window, "unwindowed_blocks": unwindowed}


def _write_qwen_window(ours: LlamaConfig) -> Json:
    slides = ours.window is not None
    full = ours.unwindowed_blocks if slides else range(ours.n_layers)
    kinds = [FULL if i in full else SLIDING for i in range(ours.n_layers)]
    return {"use_sliding_window": slides, "sliding_window": ours.window, "layer_types": kinds}


def _read_smollm3(theirs: Json) -> Json:
    require(set(theirs.get("layer_types") or ()) <= {FULL}, "layer_types with a sliding window is not supported.")
    layers, every = depth(theirs, 36), theirs.get("no_rope_layer_interval", 4)
    # Despite its name, the list has 1 for a block that does rotate.
    rotates = theirs.get("no_rope_layers") or [(i + 1) % every for i in range(layers)]
    unrotated = [i for i, flag in enumerate(rotates[:layers]) if not flag]
    return read_rope(theirs, 2e6) | _read_biases(theirs) | {"unrotated_blocks": unrotated}


def _write_smollm3(ours: LlamaConfig) -> Json:
    rotates = [int(i not in ours.unrotated_blocks) for i in range(ours.n_layers)]
    return _write_shared(ours) | _write_biases(ours) | {"no_rope_layers": rotates}


def _has_one_kind_of_bias(ours: LlamaConfig) -> bool:
    return ours.qkv_bias == ours.out_bias


LLAMA = Layout(
    family=Llama,
    architecture="LlamaForCausalLM",
    options=sizes() | {"mlp_bias": ("mlp_bias", False)},
    required={"rope_interleaved": False},
    fixed=_holding("qkv_bias", "out_bias", "mlp_bias"),
    allows=lambda ours: _has_one_kind_of_bias(ours) and ours.d_model % ours.n_heads == 0,
    replaced=ROPE_KEYS,
    read_options=lambda theirs: read_rope(theirs) | _read_biases(theirs),
    write_options=lambda ours: _write_shared(ours) | _write_biases(ours),
    names=lambda config: names(ATTENTION | MLP),
    prefix="model.",
    ignored=r"(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq",
)

MISTRAL = dataclasses.replace(
    LLAMA,
    architecture="MistralForCausalLM",
    options=sizes(d_ff=14336, n_kv_heads=8, max_positions=131072) | {"window": ("sliding_window", 4096)},
    required={"layer_types": None},
    fixed=_holding("window"),
    allows=lambda ours: True,
    read_options=read_rope,
    write_options=_write_shared,
)

_QWEN_SIZES = {"vocab_size": 151936, "d_ff": 22016, "n_kv_heads": 32, "max_positions": 32768}
QWEN2 = dataclasses.replace(
    LLAMA,
    architecture="Qwen2ForCausalLM",
    options=sizes(**_QWEN_SIZES),
    fixed=_holding("window", "unwindowed_blocks", qkv_bias=True),
    allows=lambda ours: True,
    read_options=lambda theirs: read_rope(theirs) | _read_qwen_window(theirs),
    write_options=lambda ours: _write_shared(ours) | _write_qwen_window(ours),
)

QWEN3 = dataclasses.replace(
    LLAMA,
    architecture="Qwen3ForCausalLM",
    options=sizes(**_QWEN_SIZES, d_head=128),
    fixed=_holding("window", "unwindowed_blocks", "qkv_bias", "out_bias", qk_norm=True),
    allows=_has_one_kind_of_bias,
    read_options=lambda theirs: read_rope(theirs) | _read_biases(theirs) | _read_qwen_window(theirs),
    write_options=lambda ours: _write_shared(ours) | _write_biases(ours) | _write_qwen_window(ours),
)

_SMOLLM3_SIZES = {"vocab_size": 128256, "d_model": 2048, "n_layers": 36, "n_heads": 16, "n_kv_heads": 4}
SMOLLM3 = dataclasses.replace(
    LLAMA,
    architecture="SmolLM3ForCausalLM",
    options=sizes(**_SMOLLM3_SIZES, max_positions=32768, tie_head=True) | {"mlp_bias": ("mlp_bias", False)},
    required={"use_sliding_window": False},
    fixed=_holding("unrotated_blocks", "qkv_bias", "out_bias", "mlp_bias"),
    allows=_has_one_kind_of_bias,
    read_options=_read_smollm3,
    write_options=_write_smollm3,
)
