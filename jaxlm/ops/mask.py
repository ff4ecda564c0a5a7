"""Which keys each query may see, as a description that is linear in the length."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """A query sees the keys of its own segment. Segment 0 is padding, which sees nothing.

    Keys lie in slots 0, 1, ... A row's query t lies in slot `start + t`, and distances are measured in slots.
    """

    segments: Array  # int [batch, time], of the queries
    key_segments: Array  # int [batch, span]
    start: Array | None = None  # int [batch]. None means 0, which lets a kernel know beforehand what it can skip.
    causal: bool = jax.tree.static(default=False)  # no key after the query
    window: int | None = jax.tree.static(default=None)  # only keys fewer than this many slots away
    has_gaps: bool = jax.tree.static(default=False)  # padding may lie between a document's tokens
    # A promise that flash kernels need: no other segment's token lies between a segment's own.
    consecutive: bool = jax.tree.static(default=False)

    def distances(self) -> Array:
        """int [batch or 1, time, span]: how far each key lies behind each query."""
        slots = jnp.arange(self.segments.shape[1])[None]
        if self.start is not None:
            slots = slots + self.start[:, None]
        return slots[..., None] - jnp.arange(self.key_segments.shape[1])

    def dense(self) -> Array:
        """bool [batch, time, span], true where a query sees a key."""
        keys = self.key_segments[:, None]
        visible = (self.segments[..., None] == keys) & (keys > 0)
        if self.causal:
            visible &= self.distances() >= 0
        if self.window is not None:
            visible &= jnp.abs(self.distances()) < self.window
        return visible

    def key_ranges(self) -> tuple[Array, Array]:
        """int [batch, time] each: a query's first key, and the slot after its last.

        They say all that `dense` does if segments are consecutive and have no gaps.
        """
        time, span = self.segments.shape[1], self.key_segments.shape[1]
        keys = self.key_segments[:, None]
        is_own = (self.segments[..., None] == keys) & (keys > 0)  # fused into the two reductions
        first = jnp.where(is_own, jnp.arange(span), span).min(-1)
        end = jnp.where(is_own, jnp.arange(span) + 1, 0).max(-1)

        slots = jnp.arange(time) if self.start is None else self.start[:, None] + jnp.arange(time)
        if self.causal:
            end = jnp.minimum(end, slots + 1)
        if self.window is not None:
            first = jnp.maximum(first, slots - self.window + 1)
            end = jnp.minimum(end, slots + self.window)
        return first, end

    def describe(self) -> str:
        facts = {
            "causal": self.causal,
            f"window {self.window}": self.window is not None,
            "gaps": self.has_gaps,
            "any order": not self.consecutive,
            "cached": self.start is not None,
        }
        return ", ".join(fact for fact, holds in facts.items() if holds) or "both ways"
