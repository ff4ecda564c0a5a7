"""The KV cache of one attention layer. Every array has the batch first."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array


class KeysValues(NamedTuple):
    keys: Array  # [batch, key heads, span, head_dim]
    values: Array


class LayerCache(NamedTuple):
    """Each row fills its own slots from 0 on. A window's is a ring: token n has slot n % span."""

    seen: KeysValues
    segments: Array  # [batch, span]; 0 in slots that hold nothing to attend to
    filled: Array  # [batch], the tokens read so far

    @classmethod
    def empty(cls, batch: int, heads: int, span: int, head_dim: int, dtype: Any) -> Self:
        shape = batch, heads, span, head_dim
        seen = KeysValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))
        return cls(seen, jnp.zeros((batch, span), jnp.int32), jnp.zeros(batch, jnp.int32))

    @property
    def span(self) -> int:
        return self.segments.shape[1]

    def written(self, new: KeysValues, slots: Array) -> KeysValues:
        """With new keys and values in `slots` [batch, time]. A slot past the end is dropped."""
        at = self._index(slots)
        return jax.tree.map(lambda old, x: old.at[at].set(x.astype(old.dtype), mode="drop"), self.seen, new)

    def unrolled(self, room: int) -> "LayerCache":
        """A ring as a plain cache: its oldest token first, and `room` free slots at the end."""
        slots = (self.filled[:, None] + jnp.arange(self.span + room)) % self.span
        seen = jax.tree.map(lambda x: x[self._index(slots)], self.seen)
        segments = jnp.take_along_axis(self.segments, slots, 1).at[:, self.span :].set(0)
        return LayerCache(seen, segments, jnp.full_like(self.filled, self.span))

    def _index(self, slots: Array) -> tuple[Array, Array, Array]:
        # With the heads indexed too, XLA need not transpose the whole cache.
        batch, heads, _, _ = self.seen.keys.shape
        return jnp.arange(batch)[:, None, None], jnp.arange(heads)[:, None], slots[:, None]


class EmptyCache(LayerCache):
    """Known to be empty while tracing. New tokens see only each other, as flash kernels need."""


def with_caches_as(kind: type[LayerCache], state: Any) -> Any:
    """A model's state, with every KV cache in it made a `kind`."""

    def is_cache(x: Any) -> bool:
        return type(x) in (LayerCache, EmptyCache)

    return jax.tree.map(lambda x: kind(*x) if is_cache(x) else x, state, is_leaf=is_cache)
