"""Attention in memory linear in the length, from ordinary array operations.

One loop visits the blocks of the [time, span] scores that causality and the window leave in view. Forward, it keeps a
running softmax for each query (Milakov and Gimelshein, 2018). Backward, it computes each block's scores again.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxlm.ops import kernels
from jaxlm.ops.dropout import drop_from_block
from jaxlm.ops.mask import Mask

HIDDEN = -1e30  # the score of a key that is not seen. Minus infinity would give NaN in a row that sees none.
SMALLEST_BLOCK = 128
CPU_LARGEST_BLOCK = 512  # a larger one is no faster, and makes a long row need more memory
# Scores to hold at once. A CPU wants them near its cache; an accelerator wants work enough to hide a kernel's launch.
CPU_SCORES = 2**22
ACCELERATOR_SCORES = 2**25


class Inputs(NamedTuple):
    queries: Array  # [batch, heads, time, head_dim], scaled
    keys: Array  # [batch, key heads, span, head_dim]
    values: Array
    mask: Mask
    key: Array | None


class Tiling(NamedTuple):
    """All that is known before the arrays are."""

    rows: int  # queries in a block
    columns: int  # keys in a block
    unpadded: tuple[int, int]  # time and span, by which dropout numbers the scores
    rate: float
    precision: str | None  # the caller's, which is no longer in force when the backward pass is traced


def blockwise(
    queries: Array,
    keys: Array,
    values: Array,
    mask: Mask | Array,
    bias: Array | None,
    key: Array | None,
    *,
    scale: float,
    rate: float,
    block: int | None = None,
) -> Array:
    """Gives what the plain form gives, and drops the same weights."""
    if bias is not None or not isinstance(mask, Mask):
        raise kernels.KernelUnavailable("Blockwise attention takes neither a bias nor a dense mask.")
    batch, heads, time, _ = queries.shape
    span = keys.shape[2]
    if block is None:
        block = _block_size(batch * heads, time)
    precision = kernels.matmul_precision()
    tiling = Tiling(min(block, time), min(block, span), (time, span), rate, precision)

    mask = dataclasses.replace(
        mask,
        segments=_padded(mask.segments, 1, tiling.rows),
        key_segments=_padded(mask.key_segments, 1, tiling.columns),
    )
    queries = _padded(queries * scale, 2, tiling.rows)
    keys = _padded(keys, 2, tiling.columns)
    values = _padded(values, 2, tiling.columns)
    return _attend(tiling, Inputs(queries, keys, values, mask, key))[:, :, :time]


def by_key_head(x: Array, keys: Array) -> Array:
    """[batch, heads, time, n] -> [batch, key heads, group * time, n], so that heads that share keys are one product."""
    return x.reshape(*keys.shape[:2], -1, x.shape[-1])


def _block_size(heads_in_batch: int, time: int) -> int:
    wanted = CPU_SCORES if kernels.platform() == "cpu" else ACCELERATOR_SCORES
    size = SMALLEST_BLOCK
    # With under four blocks to a side, causality would hide too few of them.
    largest = min(time // 4, CPU_LARGEST_BLOCK if kernels.platform() == "cpu" else time)
    while heads_in_batch * (2 * size) ** 2 <= wanted and 2 * size <= largest:
        size *= 2
    return size


def _padded(x: Array, axis: int, unit: int) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % unit)
    return jnp.pad(x, widths)


def blocks_in_view(mask: Mask, rows: int, columns: int) -> np.ndarray:
    """int [blocks, 2]: the first query and the first key of each block that the mask may leave a score in."""
    row, column = np.mgrid[: mask.segments.shape[1] : rows, : mask.key_segments.shape[1] : columns]
    in_view = np.ones(row.shape, bool)
    if mask.start is None:
        in_view &= _may_see(mask, row - column - (columns - 1), row - column + (rows - 1))
    return np.stack([row[in_view], column[in_view]], 1).astype(np.int32)


def _may_see(mask: Mask, nearest: Any, furthest: Any) -> Any:
    """Whether the mask allows any distance from `nearest` to `furthest`."""
    limit = math.inf if mask.window is None else mask.window
    return (nearest < limit) & (furthest >= 0 if mask.causal else furthest > -limit)


class Tile:
    """The queries from `row` on, against the keys from `column` on."""

    def __init__(self, tiling: Tiling, inputs: Inputs, corner: Array) -> None:
        self._tiling, self._key = tiling, inputs.key
        self.row, self.column = corner
        self.queries = self.rows_of(inputs.queries)
        self.keys = self.columns_of(inputs.keys)
        self.values = self.columns_of(inputs.values)
        start = jnp.zeros(1, jnp.int32) if inputs.mask.start is None else inputs.mask.start
        self.mask = dataclasses.replace(
            inputs.mask,
            segments=lax.dynamic_slice_in_dim(inputs.mask.segments, self.row, tiling.rows, 1),
            key_segments=lax.dynamic_slice_in_dim(inputs.mask.key_segments, self.column, tiling.columns, 1),
            start=start + self.row - self.column,
        )

    def rows_of(self, x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, self.row, self._tiling.rows, 2)

    def columns_of(self, x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, self.column, self._tiling.columns, 2)

    def with_rows(self, x: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(x, part, self.row, 2)

    def plus_columns(self, x: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(x, self.columns_of(x) + part, self.column, 2)

    def scores(self) -> Array:
        """float32 [batch, heads, rows, columns]."""
        return jnp.where(self.mask.dense()[:, None], self.times("bhtd,bhsd->bhts", self.queries, self.keys), HIDDEN)

    def dropped(self, weights: Array) -> Array:
        return drop_from_block(weights, self._tiling.rate, self._key, (self.row, self.column), self._tiling.unpadded)

    def times(self, formula: str, by_query: Array, by_key: Array) -> Array:
        """A product whose left side and result have a row for each query."""
        return self._product(formula, by_key_head(by_query, self.keys), by_key).reshape(*by_query.shape[:3], -1)

    def summed_by_key(self, weights: Array, by_query: Array) -> Array:
        """[batch, heads, rows, columns], [batch, heads, rows, n] -> [batch, key heads, columns, n]."""
        return self._product("bhts,bhtd->bhsd", by_key_head(weights, self.keys), by_key_head(by_query, self.keys))

    def _product(self, formula: str, left: Array, right: Array) -> Array:
        with jax.default_matmul_precision(self._tiling.precision):
            return jnp.einsum(formula, left.astype(right.dtype), right, preferred_element_type=jnp.float32)


def _sweep(tiling: Tiling, inputs: Inputs, visit: Callable[[Tile, Any], Any], totals: Any) -> Any:
    corners = jnp.asarray(blocks_in_view(inputs.mask, tiling.rows, tiling.columns))
    count: int | Array = len(corners)
    # With a cache, only the rows' starts say what is in view. An accelerator visits every block
    # all the same, since a loop of unknown length would make it wait for the host in each round.
    if inputs.mask.start is not None and kernels.platform() == "cpu":
        distances = inputs.mask.start[:, None] + corners[:, 0] - corners[:, 1]  # [batch, blocks]
        nearest, furthest = distances - (tiling.columns - 1), distances + (tiling.rows - 1)
        in_view = _may_see(inputs.mask, nearest, furthest).any(0)
        corners, count = corners[jnp.argsort(~in_view, stable=True)], in_view.sum()

    def step(number: Array, totals: Any) -> Any:
        return visit(Tile(tiling, inputs, corners[number]), totals)

    return lax.fori_loop(0, count, step, totals)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(tiling: Tiling, inputs: Inputs) -> Array:
    return _forward(tiling, inputs)[0]


def _forward(tiling: Tiling, inputs: Inputs) -> tuple[Array, tuple]:
    def visit(block: Tile, totals: tuple[Array, ...]) -> tuple[Array, ...]:
        old_top, total, mixed = map(block.rows_of, totals)
        scores = block.scores()
        top = jnp.maximum(old_top, scores.max(-1, keepdims=True))
        odds = jnp.exp(scores - top)
        fade = jnp.exp(old_top - top)  # brings the earlier blocks' sums to the new top
        total = fade * total + odds.sum(-1, keepdims=True)
        mixed = fade * mixed + block.times("bhts,bhsd->bhtd", block.dropped(odds), block.values)
        return tuple(map(block.with_rows, totals, (top, total, mixed)))

    zeros = jnp.zeros((*inputs.queries.shape[:3], 1), jnp.float32)
    nothing = jnp.zeros((*inputs.queries.shape[:3], inputs.values.shape[-1]), jnp.float32)
    # Starting far above HIDDEN, the top gives every hidden key odds of exactly zero.
    top, total, mixed = _sweep(tiling, inputs, visit, (zeros + HIDDEN / 2, zeros, nothing))
    total = jnp.where(total > 0, total, 1)
    # Named, so that activation checkpointing can keep them and spare a second sweep.
    mixed = checkpoint_name((mixed / total).astype(inputs.values.dtype), "attention")
    log_total = checkpoint_name(top + jnp.log(total), "attention")
    return mixed, (inputs, mixed, log_total)


def _backward(tiling: Tiling, saved: tuple, mixed_grad: Array) -> tuple[Inputs]:
    inputs, mixed, log_total = saved
    # What the softmax's gradient takes from every score of a row: the mean of its weights' gradients.
    mean_grad = (mixed_grad.astype(jnp.float32) * mixed).sum(-1, keepdims=True)

    def visit(block: Tile, grads: tuple[Array, ...]) -> tuple[Array, ...]:
        queries_grad, keys_grad, values_grad = grads
        row_grad = block.rows_of(mixed_grad)
        weights = jnp.exp(block.scores() - block.rows_of(log_total))
        weights_grad = block.dropped(block.times("bhtd,bhsd->bhts", row_grad, block.values))
        scores_grad = weights * (weights_grad - block.rows_of(mean_grad))
        for_queries = block.rows_of(queries_grad) + block.times("bhts,bhsd->bhtd", scores_grad, block.keys)
        return (
            block.with_rows(queries_grad, for_queries),
            block.plus_columns(keys_grad, block.summed_by_key(scores_grad, block.queries)),
            block.plus_columns(values_grad, block.summed_by_key(block.dropped(weights), row_grad)),
        )

    arrays = inputs[:3]
    grads = _sweep(tiling, inputs, visit, tuple(jnp.zeros(x.shape, jnp.float32) for x in arrays))
    return (Inputs._make([*(grad.astype(x.dtype) for grad, x in zip(grads, arrays)), None, None]),)


_attend.defvjp(_forward, _backward)
