"""The recursive model as its PyTorch script saves it. That model routes whole sequences."""

from jaxlm.models.recursive import Recursive
from jaxlm.weights.layout import PROJECTIONS, Json, Layout, within

_BLOCK = {
    **within("attention", "attention", PROJECTIONS),
    "mlp.up": "feed_forward.fc1",
    "mlp.down": "feed_forward.fc2",
    "attention_norm": "ln1",
    "mlp_norm": "ln2",
}
_DEPTHS = {"simple": 1, "medium": 3, "complex": 5}
_OTHER_KEYS = (
    r"(simple|medium|complex)_recursion_steps"
    r"|max_recursion_steps|use_adaptive_stopping|confidence_threshold"  # stored, and never read
    r"|initializer_range|use_cache|return_dict|output_\w+|gradient_checkpointing"
    r"|_\w+|model_type|architectures|auto_map|(torch_)?dtype|transformers_version"
)


def _read_options(theirs: Json) -> Json:
    depths = [theirs.get(f"{name}_recursion_steps", default) for name, default in _DEPTHS.items()]
    return {"routing": "sequence", "depths": depths}


RECURSIVE = Layout(
    family=Recursive,
    options={
        "vocab_size": ("vocab_size", 50257),
        "max_positions": ("max_position_embeddings", 512),
        "d_model": ("embedding_dim", 512),
        "n_layers": ("num_layers", 6),
        "n_heads": ("num_attention_heads", 8),
        "d_ff": ("intermediate_size", 2048),
        "dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_dropout_prob", 0.1),
        "norm_eps": ("layer_norm_eps", 1e-5),
        "tie_head": ("tie_word_embeddings", True),
    },
    other_keys=_OTHER_KEYS,
    read_options=_read_options,
    names=lambda config: {
        **within("blocks.{}", "base_transformer.{}", _BLOCK),
        **within("shared", "recursion_layer.transformer_block", _BLOCK),
        "embed": "embedding_layer",
        "router.pool": "router.pooler",
        "router.hidden": "router.classifier.0",
        "router.choose": "router.classifier.3",
        "final_norm": "final_layer_norm",
        "lm_head": "language_model_head",
    },
    ignored=r".*\.(inv_freq|cos_cached|sin_cached)",  # rotary tables
)
