"""What a runner is given, and the padding that makes whole tiles of it.

A runner knows nothing of minGRU. It takes `terms`, which maps a float32 tile of each input to the recurrence's (a, b)
and to a function that makes the tile's outputs from the states before and after each step. Inputs are
[batch, time, width or 1], outputs are like the first input, and states are float32 [batch, width].
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.util.arithmetic import round_up as round_up

Terms = Callable[..., tuple[Array, Array, Callable[[Array, Array], tuple[Array, ...]]]]
Result = tuple[list[Array], Array]  # the outputs and the last state

LANES = 128  # a tile's channels are a multiple of this


def padded(inputs: Sequence[Array], start: Array, length: int, width: int) -> tuple[list[Array], Array]:
    """Adds zeros to make whole tiles, which the usual shapes are already."""
    spare_steps = length - inputs[0].shape[1]
    spare_channels = width - start.shape[1]

    def pad(x: Array) -> Array:
        has_every_channel = x.shape[2] == start.shape[1]
        return jnp.pad(x, ((0, 0), (0, spare_steps), (0, spare_channels if has_every_channel else 0)))

    return [pad(x) for x in inputs], jnp.pad(start, ((0, 0), (0, spare_channels)))


def unpadded(results: list[Array], end: Array, length: int, width: int) -> Result:
    return [x[:, :length, :width] for x in results], end[:, :width]


def like(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)
