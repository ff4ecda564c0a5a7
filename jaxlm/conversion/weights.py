"""A hybrid's first weights: the transformer's, with each recurrence started from its block's attention."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxlm.models.hybridized import HYBRID_OF, RECURRENCE
from jaxlm.models.params import Blueprint, Params, params_of


def hybrid_of(teacher: Blueprint, mixer: str, blocks: Iterable[int]) -> Blueprint:
    family = HYBRID_OF[teacher.family]
    replaced: dict[str, Any] = {"recurrent_mixer": mixer, "recurrent_blocks": tuple(sorted(blocks))}
    return Blueprint(family, family.Config(**dataclasses.asdict(teacher.config), **replaced))


def started(hybrid: Blueprint, teacher: Params) -> Params:
    config: Any = hybrid.config
    fresh = jax.device_get(params_of(config.make_recurrence(nnx.Rngs(0))))
    params = dict(teacher)
    for number in config.recurrent_blocks:
        prefix = f"blocks.{number}."
        block = {name.removeprefix(prefix): x for name, x in teacher.items() if name.startswith(prefix)}
        for name, value in (fresh | _projections(block, config.n_heads, config.head_dim)).items():
            params[f"{prefix}{RECURRENCE}.{name}"] = value
        params |= {prefix + name.replace("attention_norm", f"{RECURRENCE}_norm"): x for name, x in block.items()}
    return {name: params[name] for name in hybrid.shapes}


def _projections(block: Params, heads: int, head_dim: int) -> Params:
    """Attention's, with a copy of the keys and values for each head that shares them."""
    found = {name.removeprefix("attention."): x for name, x in block.items()}
    projections = {}
    for part in ("kernel", "bias"):
        names = [f"{layer}.{part}" for layer in ("query", "key", "value")]
        if f"qkv.{part}" in found:
            found.update(zip(names, np.split(found[f"qkv.{part}"], 3, -1)))
        for name in found.keys() & names:
            by_head = found[name].reshape(*found[name].shape[:-1], -1, head_dim)
            repeated = by_head.repeat(heads // by_head.shape[-2], -2)
            projections[name] = repeated.reshape(*by_head.shape[:-2], -1)
    return projections | {name: x for name, x in found.items() if name.startswith("out.")}
