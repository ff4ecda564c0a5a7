"""A hash table of a text's n-grams, so that banning repeats need not read a long text each step.

A slot's context is the n - 1 tokens before it. Slots whose contexts hash alike form a chain,
the latest first.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

LONGEST = 64  # n-gram that the table can hold
_TOKEN, _LINK = 0, 1
_END = -1  # of a chain
_MULTIPLIERS = np.random.RandomState(0).randint(2**32, size=LONGEST - 1, dtype=np.uint32) | 1


class NgramTable(NamedTuple):
    size: Array  # n
    first: Array  # [rows]: the first slot with a whole context
    heads: Array  # [rows, buckets]: each chain's latest slot
    entries: Array  # [rows, slots, 2]: a slot's token, and its link to the next slot in its chain
    bucket: Array  # [rows]: that of the first empty slot
    banned: Array  # bool [rows, vocab]: the tokens that would repeat an n-gram there

    @classmethod
    def of(cls, prompts: Array, lengths: Array, room: int, size: Array, vocab: int) -> Self:
        """For `prompts` [rows, width], which are padded on the left, and `room` more tokens."""
        rows, width = prompts.shape
        empty = cls(
            size=size,
            first=width - lengths + size - 1,
            heads=jnp.full((rows, width + room), _END, jnp.int32),
            entries=jnp.full((rows, width + room + 1, 2), _END, jnp.int32),
            bucket=jnp.zeros(rows, jnp.int32),
            banned=jnp.zeros((rows, vocab), bool),
        )
        return lax.fori_loop(0, width, lambda slot, table: table.added(prompts[:, slot], slot), empty)

    def added(self, tokens: Array, slot: Array) -> Self:
        """With `tokens` [rows] in the first empty slot."""
        rows = jnp.arange(len(tokens))
        is_new = (slot >= self.first) & ~self.banned[rows, tokens]  # a repeat joins no chain
        bucket = jnp.where(is_new, self.bucket, self.heads.shape[1])
        heads = self.heads.at[rows, bucket].set(slot, mode="drop")
        entries = self.entries.at[:, slot, _TOKEN].set(tokens)
        return self._replace(heads=heads, entries=entries)._looked_up(slot + 1)

    def _looked_up(self, slot: Array) -> Self:
        """Walks the chain of an empty slot, for the tokens that have followed its context."""
        count, vocab = self.banned.shape
        rows = jnp.arange(count)
        context = self._context(self.entries, jnp.full(count, slot))
        mixed = (context.astype(jnp.uint32) * _MULTIPLIERS).sum(1)
        bucket = (mixed >> 8).astype(jnp.int32) % self.heads.shape[1]
        latest = self.heads[rows, bucket]

        def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            at, entries, banned = carry
            # Once would do, but XLA copies an array for a loop that only reads it.
            entries = entries.at[:, slot, _LINK].set(latest)
            matches = (at != _END) & (self._context(entries, at) == context).all(1)
            followers = jnp.where(matches, entries[rows, at, _TOKEN], vocab)
            banned = banned.at[rows, followers].set(True, mode="drop")
            return jnp.where(at == _END, _END, entries[rows, at, _LINK]), entries, banned

        start = latest, self.entries, jnp.zeros_like(self.banned)
        _, entries, banned = lax.while_loop(lambda carry: (carry[0] != _END).any(), step, start)
        return self._replace(entries=entries, bucket=bucket, banned=banned)

    def _context(self, entries: Array, slots: Array) -> Array:
        """[rows, LONGEST - 1]: the context of one slot in each row, backwards, and then zeros."""
        back = jnp.arange(1, LONGEST)
        rows = jnp.arange(len(slots))[:, None]
        earlier = entries[rows, jnp.maximum(slots[:, None] - back, 0), _TOKEN]
        return jnp.where(back < self.size, earlier, 0)
