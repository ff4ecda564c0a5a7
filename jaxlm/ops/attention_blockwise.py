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
from jaxlm.ops.attention import HIDDEN, Arrays, by_key_head
from jaxlm.ops.dropout import drop_from_block
from jaxlm.ops.mask import Mask
from jaxlm.ops.padding import padded

SMALLEST_BLOCK = 128
CPU_LARGEST_BLOCK = 512  # a larger one is no faster, and makes a long row need more memory
# Scores to hold at once. A CPU wants them near its cache; an accelerator wants work enough to hide a kernel's launch.
CPU_SCORES = 2**22
ACCELERATOR_SCORES = 2**25


class Tiling(NamedTuple):
    """All that is known before the arrays are."""

    rows: int  # queries in a block
    columns: int  # keys in a block
    unpadded: tuple[int, int]  # time and span, by which dropout numbers the scores
    rate: float
    precision: str | None  # the caller's, which is no longer in force when the backward pass is traced


def blockwise(arrays: Arrays, *, scale: float, rate: float, block: int | None = None) -> Array:
    """Gives what the plain form gives, and drops the same weights."""
    queries, keys, values, mask, bias, key = arrays
    if bias is not None or not isinstance(mask, Mask):
        raise kernels.KernelUnavailable("Blockwise attention takes neither a bias nor a dense mask.")
    batch, heads, time, _ = queries.shape
    span = keys.shape[2]
    block = block or _block_size(batch * heads, time)
    tiling = Tiling(min(block, time), min(block, span), (time, span), rate, kernels.matmul_precision())

    mask = dataclasses.replace(
        mask,
        segments=padded(mask.segments, {1: tiling.rows}),
        key_segments=padded(mask.key_segments, {1: tiling.columns}),
    )
    queries = padded(queries * scale, {2: tiling.rows})
    keys, values = (padded(x, {2: tiling.columns}) for x in (keys, values))
    attend = jax.custom_gradient(functools.partial(_attend, tiling))
    return attend(queries, keys, values, mask, key)[:, :, :time]


