"""The Llama family as transformers saves it, under each of its model types."""

import dataclasses
from typing import Any

from jaxlm.errors import UserError, require
from jaxlm.models.llama import Llama, LlamaConfig
from jaxlm.util import schema
from jaxlm.weights.layout import Json, Layout, within

_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.out": "self_attn.o_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
}
_NAMES = {
    "embed": "model.embed_tokens",
    **within("blocks.{}", "model.layers.{}", _BLOCK),
    "final_norm": "model.norm",
    "lm_head": "lm_head",
}
# Our options that only some model types have, and their values in the others.
_PLAIN = dict.fromkeys(("qk_norm", "qkv_bias", "out_bias", "mlp_bias"), False)
_PLAIN_BLOCKS = {"window": None, "unwindowed_blocks": (), "unrotated_blocks": ()}
_LLAMA3_ROPE = {
    "rope_factor": "factor",
    "rope_original_positions": "original_max_position_embeddings",
    "rope_low_turns": "low_freq_factor",
    "rope_high_turns": "high_freq_factor",
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


def _options(**defaults: Any) -> dict[str, tuple[str, Any]]:
    """Llama's, with another model type's defaults."""
    options = {
        "vocab_size": ("vocab_size", 32000),
        "d_model": ("hidden_size", 4096),
        "d_ff": ("intermediate_size", 11008),
        "n_layers": ("num_hidden_layers", 32),
        "n_heads": ("num_attention_heads", 32),
        "n_kv_heads": ("num_key_value_heads", None),
        "d_head": ("head_dim", None),
        "max_positions": ("max_position_embeddings", 2048),
        "activation": ("hidden_act", "silu"),
        "attention_dropout": ("attention_dropout", 0.0),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "tie_head": ("tie_word_embeddings", False),
    }
    return {ours: (key, defaults.get(ours, default)) for ours, (key, default) in options.items()}


def _holding(*free: str, **fixed: Any) -> dict[str, Any]:
    plain = _PLAIN | _PLAIN_BLOCKS | fixed
    return {option: value for option, value in plain.items() if option not in free}


def _read_rope(theirs: Json, theta: float = 10_000.0) -> Json:
    key = "rope_scaling" if theirs.get("rope_scaling") else "rope_parameters"
    rope = theirs.get(key) or {}
    require(isinstance(rope, dict) and not rope.keys() & {_FULL, _SLIDING}, f"{key}={rope!r} is not supported.")
    kind = rope.get("rope_type", rope.get("type", "default"))
    wanted = {"default": {}, "linear": {"rope_factor": "factor"}, "llama3": _LLAMA3_ROPE}
    require(kind in wanted, f"{key} has rope_type={kind!r}, which is not supported, only {', '.join(wanted)}.")
    fraction = rope.get("partial_rotary_factor", theirs.get("partial_rotary_factor"))
    require(fraction in (None, 1), f"partial_rotary_factor={fraction!r} is not supported.")
    try:
        scaling = {ours: rope[name] for ours, name in wanted[kind].items()}
    except KeyError as error:
        raise UserError(f"{key} lacks {error}.") from None
    return scaling | {"rope_theta": rope.get("rope_theta", theirs.get("rope_theta", theta))}


def _write_shared(ours: LlamaConfig) -> Json:
    """Rotary options go under their older keys, which every reader knows."""
    scaling = None
    if ours.rope_original_positions is not None:
        scaling = {name: getattr(ours, option) for option, name in _LLAMA3_ROPE.items()}
        scaling = {"rope_type": "llama3"} | scaling
    elif ours.rope_factor != 1:
        scaling = {"rope_type": "linear", "factor": ours.rope_factor}
    sizes = {"num_key_value_heads": ours.kv_heads, "head_dim": ours.head_dim}
    return sizes | {"rope_theta": ours.rope_theta, "rope_scaling": scaling}


def _read_biases(theirs: Json) -> Json:
    return dict.fromkeys(("qkv_bias", "out_bias"), theirs.get("attention_bias", False))


def _write_biases(ours: LlamaConfig) -> Json:
    return {"attention_bias": ours.qkv_bias}


def _depth(theirs: Json, default: int) -> int:
    return schema.convert(theirs.get("num_hidden_layers", default), int, "num_hidden_layers")


def _read_qwen_window(theirs: Json) -> Json:
    window = theirs.get("sliding_window", 4096) if theirs.get("use_sliding_window") else None
    depth, kinds = _depth(theirs, 32), theirs.get("layer_types")
    if kinds is None:
        first = theirs.get("max_window_layers", 28) if window else depth
        kinds = [_FULL if i < first else _SLIDING for i in range(depth)]
    known = {_FULL, _SLIDING} if window else {_FULL}
    require(len(kinds) == depth and set(kinds) <= known, f"layer_types={kinds!r} is not supported.")
    if _SLIDING not in kinds:
        return {}
    unwindowed = [i for i, kind in enumerate(kinds) if kind == _FULL]
    return {"window": window, "unwindowed_blocks": unwindowed}


def _write_qwen_window(ours: LlamaConfig) -> Json:
    slides = ours.window is not None
    full = ours.unwindowed_blocks if slides else range(ours.n_layers)
    kinds = [_FULL if i in full else _SLIDING for i in range(ours.n_layers)]
    return {"use_sliding_window": slides, "sliding_window": ours.window, "layer_types": kinds}


def _read_smollm3(theirs: Json) -> Json:
    require(set(theirs.get("layer_types") or ()) <= {_FULL}, "layer_types with a sliding window is not supported.")
    depth, every = _depth(theirs, 36), theirs.get("no_rope_layer_interval", 4)
    # Despite its name, the list has 1 for a block that does rotate.
    rotates = theirs.get("no_rope_layers") or [(i + 1) % every for i in range(depth)]
    unrotated = [i for i, flag in enumerate(rotates[:depth]) if not flag]
    return _read_rope(theirs, 2e6) | _read_biases(theirs) | {"unrotated_blocks": unrotated}


def _write_smollm3(ours: LlamaConfig) -> Json:
    rotates = [int(i not in ours.unrotated_blocks) for i in range(ours.n_layers)]
    return _write_shared(ours) | _write_biases(ours) | {"no_rope_layers": rotates}


def _has_one_kind_of_bias(ours: LlamaConfig) -> bool:
    return ours.qkv_bias == ours.out_bias


LLAMA = Layout(
    family=Llama,
    architecture="LlamaForCausalLM",
    options=_options() | {"mlp_bias": ("mlp_bias", False)},
    required={"rope_interleaved": False},
    fixed=_holding("qkv_bias", "out_bias", "mlp_bias"),
    allows=lambda ours: _has_one_kind_of_bias(ours) and ours.d_model % ours.n_heads == 0,
    replaced=("rope_parameters",),
    read_options=lambda theirs: _read_rope(theirs) | _read_biases(theirs),
    write_options=lambda ours: _write_shared(ours) | _write_biases(ours),
    names=lambda config: _NAMES,
    prefix="model.",
    ignored=r"(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq",
)

MISTRAL = dataclasses.replace(
    LLAMA,
    architecture="MistralForCausalLM",
    options=_options(d_ff=14336, n_kv_heads=8, max_positions=131072) | {"window": ("sliding_window", 4096)},
    required={"layer_types": None},
    fixed=_holding("window"),
    allows=lambda ours: True,
    read_options=_read_rope,
    write_options=_write_shared,
)

_QWEN_SIZES = {"vocab_size": 151936, "d_ff": 22016, "n_kv_heads": 32, "max_positions": 32768}
QWEN2 = dataclasses.replace(
    LLAMA,
    architecture="Qwen2ForCausalLM",
    options=_options(**_QWEN_SIZES),
    fixed=_holding("window", "unwindowed_blocks", qkv_bias=True),
    allows=lambda ours: True,
    read_options=lambda theirs: _read_rope(theirs) | _read_qwen_window(theirs),
    write_options=lambda ours: _write_shared(ours) | _write_qwen_window(ours),
)

QWEN3 = dataclasses.replace(
    LLAMA,
    architecture="Qwen3ForCausalLM",
    options=_options(**_QWEN_SIZES, d_head=128),
    fixed=_holding("window", "unwindowed_blocks", "qkv_bias", "out_bias", qk_norm=True),
    allows=_has_one_kind_of_bias,
    read_options=lambda theirs: _read_rope(theirs) | _read_biases(theirs) | _read_qwen_window(theirs),
    write_options=lambda ours: _write_shared(ours) | _write_biases(ours) | _write_qwen_window(ours),
)

_SMOLLM3_SIZES = {"vocab_size": 128256, "d_model": 2048, "n_layers": 36, "n_heads": 16, "n_kv_heads": 4}
SMOLLM3 = dataclasses.replace(
    LLAMA,
    architecture="SmolLM3ForCausalLM",
    options=_options(**_SMOLLM3_SIZES, max_positions=32768, tie_head=True) | {"mlp_bias": ("mlp_bias", False)},
    required={"use_sliding_window": False},
    fixed=_holding("unrotated_blocks", "qkv_bias", "out_bias", "mlp_bias"),
    allows=_has_one_kind_of_bias,
    read_options=_read_smollm3,
    write_options=_write_smollm3,
)
