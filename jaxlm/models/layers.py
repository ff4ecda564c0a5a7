"""The parts that the families are built from."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxlm import ops

FEW_ROWS = 16  # as in decoding
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    # `jax.nn.gelu` calls erfc, which is slower. Recomputing it saves memory, and costs about what storing it would.
    "gelu": jax.checkpoint(lambda x: 0.5 * x * (1 + lax.erf(x * 0.5**0.5))),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "relu_squared": lambda x: jnp.square(jax.nn.relu(x)),
    "silu": jax.nn.silu,
}


def keys_from(key: Array | None) -> Iterator[Array | None]:
    """An endless supply of dropout keys, or of None when dropout is off."""
    return (None if key is None else jax.random.fold_in(key, i) for i in itertools.count())


def normal(rngs: nnx.Rngs, std: float, *shape: int) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape) if std else jnp.zeros(shape))


def run_block(block: Any, *args: Any, remat: bool) -> Any:
    """Calls a block, to be recomputed in the backward pass if `remat`. All arguments are trees of arrays."""
    return jax.checkpoint(lambda *args: block(*args))(*args) if remat else block(*args)


class Adapter(nnx.Module):
    """LoRA: a low-rank addition to a frozen kernel, zero at first."""

    def __init__(self, d_in: int, d_out: int, rank: int, scale: float, *, rngs: nnx.Rngs) -> None:
        self.down = normal(rngs, (3 * d_in) ** -0.5, d_in, rank)
        self.up = normal(rngs, 0, rank, d_out)
        self.scale = scale

    def __call__(self, x: Array) -> Array:
        return (x @ self.down[...] * self.scale) @ self.up[...]


class Linear(nnx.Module):
    """x @ kernel + bias, computed in the kernel's dtype."""

    def __init__(self, d_in: int, d_out: int, *, std: float, bias: bool = True, rngs: nnx.Rngs) -> None:
        self.kernel = normal(rngs, std, d_in, d_out)
        self.bias = normal(rngs, 0, d_out) if bias else None
        self.adapter: Adapter | None = nnx.data(None)

    def __call__(self, x: Array) -> Array:
        # With more than two axes, a CPU takes up to twice as long over the kernel's gradient.
        rows = x.reshape(-1, x.shape[-1]).astype(self.kernel.dtype)
        y = _product(rows, self.kernel[...])
        if self.adapter is not None:
            y += self.adapter(rows)
        if self.bias is not None:
            y += self.bias[...].astype(y.dtype)
        return y.reshape(*x.shape[:-1], y.shape[1])


def _product(rows: Array, kernel: Array) -> Array:
    if 1 < len(rows) <= FEW_ROWS and jax.default_backend() == "cpu":
        # XLA's usual product first repacks the kernel, which so few rows do not repay. A transposed one does not.
        return jnp.einsum("ir,io->ro", lax.optimization_barrier(rows.T), kernel)
    return rows @ kernel


class Embed(nnx.Module):
    def __init__(self, rows: int, width: int, *, std: float, rngs: nnx.Rngs) -> None:
        self.embedding = normal(rngs, std, rows, width)

    def __call__(self, ids: Array) -> Array:
        """int [...] -> float32 [..., width]."""
        return self.embedding[...][ids].astype(jnp.float32)


class Norm(nnx.Module):
    """LayerNorm, or RMSNorm (no centring and no bias) if `rms`."""

    def __init__(self, width: int, *, eps: float = 1e-5, rms: bool = False) -> None:
        self.scale = nnx.Param(jnp.ones(width))
        self.bias = None if rms else nnx.Param(jnp.zeros(width))
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        if self.bias is not None:
            x = x - x.mean(-1, keepdims=True)
        x = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.eps) * self.scale[...]
        return x if self.bias is None else x + self.bias[...]


class MLP(nnx.Module):
    """Up, activation, dropout, down. If `gated`, the activation of a second projection multiplies the first."""

    def __init__(
        self,
        width: int,
        inner: int,
        activation: str,
        *,
        std: float,
        down_std: float | None = None,
        bias: bool = True,
        gated: bool = False,
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        self.up = Linear(width, inner, std=std, bias=bias, rngs=rngs)
        self.gate = Linear(width, inner, std=std, bias=bias, rngs=rngs) if gated else None
        self.down = Linear(inner, width, std=std if down_std is None else down_std, bias=bias, rngs=rngs)
        self.activation, self.dropout = activation, dropout

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        activate = ACTIVATIONS[self.activation]
        inner = activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x)
        return self.down(ops.dropout(inner, self.dropout, key))


class KeysValues(NamedTuple):
    keys: Array  # [batch, heads, span, head_dim]
    values: Array


