"""The Llama family as transformers saves it, under each of its model types."""

import dataclasses
from typing import Any

from jaxlm.errors import require
from jaxlm.models.llama import Llama, LlamaConfig
from jaxlm.weights.families.rotary import FULL, ROPE_KEYS, SLIDING, depth, full_blocks, read_rope, sizes, write_rope
from jaxlm.weights.layout import PROJECTIONS, Json, Layout, within

_HEADS = PROJECTIONS | {"out": "o_proj", "query_norm": "q_norm", "key_norm": "k_norm"}
ATTENTION = {"attention_norm": "input_layernorm"} | within("attention", "self_attn", _HEADS)
MLP = {
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
}
# Our options that only some model types have, and their values in the others.
_PLAIN = dict.fromkeys(("qk_norm", "qkv_bias", "out_bias", "mlp_bias"), False)
_PLAIN_BLOCKS = {"window": None, "unwindowed_blocks": (), "unrotated_blocks": ()}
_ATTENTION_BIAS = dict.fromkeys(("qkv_bias", "out_bias"), ("attention_bias", False))
_BIASES = _ATTENTION_BIAS | {"mlp_bias": ("mlp_bias", False)}


def names(block: dict[str, str]) -> dict[str, str]:
    """A whole model's, from those in a block."""
    outer = {"embed": "model.embed_tokens", "final_norm": "model.norm", "lm_head": "lm_head"}
    return outer | within("blocks.{}", "model.layers.{}", block)


def _holding(*free: str, **fixed: Any) -> dict[str, Any]:
    plain = _PLAIN | _PLAIN_BLOCKS | {"rope_fraction": 1} | fixed
    return {option: value for option, value in plain.items() if option not in free}


def _read_qwen(theirs: Json) -> Json:
    window = theirs.get("sliding_window", 4096) if theirs.get("use_sliding_window") else None
    full = full_blocks(theirs, SLIDING if window else FULL)
    if window and full is None:
        full = list(range(theirs.get("max_window_layers", 28)))
    if full is None or len(full) >= depth(theirs):
        return read_rope(theirs)
    return read_rope(theirs) | {"window": window, "unwindowed_blocks": full}


def _write_qwen(ours: LlamaConfig) -> Json:
    slides = ours.window is not None
    full = ours.unwindowed_blocks if slides else range(ours.n_layers)
    kinds = [FULL if i in full else SLIDING for i in range(ours.n_layers)]
    return write_rope(ours) | {"use_sliding_window": slides, "sliding_window": ours.window, "layer_types": kinds}


def _read_smollm3(theirs: Json) -> Json:
    require(set(theirs.get("layer_types") or ()) <= {FULL}, "layer_types with a sliding window is not supported.")
    layers, every = depth(theirs), theirs.get("no_rope_layer_interval", 4)
    # Despite its name, the list has 1 for a block that does rotate.
    rotates = theirs.get("no_rope_layers") or [(i + 1) % every for i in range(layers)]
    unrotated = [i for i, flag in enumerate(rotates[:layers]) if not flag]
    return read_rope(theirs, 2e6) | {"unrotated_blocks": unrotated}


def _write_smollm3(ours: LlamaConfig) -> Json:
    rotates = [int(i not in ours.unrotated_blocks) for i in range(ours.n_layers)]
    return write_rope(ours) | {"no_rope_layers": rotates}


def _has_one_kind_of_bias(ours: LlamaConfig) -> bool:
    return ours.qkv_bias == ours.out_bias


LLAMA = Layout(
    family=Llama,
    architecture="LlamaForCausalLM",
    options=sizes() | _BIASES,
    required={"rope_interleaved": False},
    fixed=_holding(*_BIASES),
    allows=lambda ours: _has_one_kind_of_bias(ours) and ours.d_model % ours.n_heads == 0,
    replaced=ROPE_KEYS,
    read_options=read_rope,
    write_options=write_rope,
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
)

_QWEN_SIZES = {"vocab_size": 151936, "d_ff": 22016, "n_kv_heads": 32, "max_positions": 32768}
QWEN2 = dataclasses.replace(
    LLAMA,
    architecture="Qwen2ForCausalLM",
    options=sizes(**_QWEN_SIZES),
    fixed=_holding("window", "unwindowed_blocks", qkv_bias=True),
    allows=lambda ours: True,
    read_options=_read_qwen,
    write_options=_write_qwen,
)

QWEN3 = dataclasses.replace(
    QWEN2,
    architecture="Qwen3ForCausalLM",
    options=sizes(**_QWEN_SIZES, d_head=128) | _ATTENTION_BIAS,
    fixed=_holding("window", "unwindowed_blocks", *_ATTENTION_BIAS, qk_norm=True),
    allows=_has_one_kind_of_bias,
)

_SMOLLM3_SIZES = {"vocab_size": 128256, "d_model": 2048, "n_layers": 36, "n_heads": 16, "n_kv_heads": 4}
SMOLLM3 = dataclasses.replace(
    LLAMA,
    architecture="SmolLM3ForCausalLM",
    options=sizes(**_SMOLLM3_SIZES, max_positions=32768, tie_head=True) | _BIASES,
    required={"use_sliding_window": False},
    fixed=_holding("unrotated_blocks", *_BIASES),
    allows=_has_one_kind_of_bias,
    read_options=_read_smollm3,
    write_options=_write_smollm3,
)
