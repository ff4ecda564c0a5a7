"""Gemma 3's text model as transformers saves it."""

from jaxlm.errors import require
from jaxlm.models.gemma3 import Gemma3, Gemma3Config
from jaxlm.weights.families import llama, rotary
from jaxlm.weights.families.rotary import FULL, SLIDING
from jaxlm.weights.layout import Json, Layout

_NORMS = {
    "after_attention": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "after_mlp": "post_feedforward_layernorm",
}


def _read(theirs: Json) -> Json:
    is_causal = not theirs.get("use_bidirectional_attention")
    require(is_causal, "use_bidirectional_attention=True is not supported.")
    ropes = theirs.get("rope_parameters") or {}
    require(ropes.keys() <= {FULL, SLIDING}, f"rope_parameters={ropes!r} is not supported.")
    full = (ropes.get(FULL) or {}) | (theirs.get("rope_scaling") or {})
    local = rotary.read_rope({"rope_parameters": ropes.get(SLIDING)}, theirs.get("rope_local_base_freq", 1e4))
    require("rope_factor" not in local, f"rope_parameters scales {SLIDING}, which is not supported.")
    options = rotary.read_rope(theirs | {"rope_scaling": None, "rope_parameters": full}, 1e6)
    pattern = rotary.read_pattern(theirs, SLIDING, theirs.get("sliding_window_pattern", 6))
    return options | pattern | {"window_rope_theta": local["rope_theta"]}


def _write(ours: Gemma3Config) -> Json:
    return {
        **rotary.write_rope(ours),
        **rotary.write_pattern(ours, SLIDING, "sliding_window_pattern"),
        "rope_local_base_freq": ours.window_rope_theta,
        "query_pre_attn_scalar": int(ours.score_divisor or ours.head_dim),
    }


def _is_allowed(ours: Gemma3Config) -> bool:
    return ours.d_model % ours.n_heads == 0 and (ours.score_divisor or 1) % 1 == 0


_SIZES = {"vocab_size": 262208, "d_model": 2304, "d_ff": 9216, "n_layers": 26, "n_heads": 8}
GEMMA3 = Layout(
    family=Gemma3,
    architecture="Gemma3ForCausalLM",
    options={
        **rotary.sizes(**_SIZES, n_kv_heads=4, d_head=256, max_positions=131072, tie_head=True),
        "activation": ("hidden_activation", "gelu_pytorch_tanh"),
        "attention_bias": ("attention_bias", False),
        "window": ("sliding_window", 4096),
        "score_divisor": ("query_pre_attn_scalar", 256),
    },
    required={"final_logit_softcapping": None, "attn_logit_softcapping": None},
    fixed={"rope_fraction": 1},
    allows=_is_allowed,
    replaced=(*rotary.ROPE_KEYS, "sliding_window_pattern", "_sliding_window_pattern"),
    read_options=_read,
    write_options=_write,
    names=lambda config: llama.names(llama.ATTENTION | llama.MLP | _NORMS),
    prefix="model.",
)
