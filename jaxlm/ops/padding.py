"""Zeros that make whole blocks of an array."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array


def padded(x: Array, units: Mapping[int, int]) -> Array:
    """With zeros at the end of each axis of `units`, up to a multiple of that axis's unit."""
    return jnp.pad(x, [(0, -size % units.get(axis, 1)) for axis, size in enumerate(x.shape)])
