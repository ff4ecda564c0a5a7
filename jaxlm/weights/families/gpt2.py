"""The transformer as transformers' GPT-2, and as the tiny PyTorch script saves it."""

from typing import Any

import numpy as np

from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.data.text.vocabulary import from_merges
from jaxlm.errors import UserError, require
from jaxlm.models.params import Blueprint, Params
from jaxlm.models.transformer import Transformer
from jaxlm.weights.layout import Layout

GPT2 = Layout(
    family=Transformer,
    architecture="GPT2LMHeadModel",
    options={
        "vocab_size": ("vocab_size", 50257),
        "max_positions": ("n_positions", 1024),
        "d_model": ("n_embd", 768),
        "n_layers": ("n_layer", 12),
        "n_heads": ("n_head", 12),
        "d_ff": ("n_inner", None),
        "activation": ("activation_function", "gelu_new"),
        "dropout": ("resid_pdrop", 0.1),
        "embedding_dropout": ("embd_pdrop", 0.1),
        "attention_dropout": ("attn_pdrop", 0.1),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "tie_head": ("tie_word_embeddings", True),
    },
    required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    allows=lambda ours: ours.tie_head or not ours.head_bias,
    read_options=lambda theirs: {"head_bias": False},
    names=lambda config: {
        "embed": "transformer.wte",
        "positions": "transformer.wpe",
        "blocks.{}.attention_norm": "transformer.h.{}.ln_1",
        "blocks.{}.qkv": "transformer.h.{}.attn.c_attn",
        "blocks.{}.out": "transformer.h.{}.attn.c_proj",
        "blocks.{}.mlp_norm": "transformer.h.{}.ln_2",
        "blocks.{}.mlp.up": "transformer.h.{}.mlp.c_fc",
        "blocks.{}.mlp.down": "transformer.h.{}.mlp.c_proj",
        "final_norm": "transformer.ln_f",
        "lm_head": "lm_head",
    },
    prefix="transformer.",
    ignored=r"h\.\d+\.attn\.(masked_)?bias",  # the causal mask
    stores_kernels_as_we_do=r"transformer\.",
)

TINY = Layout(
    family=Transformer,
    options={
        "vocab_size": ("vocab_size", 65),
        "max_positions": ("block_size", 128),
        "d_model": ("n_embd", 128),
        "n_layers": ("n_layer", 4),
        "n_heads": ("n_head", 4),
        "dropout": ("dropout", 0.1),
    },
    other_keys="(?!)",
    names=lambda config: {
        "embed": "token_embedding",
        "positions": "position_embedding",
        "blocks.{}.attention_norm": "blocks.{}.ln_1",
        "blocks.{}.qkv": "blocks.{}.attn.qkv",
        "blocks.{}.out": "blocks.{}.attn.proj",
        "blocks.{}.mlp_norm": "blocks.{}.ln_2",
        "blocks.{}.mlp.up": "blocks.{}.ffwd.net.0",
        "blocks.{}.mlp.down": "blocks.{}.ffwd.net.2",
        "final_norm": "ln_f",
        "lm_head": "lm_head",
    },
    ignored=r"blocks\.\d+\.attn\.causal_mask",
)


def tiny_tokenizer(saved: Any, where: str) -> Tokenizer:
    """The tiny script's tokenizer. Its BPE merges across the whole text, not within words."""
    try:
        kind = saved.get("type", "char")
        vocabulary = {token: int(i) for token, i in saved["stoi"].items()}
        merges = [(first, second) for first, second in saved["merges"]] if kind == "bpe" else []
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{where}: its tokenizer should have `stoi` and, for BPE, `merges` as pairs.") from error
    require(kind in ("char", "bpe"), f"{where}: tokenizer type {kind!r} is not supported.")
    for first, second in merges:
        known = {first, second, f"{first}{second}"} <= vocabulary.keys()
        require(known, f"{where}: the merge {(first, second)!r} is not in the tokenizer's vocabulary.")
    return Tokenizer.from_backend(from_merges(vocabulary, merges))


def without_head_bias(blueprint: Blueprint, params: Params) -> tuple[Blueprint, Params]:
    """The same function with no bias in its head, for which GPT-2 has no place.

    A normalised vector n sums to zero. So if the final norm gives n + 1, a kernel's column means
    meet only the 1 and act as a bias, while the rest of the kernel meets only n.
    """
    if blueprint.family is not Transformer or "lm_head.bias" not in params:
        return blueprint, params
    params = dict(params)
    names = "lm_head.kernel", "lm_head.bias", "final_norm.scale", "final_norm.bias"
    kernel, bias, scale, shift = (np.asarray(params.pop(name), np.float64) for name in names)
    scaled = scale[:, None] * kernel
    means = (shift @ kernel + bias) / len(scale)
    params["lm_head.kernel"] = (scaled - scaled.mean(0) + means).astype(np.float32)
    params["final_norm.scale"], params["final_norm.bias"] = np.ones((2, len(scale)), np.float32)
    return blueprint.with_options(head_bias=False), params
