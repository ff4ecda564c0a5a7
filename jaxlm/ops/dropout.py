"""Dropout whose mask is a hash of (key, element index)."""

import math

import jax
import jax.numpy as jnp
from jax import Array


def dropout(x: Array, rate: float, key: Array | None) -> Array:
    """Zeroes a share `rate` of x and scales up the rest. Without a key, returns x.

    A few integer multiplications fuse into their neighbours, where `jax.random.bernoulli` runs twenty Threefry rounds
    an element. A row's mask depends on neither the sharding nor the rows after it.
    """
    if key is None or rate == 0:
        return x
    first, second = jax.random.key_data(key)[:2]
    index = jnp.arange(math.prod(x.shape), dtype=jnp.uint32).reshape(x.shape)
    bits = _scramble(_scramble(index ^ first) + second)
    return jnp.where(bits >= jnp.uint32(rate * 2**32), x / (1 - rate), 0)


def _scramble(bits: Array) -> Array:
    """A bijection of uint32 in which each input bit reaches every output bit (MurmurHash3's finalising constants)."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
