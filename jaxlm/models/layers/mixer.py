"""The one kind of layer that moves information between tokens, and what it is told about them."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm import ops
from jaxlm.models.layers.state import KeysValues, LayerCache


class Source(NamedTuple):
    """What one decoder block reads of an encoder's output. Consecutive rows may share a source."""

    seen: KeysValues
    segments: Array  # [sources, source time]


class Context(NamedTuple):
    """All that a layer knows of a call beside its input. A document's tokens are consecutive."""

    segments: Array  # int [batch, time]: 1, 2, ... for a row's documents; 0 for padding
    positions: Array  # int [batch, time]: 0 at a document's first token
    key: Array | None = None  # for dropout, which is off without it
    active: Array | None = None  # bool [batch, time]: if given, attention is among only these
    bias: Array | None = None  # added to self-attention's scores
    source: Source | None = None

    @property
    def real(self) -> Array:
        return self.segments > 0

    @property
    def starts(self) -> Array:
        """True at each document's first token."""
        return self.real & (self.positions == 0)

    def real_range(self) -> tuple[Array, Array]:
        """Each row's first real token, and the place after its last: [batch], 0 if it is empty."""
        after = jnp.arange(1, self.segments.shape[1] + 1)
        return self.real.argmax(1), jnp.where(self.real, after, 0).max(1)

    @property
    def attending_segments(self) -> Array:
        return self.segments if self.active is None else jnp.where(self.active, self.segments, 0)

    def slots(self, cache: LayerCache, *, ring: bool = False) -> Array:
        """[batch, time]: where these tokens go in a cache. Padding goes past its end."""
        first, end = self.real_range()
        times = jnp.arange(self.segments.shape[1])
        slots = (cache.filled - first)[:, None] + times
        if ring:  # it keeps only the last tokens, so that no two are written to one slot
            first = jnp.maximum(first, end - cache.span)
            slots %= cache.span
        is_kept = (times >= first[:, None]) & (times < end[:, None])
        return jnp.where(is_kept, slots, cache.span)

    def added_to(self, cache: LayerCache, new: KeysValues, *, ring: bool = False) -> LayerCache:
        """The cache with these tokens in it, whose keys and values are `new`."""
        first, end = self.real_range()
        slots = self.slots(cache, ring=ring)
        filled = cache.filled + end - first
        return LayerCache(cache.written(new, slots), self._key_segments(cache, slots), filled)

    def mask(self, cache: LayerCache | None, *, causal: bool, window: int | None = None) -> ops.Mask:
        """These tokens against themselves, or against a cache (no ring) once they are in it."""
        segments = key_segments = self.attending_segments
        start, has_gaps = None, self.active is not None
        if cache is not None:
            key_segments = self._key_segments(cache, self.slots(cache))
            start = cache.filled - self.real_range()[0]
        return ops.Mask(segments, key_segments, start, causal, window, has_gaps, consecutive=True)

    def _key_segments(self, cache: LayerCache, slots: Array) -> Array:
        rows = jnp.arange(len(slots))[:, None]
        return cache.segments.at[rows, slots].set(self.attending_segments, mode="drop")

    def with_key(self, key: Array | None) -> "Context":
        return self._replace(key=key)


class Mixer(Protocol):
    """Attention, a recurrence, or a whole block built around one."""

    def initial_state(self, batch: int, length: int) -> Any:
        """The state before any token, with room for `length`. Its arrays have the batch first."""

    def __call__(self, x: Array, state: Any, context: Context) -> tuple[Array, Any]:
        """[batch, time, width] -> the same shape, and the state after these tokens.

        A state of None means that no tokens came before, and that the new state is not needed. No
        token may affect an earlier one or another document. Padding leaves the state as it was.
        """


def nth_key(key: Array | None, n: int | Array) -> Array | None:
    return None if key is None else jax.random.fold_in(key, n)


def keys_from(key: Array | None, first: int = 0) -> Iterator[Array | None]:
    """An endless supply of dropout keys, or of None when dropout is off."""
    return (nth_key(key, n) for n in itertools.count(first))
