"""What a runner is given, and the padding that makes whole tiles of it.

A runner knows nothing of minGRU. Its inputs are [batch, time, width or 1], its outputs are like the first input, and
states are float32 [batch, width]. It returns the outputs and the last state, with their padding.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array, ShapeDtypeStruct

from jaxlm.ops.padding import padded

Result = tuple[list[Array], Array]

LANES = 128  # a tile's channels are a multiple of this


class Recurrence(NamedTuple):
    # Maps a float32 tile of each input to the recurrence's (a, b), and to a function that
    # makes the tile's outputs from the states before and after each step.
    terms: Callable[..., tuple[Array, Array, Callable]]
    outputs: int  # how many to write
    reverse: bool


def in_tiles(inputs: list[Array], start: Array, span: int, lanes: int) -> tuple[list[Array], Array]:
    """Adds zeros to make whole tiles, which the usual shapes are already."""
    width = start.shape[1]
    inputs = [padded(x, {1: span, 2: lanes if x.shape[2] == width else 1}) for x in inputs]
    return inputs, padded(start, {1: lanes})


def like(x: Array) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(x.shape, x.dtype)