class Cache(NamedTuple):
    """The state of an attention model: each layer's keys and values, and what fills their slots."""

    layers: list[KeysValues]
    segments: Array  # [batch, span]; 0 in slots that are empty or hold padding
    filled: Array  # [batch], the same in every row

    @classmethod
    def empty(cls, n_layers: int, batch: int, heads: int, span: int, head_dim: int, dtype: Any) -> Self:
        shape = batch, heads, span, head_dim
        layers = [KeysValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(n_layers)]
        return cls(layers, jnp.zeros((batch, span), jnp.int32), jnp.zeros(batch, jnp.int32))


class View(NamedTuple):
    """What a call's tokens may attend to, and where in a cache they go."""

    mask: Array  # bool [batch, time, span]
    segments: Array  # [batch, span], this call's tokens included
    start: Array | int = 0  # the slot of this call's first token

    @classmethod
    def across(cls, segments: Array, key_segments: Array) -> Self:
        """Each token sees all keys of its own document."""
        return cls((segments[:, :, None] == key_segments[:, None]) & (key_segments[:, None] > 0), key_segments)

    @classmethod
    def causal(cls, segments: Array, cache: Cache | None) -> Self:
        """Each token sees itself and what came before in its document, in this call or in the cache."""
        start: Array | int = 0
        key_segments = segments
        if cache is not None:
            start = cache.filled[0]
            key_segments = lax.dynamic_update_slice_in_dim(cache.segments, segments, start, 1)
        earlier = jnp.arange(key_segments.shape[1]) <= start + jnp.arange(segments.shape[1])[:, None]  # [time, span]
        return cls(cls.across(segments, key_segments).mask & earlier, key_segments, start)

    def extend(self, past: KeysValues | None, new: KeysValues) -> KeysValues:
        """A layer's cached keys and values with this call's written in."""
        if past is None:
            return new
        return jax.tree.map(lambda old, x: lax.dynamic_update_slice_in_dim(old, x, self.start, 2), past, new)

    def next_cache(self, cache: Cache | None, layers: list[KeysValues]) -> Cache | None:
        return None if cache is None else Cache(layers, self.segments, cache.filled + self.mask.shape[1])


def split_heads(x: Array, heads: int) -> Array:
    """[batch, time, heads * head_dim] -> [batch, heads, time, head_dim]."""
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def join_heads(x: Array) -> Array:
    """[batch, heads, time, head_dim] -> [batch, time, heads * head_dim]."""
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


def rotate(x: Array, positions: Array) -> Array:
    """Rotary positions with base 10,000, pairing the two halves of x [batch, heads, time, head_dim]."""
    half = x.shape[-1] // 2
    angles = positions[:, None, :, None] * 10_000.0 ** (-jnp.arange(half) / half)  # [batch, 1, time, half]
    cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


class Attention(nnx.Module):
    """Multi-head attention with separate query, key and value projections."""

    def __init__(
        self,
        width: int,
        heads: int,
        head_dim: int,
        *,
        std: float,
        bias: bool = True,
        scale: float | None = None,
        dropout_rate: float = 0.0,
        impl: str = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        # Unscaled scores start as small as scaled ones if the queries do.
        query_std = std if scale is None else std * head_dim**-0.5 / scale
        self.query = Linear(width, heads * head_dim, std=query_std, bias=bias, rngs=rngs)
        self.key = Linear(width, heads * head_dim, std=std, bias=bias, rngs=rngs)
        self.value = Linear(width, heads * head_dim, std=std, bias=bias, rngs=rngs)
        self.out = Linear(heads * head_dim, width, std=std, bias=bias, rngs=rngs)
        self.heads, self.scale, self.dropout, self.impl = heads, scale, dropout_rate, impl

    def project(self, x: Array, positions: Array | None = None) -> KeysValues:
        """The keys and values of x [batch, span, width]. Positions, if given, are rotated in."""
        keys, values = split_heads(self.key(x), self.heads), split_heads(self.value(x), self.heads)
        return KeysValues(keys if positions is None else rotate(keys, positions), values)

    def __call__(
        self,
        x: Array,
        seen: KeysValues,
        mask: Array,
        *,
        positions: Array | None = None,
        bias: Array | None = None,
        key: Array | None = None,
    ) -> Array:
        """x [batch, time, width] attends to `seen`. If that has fewer rows, consecutive rows of x share one."""
        rows = seen.keys.shape[0]
        queries = split_heads(self.query(x).reshape(rows, -1, self.query.kernel.shape[1]), self.heads)
        if positions is not None:
            queries = rotate(queries, positions)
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
        return self.out(join_heads(mixed)).reshape(x.shape)
