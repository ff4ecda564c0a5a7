"""What a model computes on whole rows, in full precision: logits, hidden states, attention maps."""

import collections
import functools

import jax
import numpy as np
from flax import nnx

from jaxlm.data.batch import Batch, Piece, Shape, collate
from jaxlm.models import Tokens
from jaxlm.models.layers import watch
from jaxlm.models.params import Blueprint, Params
from jaxlm.objectives.base import batch_of, forward
from jaxlm.util.arithmetic import bucket


def logits_of(blueprint: Blueprint, params: Params, ids: np.ndarray, source: np.ndarray | None) -> jax.Array:
    """int [batch, time] -> float32 [batch, time, vocab]. Shapes are rounded up, to compile few."""

    def room(x: np.ndarray | None) -> int:
        most = blueprint.abstract.max_positions or 2**31
        return 0 if x is None else min(bucket(x.shape[1], 16), most)

    rows, length = ids.shape
    sources = [None] * rows if source is None else source
    pieces = [[Piece(x, x, y)] for x, y in zip(ids, sources)]
    batch = collate(pieces, (bucket(rows, 1),), Shape(room(ids), room(source)))
    logits = _logits(blueprint, params, batch)
    if logits.shape[:2] == ids.shape:
        return logits
    return jax.device_put(np.asarray(logits)[:rows, :length])  # JAX would compile each such slice


@functools.partial(jax.jit, static_argnames="blueprint")
@jax.default_matmul_precision("float32")
def _logits(blueprint: Blueprint, params: Params, batch: Batch) -> jax.Array:
    model = blueprint.build(params)
    return model.head()(forward(model, batch).hidden)


@functools.partial(jax.jit, static_argnames=("blueprint", "attention"))
@jax.default_matmul_precision("float32")
def look_inside(
    blueprint: Blueprint,
    params: Params,
    ids: np.ndarray,
    source: np.ndarray | None,
    *,
    attention: bool,
) -> collections.OrderedDict[str, jax.Array]:
    """Attention maps or hidden states, in order, by layer. A layer's later uses get :2, :3, ..."""
    model = blueprint.build(params)
    names = {id(layer): ".".join(map(str, path)) for path, layer in nnx.iter_modules(model)}
    batch = batch_of(Tokens.whole(ids), None if source is None else Tokens.whole(source))
    with watch.watching() as sights:
        hidden = forward(model, batch).hidden

    found = collections.OrderedDict()  # jit would sort a plain dict
    uses: collections.Counter[str] = collections.Counter()
    for kind, layer, value in (x for x in sights if (x.kind == "attention") == attention):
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
