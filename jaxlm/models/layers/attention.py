"""The attention layer of every family."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxlm import ops
from jaxlm.models.layers import watch
from jaxlm.models.layers.basic import FEW_ROWS, Linear, Norm
from jaxlm.models.layers.mixer import Context
from jaxlm.models.layers.state import EmptyCache, KeysValues, LayerCache
from jaxlm.ops import kernels
from jaxlm.ops.attention import attention_map


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Rotary positions (Su et al., 2021)."""

    base: float = 10_000.0
    fraction: float = 1.0  # of each head that is rotated
    interleaved: bool = False  # pair neighbouring channels, not those half the rotated width apart

    def frequencies(self, pairs: int) -> Array:
        return self.base ** (-jnp.arange(pairs) / pairs)

    def __call__(self, x: Array, positions: Array) -> Array:
        """x is [batch, heads, time, head_dim], and positions [batch, time]."""
        pairs = int(x.shape[-1] * self.fraction) // 2
        angles = positions[:, None, :, None] * self.frequencies(pairs)  # [batch, 1, time, pairs]
        turns_halves = 2 * pairs == x.shape[-1] and not self.interleaved
        if turns_halves and x.shape[2] > FEW_ROWS and kernels.platform() == "cpu":
            return _turned_by_product(x, angles)
        axis = -1 if self.interleaved else -2  # of a pair's two channels
        signed = jnp.stack([-jnp.sin(angles), jnp.sin(angles)], axis)
        # XLA would otherwise fuse these into each use, and compute them again for every head.
        cos, sin = lax.optimization_barrier((jnp.cos(angles), signed))
        turning, still = x[..., : 2 * pairs], x[..., 2 * pairs :]
        # Each pair gets an axis. On a CPU, splitting and joining halves is several times slower.
        paired = turning.reshape(*x.shape[:-1], *((pairs, 2) if self.interleaved else (2, pairs)))
        turned = paired * jnp.expand_dims(cos, axis) + jnp.flip(paired, axis) * sin
        return jnp.concatenate([turned.reshape(turning.shape).astype(x.dtype), still], -1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaledRotary(Rotary):
    """Its frequencies are divided by `factor`, for a longer context than the `original_positions`.

    Without those, all are. With them, as in Llama 3, only the slow ones are: fully up to
    `low_turns` in that context, not at all from `high_turns` on, and by a blend in between.
    """

    factor: float = 1.0
    original_positions: int | None = None
    low_turns: float = 1.0
    high_turns: float = 4.0

    def frequencies(self, pairs: int) -> Array:
        # Rounded as in PyTorch, since a position in the thousands multiplies any difference.
        exponents = np.arange(pairs, dtype=np.float32) / np.float32(pairs)
        plain = 1 / (self.base ** exponents.astype(np.float64)).astype(np.float32)
        kept = np.zeros_like(plain)
        if self.original_positions is not None:
            turns = self.original_positions * plain / (2 * np.pi)
            kept = np.clip((turns - self.low_turns) / (self.high_turns - self.low_turns), 0, 1)
        return jnp.asarray(kept * plain + (1 - kept) * plain / self.factor)


def _turned_by_product(x: Array, angles: Array) -> Array:
    """Swaps each head's halves with a matrix of ones and zeros: the one way a CPU vectorises."""
    width = x.shape[-1]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    cos, sin = jnp.concatenate([cos, cos], -1), jnp.concatenate([-sin, sin], -1)
    cos, sin = lax.optimization_barrier((cos, sin))
    x, cos, sin = (array.swapaxes(1, 2) for array in (x, cos, sin))  # a projection's own layout
    swapped = x.reshape(-1, width) @ np.roll(np.eye(width, dtype=x.dtype), width // 2, 0)
    return (x * cos + swapped.reshape(x.shape) * sin).astype(x.dtype).swapaxes(1, 2)


def split_heads(x: Array, heads: int) -> Array:
    """[batch, time, heads * head_dim] -> [batch, heads, time, head_dim]."""
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def join_heads(x: Array) -> Array:
    """[batch, heads, time, head_dim] -> [batch, time, heads * head_dim]."""
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


class Attention(nnx.Module):
    """Multi-head attention: as a mixer, to its own input; with `read`, to an encoder's output.

    Args:
        kv_heads: fewer heads for keys and values, each shared by a group of query heads.
        window: each token sees only those fewer than this many places away. Its cache is a ring.
        qk_norm_eps: if given, each head's queries and keys pass an RMSNorm.
        fused: one projection, `qkv`, in place of `query`, `key` and `value`. Not for `read`.
        out_bias: whether the output has a bias, if that differs from the others' `bias`.
        scale: multiplies the scores. 1 / sqrt(head_dim) by default.
        impl: a kernel of `ops.attention`.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        head_dim: int,
        *,
        std: float,
        kv_heads: int | None = None,
        causal: bool = True,
        window: int | None = None,
        rotary: Rotary | None = None,
        qk_norm_eps: float | None = None,
        fused: bool = False,
        bias: bool = True,
        out_bias: bool | None = None,
        scale: float | None = None,
        dropout_rate: float = 0.0,
        impl: str = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        self.heads, self.head_dim = heads, head_dim
        self.kv_heads = heads if kv_heads is None else kv_heads
        self.causal, self.window, self.rotary = causal, window, rotary
        self.fused, self.scale, self.dropout, self.impl = fused, scale, dropout_rate, impl

        query_width, key_width = heads * head_dim, self.kv_heads * head_dim
        if fused:
            self.qkv = Linear(width, query_width + 2 * key_width, std=std, bias=bias, rngs=rngs)
        else:
            # Unscaled scores start as small as scaled ones if the queries do.
            query_std = std if scale is None else std * head_dim**-0.5 / scale
            self.query = Linear(width, query_width, std=query_std, bias=bias, rngs=rngs)
            self.key = Linear(width, key_width, std=std, bias=bias, rngs=rngs)
            self.value = Linear(width, key_width, std=std, bias=bias, rngs=rngs)
        out_bias = bias if out_bias is None else out_bias
        self.out = Linear(query_width, width, std=std, bias=out_bias, rngs=rngs)
        self.query_norm = None if qk_norm_eps is None else Norm(head_dim, eps=qk_norm_eps, rms=True)
        self.key_norm = None if qk_norm_eps is None else Norm(head_dim, eps=qk_norm_eps, rms=True)

    def initial_state(self, batch: int, length: int) -> LayerCache:
        if self.window is not None and self.causal:  # a ring
            length = min(length, self.window)
        return LayerCache.empty(batch, self.kv_heads, length, self.head_dim, self.out.kernel.dtype)

    def __call__(self, x: Array, state: Any, context: Context) -> tuple[Array, LayerCache | None]:
        with jax.named_scope("attention"):
            queries, keys, values = self._projections(x)
            queries = self._heads(queries, self.query_norm)
            keys = self._heads(keys, self.key_norm)
            if self.rotary is not None:
                queries = self.rotary(queries, context.positions)
                keys = self.rotary(keys, context.positions)
            new = KeysValues(keys, self._heads(values))
            seen, mask, state = self._in_view(new, state, context)
            return self._attend(queries, seen, mask, context.bias, context.key), state

    def _in_view(
        self, new: KeysValues, cache: LayerCache | None, context: Context
    ) -> tuple[KeysValues, ops.Mask, LayerCache | None]:
        """What these tokens attend to, under which mask, and the cache with them in it."""
        mask = functools.partial(context.mask, causal=self.causal, window=self.window)
        if cache is None:
            return new, mask(None), None
        is_ring = self.causal and self.window is not None and cache.span <= self.window
        if is_ring and context.bias is not None:
            raise ValueError("A window's cache is a ring, so it cannot take a bias by slot.")
        after = context.added_to(cache, new, ring=is_ring)
        time = new.keys.shape[2]
        if isinstance(cache, EmptyCache) and context.bias is None:
            return new, mask(None), after
        if not is_ring:
            return after.seen, mask(cache), after
        if time == 1:  # the ring now holds just this token's window, in some order
            return after.seen, ops.Mask(context.attending_segments, after.segments), after
        # The later tokens overwrite keys that the earlier ones see, so they read a longer copy.
        ordered = cache.unrolled(time)
        return ordered.written(new, context.slots(ordered)), mask(ordered), after

    def project(self, x: Array) -> KeysValues:
        """The keys and values of an encoder's output [batch, span, width], for `read`."""
        return KeysValues(self._heads(self.key(x), self.key_norm), self._heads(self.value(x)))

    def read(self, x: Array, context: Context) -> Array:
        """x [batch, time, width] attends to `context.source`, which `project` made."""
        assert context.source is not None
        seen, key_segments = context.source
        sources = len(key_segments)
        with jax.named_scope("cross_attention"):
            # A source's beams become one long row, so that its keys are not copied for each.
            rows = x.reshape(sources, -1, x.shape[-1])
            queries = self._heads(self.query(rows), self.query_norm)
            mask = ops.Mask(context.segments.reshape(sources, -1), key_segments, consecutive=True)
            return self._attend(queries, seen, mask, None, context.key).reshape(x.shape)

    def _heads(self, x: Array, norm: Norm | None = None) -> Array:
        """A projection [batch, time, n * head_dim] -> [batch, n, time, head_dim]."""
        x = split_heads(x, x.shape[-1] // self.head_dim)
        return x if norm is None else norm(x.astype(jnp.float32)).astype(x.dtype)

    def _attend(self, queries: Array, seen: KeysValues, mask: ops.Mask, bias: Array | None, key: Array | None) -> Array:
        """[batch, heads, time, head_dim] -> [batch, time, width]."""
        watch.show("attention", self, lambda: attention_map(queries, seen.keys, mask, bias, self.scale))
        mixed = ops.attention(
            queries,
            *seen,
            mask,
            bias=bias,
            scale=self.scale,
            dropout_rate=self.dropout,
            dropout_key=key,
            impl=self.impl,
        )
        return self.out(join_heads(mixed))

    def _projections(self, x: Array) -> list[Array]:
        if not self.fused:
            return [self.query(x), self.key(x), self.value(x)]
        first_key = self.heads * self.head_dim
        return jnp.split(self.qkv(x), [first_key, first_key + self.kv_heads * self.head_dim], -1)
