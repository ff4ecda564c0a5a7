"""Runs a list of blocks: one after another or, where a deep stack repeats itself, as a loop."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxlm.models.layers import watch
from jaxlm.models.layers.mixer import Context, Mixer, Source, nth_key
from jaxlm.models.layers.remat import keeping_input, keeping_products
from jaxlm.ops import kernels
from jaxlm.ops.stacking import stack, unstack

# A loop compiles once, but copies its weights and gradients. Up to this depth, that does not pay.
MOST_UNROLLED = 16
# A call that is inlined later would add its own name to the profiler's. JAX 0.10 has only this way.
_WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


@dataclasses.dataclass(frozen=True, eq=False)
class Stacked:
    """Stands in for a frozen weight or an adapter that is held in one array with the other blocks'.

    A loop over the blocks reads that array as it is, so the weights are never copied into one.
    """

    layers: Any  # [layers, ...]: an array, or a tree of them such as a `Shard`
    index: int
    shape: tuple[int, ...]  # of this one weight

    @property
    def dtype(self) -> Any:
        return self.layers.dtype

    def sliced(self) -> Any:
        return jax.tree.map(lambda x: x[self.index], self.layers)

    def __getitem__(self, index: Any) -> Array:
        return self.sliced()[index]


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
    """Passes x [batch, time, width] through the blocks, and returns it with their new states.

    Args:
        states, sources: one for each block, or None.
        remat: activation checkpointing. The backward pass computes each block again.
        scan: loop over the repeats of the blocks' pattern. None does so in training, for a deep
            stack. Blocks with `Stacked` weights always loop.
        first_key: block i draws its dropout from key number `first_key + i` of the context's.
    """
    nothing = [None] * len(blocks)
    layers = [_Layer(*x) for x in zip(blocks, states or nothing, sources or nothing, strict=True)]
    is_stacked = _has_stacked(layers[:1])
    is_deep = len(layers) > MOST_UNROLLED
    if is_stacked:
        scan = True
    elif scan is None:
        scan = context.key is not None and is_deep
    if x.shape[1] == 1:  # decoding would stack the states for each token
        scan = False
    if watch.is_watched():
        scan = remat = False
        watch.show("input", blocks[0], lambda: x)

    def run(layer: _Layer, x: Array, number: int | Array, call: Callable[..., Any]) -> tuple[Array, Any]:
        key = nth_key(context.key, first_key + number)
        own = context._replace(key=key, source=layer.source or context.source)
        y, state = call(_with_slices(layer.block), x, layer.state, own)
        watch.show("output", layer.block, lambda: y)
        return y, state

    def run_pattern(x: Array, repeat: tuple[list[_Layer], Array]) -> tuple[Array, list[Any]]:
        pattern, first = repeat
        states = []
        for i, layer in enumerate(pattern):
            x, state = run(layer, x, first + i, _caller(remat, in_loop=True))
            states.append(state)
        return x, states

    new_states = []
    if scan and (period := period_of(layers)):
        repeats = len(layers) // period
        looped = repeats * period
        pattern = [_as_one(layers[i:looped:period]) for i in range(period)]
        is_lean = is_stacked and not remat and kernels.platform() == "cpu"
        body = keeping_products(run_pattern) if is_lean else run_pattern
        with jax.named_scope("blocks"):
            x, ends = lax.scan(body, x, (pattern, jnp.arange(0, looped, period)))
        new_states = [state for states in unstack(ends, repeats) for state in states]
    call = _caller(remat, in_loop=False)
    if is_deep and isinstance(x, jax.core.Tracer) and not watch.is_watched() and _are_ours(blocks):
        call = jax.jit(call, inline=_WHILE_TRACING)  # so that like blocks are traced once
    for i in range(len(new_states), len(layers)):
        with jax.named_scope(f"block_{i}"):
            x, state = run(layers[i], x, i, call)
        new_states.append(state)
    return x, new_states


def _caller(remat: bool, *, in_loop: bool) -> Callable[..., tuple[Array, Any]]:
    """A function of (block, x, state, context)."""
    if remat:
        return functools.partial(keeping_input, in_loop=in_loop)
    return lambda block, *arguments: block(*arguments)


def _are_ours(blocks: Sequence[Mixer]) -> bool:
    """A user's layer need not be pure, nor a tree of arrays, as jit requires."""
    if not all(isinstance(block, nnx.Module) for block in blocks):
        return False
    layers = (layer for _, layer in nnx.iter_modules(nnx.List(blocks)))
    return all(type(layer).__module__.startswith(("jaxlm.", "flax.")) for layer in layers)


def period_of(layers: Sequence[Any]) -> int | None:
    """The length of the shortest pattern of classes, options and shapes that repeats."""
    arrays = [[(jnp.shape(x), jnp.result_type(x)) for x in jax.tree.leaves(y)] for y in layers]
    forms = list(zip(map(jax.tree.structure, layers), arrays))
    periods = range(1, len(layers) // 2 + 1)
    return next((n for n in periods if forms[n:] == forms[:-n]), None)


def _as_one(layers: list[_Layer]) -> _Layer:
    """Like layers as one, whose arrays have a new first axis."""
    columns = list(zip(*map(jax.tree.leaves, layers)))  # each array, in every layer
    held = {i: column[0].layers for i, column in enumerate(columns) if _is_whole_stack(column)}
    loose = {i: _with_slices(column) for i, column in enumerate(columns) if i not in held}
    copied = stack([{i: column[n] for i, column in loose.items()} for n in range(len(layers))])
    arrays = held | copied
    return jax.tree.unflatten(jax.tree.structure(layers[0]), [arrays[i] for i in sorted(arrays)])


def _is_whole_stack(weights: Sequence[Any]) -> bool:
    if not all(isinstance(x, Stacked) and x.index == i for i, x in enumerate(weights)):
        return False
    return len(jax.tree.leaves(weights[0].layers)[0]) == len(weights)


def _has_stacked(tree: Any) -> bool:
    return any(isinstance(x, Stacked) for x in jax.tree.leaves(tree))


def _with_slices(tree: Any) -> Any:
    if not _has_stacked(tree):
        return tree  # itself, since a watcher knows a layer by its identity
    return jax.tree.map(lambda x: x.sliced() if isinstance(x, Stacked) else x, tree)
