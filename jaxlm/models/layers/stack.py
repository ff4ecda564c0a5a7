"""Runs a list of blocks: one after another or, where a deep stack repeats itself, as a loop."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.models.layers import watch
from jaxlm.models.layers.mixer import Context, Mixer, Source, nth_key
from jaxlm.models.layers.released import call_block
from jaxlm.ops.stacking import stack, unstack

# A loop compiles once, but stacks a copy of its weights and of their gradients. Up to this depth, that does not pay.
MOST_UNROLLED = 16


class _Layer(NamedTuple):
    """All that differs from one block to the next."""

    block: Any
    state: Any
    source: Source | None


def run_stack(
    blocks: Sequence[Mixer],
    x: Array,
    states: Sequence[Any] | None,
    context: Context,
    *,
    remat: bool = False,
    scan: bool | None = None,
    sources: Sequence[Source] | None = None,
    first_key: int | Array = 0,
) -> tuple[Array, list[Any]]:
    """Passes x [batch, time, width] through the blocks, and returns it with each block's new state.

    Args:
        states, sources: one for each block, or None.
        remat: keep only each block's input for the backward pass, and compute the rest again.
        scan: loop over the repeats of the blocks' pattern. None does so in training, for a deep stack.
        first_key: block i draws its dropout from key number `first_key + i` of the context's.
    """
    nothing = [None] * len(blocks)
    layers = [_Layer(*parts) for parts in zip(blocks, states or nothing, sources or nothing, strict=True)]
    if watch.is_watched():
        scan = remat = False
        watch.show("input", blocks[0], lambda: x)
    if scan is None:
        scan = context.key is not None and len(layers) > MOST_UNROLLED

    def run(layer: _Layer, x: Array, number: int | Array) -> tuple[Array, Any]:
        own = context._replace(key=nth_key(context.key, first_key + number), source=layer.source or context.source)
        call = jax.checkpoint(call_block) if remat else call_block
        y, state = call(layer.block, x, layer.state, own)
        watch.show("output", layer.block, lambda: y)
        return y, state

    period = _period(layers) if scan and x.shape[1] > 1 else None  # decoding would stack the weights for each token
    looped = 0 if period is None else len(layers) - len(layers) % period
    new_states = []
    if period is not None:

        def repeat(x: Array, each: tuple[list[_Layer], Array]) -> tuple[Array, list[Any]]:
            pattern, first = each
            states = []
            for i, layer in enumerate(pattern):
                x, state = run(layer, x, first + i)
                states.append(state)
            return x, states

        stacked = [stack(layers[i:looped:period]) for i in range(period)]
        with jax.named_scope("blocks"):
            x, ends = lax.scan(repeat, x, (stacked, jnp.arange(0, looped, period)))
        new_states = [state for states in unstack(ends, looped // period) for state in states]
    for i in range(looped, len(layers)):
        with jax.named_scope(f"block_{i}"):
            x, state = run(layers[i], x, i)
        new_states.append(state)
    return x, new_states


def _period(layers: list[_Layer]) -> int | None:
    """The length of the shortest pattern that the layers repeat at least twice: in class, options and shapes."""
    forms = [(jax.tree.structure(layer), [jax.typeof(x) for x in jax.tree.leaves(layer)]) for layer in layers]
    return next((n for n in range(1, len(layers) // 2 + 1) if forms[n:] == forms[:-n]), None)
