"""The attention layer of every family."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxlm import ops
from jaxlm.models.layers import watch
from jaxlm.models.layers.basic import Linear, Norm
from jaxlm.models.layers.mixer import Context
from jaxlm.models.layers.rotary import Rotary
from jaxlm.models.layers.state import EmptyCache, KeysValues, LayerCache
from jaxlm.ops.attention import attention_map


def split_heads(x: Array, heads: int) -> Array:
    """[batch, time, heads * head_dim] -> [batch, heads, time, head_dim]."""
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def join_heads(x: Array) -> Array:
    """[batch, heads, time, head_dim] -> [batch, time, heads * head_dim]."""
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


def parts_of_heads(x: Array, heads: int, parts: int) -> list[Array]:
    """[batch, time, heads * parts * head_dim] -> a [batch, time, heads * head_dim] for each part."""
    by_head = x.reshape(*x.shape[:2], heads, parts, -1)
    return [lax.collapse(by_head[:, :, :, part], 2) for part in range(parts)]


class Attention(nnx.Module):
    """Multi-head attention: as a mixer, to its own input; with `read`, to an encoder's output.

    Args:
        kv_heads: fewer heads for keys and values, each shared by a group of query heads.
        window: each token sees only those fewer than this many places away. Its cache is a ring.
        qk_norm_eps: if given, each head's queries and keys pass an RMSNorm.
        norm_offset: that of those norms.
        gated: the query's projection also gives a sigmoid gate on each head's output.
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
        norm_offset: float = 0.0,
        gated: bool = False,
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
        self.gated = gated

        query_width, key_width = heads * head_dim, self.kv_heads * head_dim
        if fused:
            self.qkv = Linear(width, query_width + 2 * key_width, std=std, bias=bias, rngs=rngs)
        else:
            # Unscaled scores start as small as scaled ones if the queries do.
            query_std = std if scale is None else std * head_dim**-0.5 / scale
            outputs = 2 * query_width if gated else query_width
            self.query = Linear(width, outputs, std=query_std, bias=bias, rngs=rngs)
            self.key = Linear(width, key_width, std=std, bias=bias, rngs=rngs)
            self.value = Linear(width, key_width, std=std, bias=bias, rngs=rngs)
        out_bias = bias if out_bias is None else out_bias
        self.out = Linear(query_width, width, std=std, bias=out_bias, rngs=rngs)
        norm = functools.partial(Norm, head_dim, rms=True, offset=norm_offset)
        self.query_norm = None if qk_norm_eps is None else norm(eps=qk_norm_eps)
        self.key_norm = None if qk_norm_eps is None else norm(eps=qk_norm_eps)

    def initial_state(self, batch: int, length: int) -> LayerCache:
        if self.window is not None and self.causal:  # a ring
            length = min(length, self.window)
        return LayerCache.empty(batch, self.kv_heads, length, self.head_dim, self.out.kernel.dtype)

    def __call__(self, x: Array, state: Any, context: Context) -> tuple[Array, LayerCache | None]:
        with jax.named_scope("attention"):
            queries, keys, values = self.projections(x)
            if self.gated:
                queries, gate = parts_of_heads(queries, self.heads, 2)
            queries = self._heads(queries, self.query_norm)
            keys = self._heads(keys, self.key_norm)
            if self.rotary is not None:
                queries = self.rotary(queries, context.positions)
                keys = self.rotary(keys, context.positions)
            new = KeysValues(keys, self._heads(values))
            seen, mask, state = self._in_view(new, state, context)
            mixed = self._attend(queries, seen, mask, context.bias, context.key)
            if self.gated:
                mixed *= jax.nn.sigmoid(gate)
            return self.out(mixed), state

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
            return self.out(self._attend(queries, seen, mask, None, context.key)).reshape(x.shape)

    def _heads(self, x: Array, norm: Norm | None = None) -> Array:
        """A projection [batch, time, n * head_dim] -> [batch, n, time, head_dim]."""
        x = split_heads(x, x.shape[-1] // self.head_dim)
        return x if norm is None else norm(x.astype(jnp.float32)).astype(x.dtype)

    def _attend(self, queries: Array, seen: KeysValues, mask: ops.Mask, bias: Array | None, key: Array | None) -> Array:
        """[batch, heads, time, head_dim] -> [batch, time, heads * head_dim]."""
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
        return join_heads(mixed)

    def projections(self, x: Array) -> list[Array]:
        """The queries, keys and values, each [batch, time, its heads * head_dim]."""
        if not self.fused:
            return [self.query(x), self.key(x), self.value(x)]
        first_key = self.heads * self.head_dim
        return jnp.split(self.qkv(x), [first_key, first_key + self.kv_heads * self.head_dim], -1)
