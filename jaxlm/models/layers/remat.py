"""Activation checkpointing: what a block keeps for the backward pass, which computes the rest again."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.models.layers.mixer import Context, Mixer
from jaxlm.ops import kernels

PROJECTION = "projection"  # names the results of `Linear` layers


def keeping_input(block: Mixer, x: Array, state: Any, context: Context, *, in_loop: bool) -> tuple[Array, Any]:
    """Calls a block. A loop copies each input to a stack, which bfloat16 halves where products are so."""
    # A loop itself parts the two passes. A barrier there would force copies of all that it reads.
    checkpoint = jax.checkpoint(_call, prevent_cse=not in_loop)
    is_half = any(jnp.result_type(weight) == jnp.bfloat16 for weight in jax.tree.leaves(block))
    if not (in_loop and is_half and state is None) or kernels.platform() == "cpu":
        return checkpoint(block, x, state, context)

    def from_rounded(block: Mixer, x: Array, rounded: Array, context: Context) -> Array:
        return block(_with_gradient_of(rounded.astype(x.dtype), x), None, context)[0]

    # The forward pass is exact. Only the backward pass reads the second call.
    exact, state = _call(*lax.stop_gradient((block, x, None, context)))
    rounded = lax.stop_gradient(x).astype(jnp.bfloat16)
    again = jax.checkpoint(from_rounded, prevent_cse=False)(block, x, rounded, context)
    return _with_gradient_of(exact, again), state


def keeping_products(body: Callable[..., Any]) -> Callable[..., Any]:
    """A loop copies all that it keeps for the backward pass, which slows a CPU by a tenth.

    Keeping only the large products' results, and computing the rest again, wins that back.
    """
    policy = jax.checkpoint_policies.save_only_these_names(PROJECTION, "attention")
    return jax.checkpoint(body, policy=policy, prevent_cse=False)


def _call(block: Mixer, x: Array, state: Any, context: Context) -> tuple[Array, Any]:
    return block(x, state, context)


@jax.custom_jvp
def _with_gradient_of(value: Array, other: Array) -> Array:
    return value


_with_gradient_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
