"""GPT-NeoX and Pythia as transformers saves them."""

from jaxlm.models.gpt_neox import NeoX, NeoXConfig
from jaxlm.weights.families import rotary
from jaxlm.weights.layout import Json, Layout, within

_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention.qkv": "attention.query_key_value",
    "attention.out": "attention.dense",
    "mlp_norm": "post_attention_layernorm",
    "mlp.up": "mlp.dense_h_to_4h",
    "mlp.down": "mlp.dense_4h_to_h",
}


def _read(theirs: Json) -> Json:
    older = {"rope_theta": theirs.get("rotary_emb_base", 1e4), "partial_rotary_factor": None}
    return rotary.read_rope(theirs | older, fraction=theirs.get("rotary_pct", 0.25))


def _write(ours: NeoXConfig) -> Json:
    older = {"rotary_emb_base": ours.rope_theta, "rotary_pct": ours.rope_fraction}
    return older | {"rope_scaling": rotary.write_rope(ours)["rope_scaling"]}


_SIZES = {"vocab_size": 50432, "d_model": 6144, "d_ff": 24576, "n_layers": 44, "n_heads": 64}
GPT_NEOX = Layout(
    family=NeoX,
    architecture="GPTNeoXForCausalLM",
    options={
        **rotary.sizes("n_kv_heads", "d_head", **_SIZES, activation="gelu"),
        "norm_eps": ("layer_norm_eps", 1e-5),
        "dropout": ("hidden_dropout", 0.0),
        "attention_bias": ("attention_bias", True),
        "parallel": ("use_parallel_residual", True),
    },
    replaced=(*rotary.ROPE_KEYS, "rope_theta", "partial_rotary_factor"),
    read_options=_read,
    write_options=_write,
    names=lambda config: {
        "embed": "gpt_neox.embed_in",
        **within("blocks.{}", "gpt_neox.layers.{}", _BLOCK),
        "final_norm": "gpt_neox.final_layer_norm",
        "lm_head": "lm_head",
    },
    prefix="gpt_neox.",
    respelt=lambda name: name.replace("embed_out.", "lm_head."),
    in_files={"lm_head.weight": "embed_out.weight"},
    ignored=r"layers\.\d+\.attention\.((masked_)?bias|rotary_emb\.inv_freq)",
)
