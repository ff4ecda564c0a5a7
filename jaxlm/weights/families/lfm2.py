"""LFM2 as transformers saves it."""

from jaxlm.models.lfm2 import LFM2, LFM2Config
from jaxlm.util import schema
from jaxlm.util.arithmetic import ceil_div
from jaxlm.weights.families import llama, rotary
from jaxlm.weights.layout import Json, Layout

_BLOCK = llama.ATTENTION | {
    "attention_norm": "operator_norm",
    "attention.out": "self_attn.out_proj",
    "attention.query_norm": "self_attn.q_layernorm",
    "attention.key_norm": "self_attn.k_layernorm",
    "short_conv_norm": "operator_norm",
    "short_conv.gates_and_value": "conv.in_proj",
    "short_conv.conv": "conv.conv",
    "short_conv.out": "conv.out_proj",
    "mlp_norm": "ffn_norm",
    "mlp.gate": "feed_forward.w1",
    "mlp.up": "feed_forward.w3",
    "mlp.down": "feed_forward.w2",
}


def _mlp_width(theirs: Json) -> int:
    """The config may give the width that an MLP of the same size would have without a gate."""
    width = schema.convert(theirs["intermediate_size"], int, "intermediate_size")
    if not theirs.get("block_auto_adjust_ff_dim", True):
        return width
    width, multiplier = 2 * width // 3, theirs.get("block_ffn_dim_multiplier", 1)
    if multiplier is None:
        return width
    multiple = theirs.get("block_multiple_of", 256)
    return multiple * ceil_div(int(multiplier * width), multiple)


def _read(theirs: Json) -> Json:
    pattern = rotary.read_pattern(theirs, "conv", 1, theirs.get("full_attn_idxs"))
    return pattern | rotary.read_rope(theirs, 1e6) | {"d_ff": _mlp_width(theirs)}


def _write(ours: LFM2Config) -> Json:
    width = {"block_ff_dim": ours.mlp_width, "block_auto_adjust_ff_dim": False}
    return width | rotary.write_rope(ours) | rotary.write_pattern(ours, "conv")


_SIZES = {"vocab_size": 65536, "d_model": 2560, "d_ff": 12288, "n_kv_heads": 8, "max_positions": 128000}
LAYOUT = Layout(
    family=LFM2,
    architecture="Lfm2ForCausalLM",
    options={
        **rotary.sizes("activation", "attention_dropout", **_SIZES, tie_head=True),
        "norm_eps": ("norm_eps", 1e-5),
        "conv_taps": ("conv_L_cache", 3),
        "conv_bias": ("conv_bias", False),
    },
    own_aliases={"block_ff_dim": "d_ff", "tie_embedding": "tie_head"},
    fixed={"rope_fraction": 1},
    replaced=(*rotary.ROPE_KEYS, "full_attn_idxs"),
    read_options=_read,
    write_options=_write,
    names=lambda config: llama.names(_BLOCK) | {"final_norm": "model.embedding_norm"},
    prefix="model.",
)