def _block_size(heads_in_batch: int, time: int) -> int:
    wanted, largest = (CPU_SCORES, CPU_LARGEST_BLOCK) if kernels.platform() == "cpu" else (ACCELERATOR_SCORES, time)
    largest = min(largest, time // 4)  # with fewer blocks to a side, causality would hide too few of them
    size = SMALLEST_BLOCK
    while heads_in_batch * (2 * size) ** 2 <= wanted and 2 * size <= largest:
        size *= 2
    return size


def blocks_in_view(mask: Mask, rows: int, columns: int) -> np.ndarray:
    """int [blocks, 2]: the first query and the first key of each block that the mask may leave a score in."""
    row, column = np.mgrid[: mask.segments.shape[1] : rows, : mask.key_segments.shape[1] : columns]
    corners = np.stack([row.ravel(), column.ravel()], 1).astype(np.int32)
    if mask.start is not None:
        return corners
    return corners[_may_see(mask, corners[:, 0] - corners[:, 1], rows, columns)]


def _may_see(mask: Mask, distance: Any, rows: int, columns: int) -> Any:
    """Whether the mask allows any score of a block whose first key lies `distance` behind its first query."""
    nearest, furthest = distance - (columns - 1), distance + (rows - 1)
    limit = math.inf if mask.window is None else mask.window
    return (nearest < limit) & (furthest >= 0 if mask.causal else furthest > -limit)


class Tile:
    """The queries from `row` on, against the keys from `column` on."""

    def __init__(self, tiling: Tiling, inputs: tuple, corner: Array) -> None:
        queries, keys, values, mask, self._key = inputs
        self._tiling = tiling
        self.row, self.column = corner
        self.queries = self.rows_of(queries)
        self.keys, self.values = self.columns_of(keys), self.columns_of(values)
        start = jnp.zeros(1, jnp.int32) if mask.start is None else mask.start
        self._mask = dataclasses.replace(
            mask,
            segments=self.rows_of(mask.segments, axis=1),
            key_segments=self.columns_of(mask.key_segments, axis=1),
            start=start + self.row - self.column,
        )

    def rows_of(self, x: Array, axis: int = 2) -> Array:
        return lax.dynamic_slice_in_dim(x, self.row, self._tiling.rows, axis)

    def columns_of(self, x: Array, axis: int = 2) -> Array:
        return lax.dynamic_slice_in_dim(x, self.column, self._tiling.columns, axis)

    def with_rows(self, x: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(x, part, self.row, 2)

    def plus_by_key(self, x: Array, weights: Array, by_query: Array) -> Array:
        """Adds to these keys' part of x the sums of `by_query` [batch, heads, rows, n], weighted for each key."""
        sums = _product("bhts,bhtd->bhsd", by_key_head(weights, self.keys), by_key_head(by_query, self.keys))
        return lax.dynamic_update_slice_in_dim(x, self.columns_of(x) + sums, self.column, 2)

    def scores(self) -> Array:
        """float32 [batch, heads, rows, columns]."""
        return jnp.where(self._mask.dense()[:, None], _times("bhtd,bhsd->bhts", self.queries, self.keys), HIDDEN)

    def dropped(self, weights: Array) -> Array:
        return drop_from_block(weights, self._tiling.rate, self._key, (self.row, self.column), self._tiling.unpadded)


def _times(formula: str, by_query: Array, by_key: Array) -> Array:
    """A product whose left side and result have a row for each query."""
    return _product(formula, by_key_head(by_query, by_key), by_key).reshape(*by_query.shape[:3], -1)


def _product(formula: str, left: Array, right: Array) -> Array:
    return jnp.einsum(formula, left.astype(right.dtype), right, preferred_element_type=jnp.float32)


def _sweep(tiling: Tiling, inputs: tuple, visit: Callable[[Tile, tuple], tuple], totals: tuple) -> tuple:
    _, _, _, mask, _ = inputs
    corners = jnp.asarray(blocks_in_view(mask, tiling.rows, tiling.columns))
    count: int | Array = len(corners)
    # With a cache, only the rows' starts say what is in view. An accelerator visits every block
    # all the same, since a loop of unknown length would make it wait for the host in each round.
    if mask.start is not None and kernels.platform() == "cpu":
        distances = mask.start[:, None] + corners[:, 0] - corners[:, 1]  # [batch, blocks]
        in_view = _may_see(mask, distances, tiling.rows, tiling.columns).any(0)
        corners, count = corners[jnp.argsort(~in_view, stable=True)], in_view.sum()
    with jax.default_matmul_precision(tiling.precision):
        return lax.fori_loop(0, count, lambda i, totals: visit(Tile(tiling, inputs, corners[i]), totals), totals)


def _attend(tiling: Tiling, *inputs: Any) -> tuple[Array, Callable]:
    """The result, and its backward pass. The inputs are scaled queries, keys, values, the mask and dropout's key."""
    queries, _, values, *_ = inputs

    def visit(block: Tile, totals: tuple) -> tuple:
        old_top, total, mixed = map(block.rows_of, totals)
        scores = block.scores()
        top = jnp.maximum(old_top, scores.max(-1, keepdims=True))
        odds = jnp.exp(scores - top)
        fade = jnp.exp(old_top - top)  # brings the earlier blocks' sums to the new top
        total = fade * total + odds.sum(-1, keepdims=True)
        mixed = fade * mixed + _times("bhts,bhsd->bhtd", block.dropped(odds), block.values)
        return tuple(map(block.with_rows, totals, (top, total, mixed)))

    zeros = jnp.zeros((*queries.shape[:3], 1), jnp.float32)
    nothing = jnp.zeros((*queries.shape[:3], values.shape[-1]), jnp.float32)
    # Starting far above HIDDEN, the top gives every hidden key odds of exactly zero.
    top, total, mixed = _sweep(tiling, inputs, visit, (zeros + HIDDEN / 2, zeros, nothing))
    total = jnp.where(total > 0, total, 1)
    # Named, so that activation checkpointing can keep them and spare a second sweep.
    mixed = checkpoint_name((mixed / total).astype(values.dtype), "attention")
    log_total = checkpoint_name(top + jnp.log(total), "attention")
    return mixed, functools.partial(_backward, tiling, inputs, mixed, log_total)


def _backward(tiling: Tiling, inputs: tuple, mixed: Array, log_total: Array, mixed_grad: Array) -> tuple:
    # What the softmax's gradient takes from every score of a row: the mean of its weights' gradients.
    mean_grad = (mixed_grad.astype(jnp.float32) * mixed).sum(-1, keepdims=True)

    def visit(block: Tile, grads: tuple) -> tuple:
        queries_grad, keys_grad, values_grad = grads
        row_grad = block.rows_of(mixed_grad)
        weights = jnp.exp(block.scores() - block.rows_of(log_total))
        weights_grad = block.dropped(_times("bhtd,bhsd->bhts", row_grad, block.values))
        scores_grad = weights * (weights_grad - block.rows_of(mean_grad))
        for_queries = block.rows_of(queries_grad) + _times("bhts,bhsd->bhtd", scores_grad, block.keys)
        return (
            block.with_rows(queries_grad, for_queries),
            block.plus_by_key(keys_grad, scores_grad, block.queries),
            block.plus_by_key(values_grad, block.dropped(weights), row_grad),
        )

    arrays = inputs[:3]
    grads = _sweep(tiling, inputs, visit, tuple(jnp.zeros(x.shape, jnp.float32) for x in arrays))
    return *(grad.astype(x.dtype) for grad, x in zip(grads, arrays)), None, None
