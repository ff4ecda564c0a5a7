"""What a model computes on its way to the logits: hidden states and attention maps."""

import collections
import functools

import jax
import numpy as np
from flax import nnx

from jaxlm.models import Tokens
from jaxlm.models.layers import watch
from jaxlm.models.params import Blueprint, Params


@functools.partial(jax.jit, static_argnames=("blueprint", "attention"))
@jax.default_matmul_precision("float32")
def look_inside(
    blueprint: Blueprint, params: Params, ids: np.ndarray, source: np.ndarray | None, *, attention: bool
) -> collections.OrderedDict[str, jax.Array]:
    """The attention maps or else the hidden states, in order, under their layers' names. Later uses get :2, :3, ..."""
    model = blueprint.build(params)
    names = {id(layer): ".".join(map(str, path)) for path, layer in nnx.iter_modules(model)}
    with watch.watching() as sights:
        memory = None if source is None else model.encode(Tokens.whole(source))
        hidden = model(Tokens.whole(ids), memory=memory).hidden

    found: collections.OrderedDict[str, jax.Array] = collections.OrderedDict()  # jit would sort a plain dict
    uses: collections.Counter[str] = collections.Counter()
    for kind, layer, value in (sight for sight in sights if (sight.kind == "attention") == attention):
        name = names.get(id(layer), type(layer).__name__)
        if kind == "input":
            if not name.endswith("blocks.0"):  # a later stack's input is the output before it
                continue
            name = name.removesuffix("blocks.0") + "embeddings"
        uses[name] += 1
        found[name if uses[name] == 1 else f"{name}:{uses[name]}"] = value
    if not attention:
        found["final"] = hidden
    return found
