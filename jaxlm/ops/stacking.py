"""Like arrays as one, and back, in a form that takes XLA no longer to compile for many than for few."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.custom_gradient
def stack(trees: list[Any]) -> tuple[Any, Callable]:
    """Trees of one structure -> one tree, whose arrays have a new first axis."""
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
    return stacked, lambda grads: (unstack(grads, len(trees)),)


@functools.partial(jax.jit, static_argnames="count")
def unstack(tree: Any, count: int) -> list[Any]:
    """XLA fuses each slice into what follows. As it cannot tell their places apart, it compiles that kernel once."""
    # Inverted twice. XLA sees through an `optimization_barrier` before it fuses, but not through a loop.
    places = lax.fori_loop(0, 2, lambda _, places: [~place for place in places], [jnp.int32(i) for i in range(count)])
    return [jax.tree.map(lambda x, place=place: _slice(x, place), tree) for place in places]


def _slice(x: Array, place: Array) -> Array | None:
    if x.dtype == jax.dtypes.float0:  # the gradient of whole numbers
        return None
    return lax.dynamic_index_in_dim(x, place, keepdims=False, allow_negative_indices=False)
