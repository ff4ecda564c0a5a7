"""The TPU runner.

Time is the last grid axis, which a TPU runs in order, so the state stays in fast memory from block to block.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxlm.ops.kernels import compose
from jaxlm.ops.scan_kernels.tiles import LANES, Recurrence, Result, in_tiles, like
from jaxlm.util.arithmetic import round_up

TPU_ROWS = 32  # steps scanned together, in registers
TPU_BLOCK = (256, 512)  # the most steps and channels in fast memory at once


def run(interpret: bool, job: Recurrence, inputs: list[Array], start: Array) -> Result:
    terms, outputs, reverse = job
    batch, length, width = inputs[0].shape
    most_steps, most_lanes = TPU_BLOCK
    span = min(round_up(length, TPU_ROWS), most_steps)
    spans = pl.cdiv(length, span)
    lanes = math.gcd(round_up(width, LANES), most_lanes)
    inputs, start = in_tiles(inputs, start, span, lanes)

    def earlier(x: Array, by: int, fill: Array | float) -> Array:
        """Each row's predecessor `by` steps back in the scan's direction, or `fill` if that is outside the tile."""
        row = lax.broadcasted_iota(jnp.int32, x.shape, 0)
        inside = row < TPU_ROWS - by if reverse else row >= by
        shift = TPU_ROWS - by if reverse else by
        return jnp.where(inside, pltpu.roll(x, shift, 0), fill)

    def kernel(sources: list[Any], start_ref: Any, state_ref: Any, *targets: Any) -> None:
        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            state_ref[...] = start_ref[...]

        def advance(i: Array, state: Array) -> Array:
            first = span - (i + 1) * TPU_ROWS if reverse else i * TPU_ROWS
            rows = pl.ds(pl.multiple_of(first, TPU_ROWS), TPU_ROWS)
            a, b, finish = terms(*(ref[rows, :].astype(jnp.float32) for ref in sources))  # [TPU_ROWS, lanes]
            composed = 1  # steps that each row's (a, b) stands for
            while composed < TPU_ROWS:
                a, b = compose((earlier(a, composed, 1.0), earlier(b, composed, 0.0)), (a, b))
                composed *= 2
            after = a * state + b
            before = earlier(after, 1, state)
            for ref, value in zip(targets, finish(before, after)):
                ref[rows, :] = value.astype(ref.dtype)
            return after[:1] if reverse else after[TPU_ROWS - 1 :]

        state_ref[...] = lax.fori_loop(0, span // TPU_ROWS, advance, state_ref[...])

    def in_scan_order(part: Array) -> Array:
        return spans - 1 - part if reverse else part

    def block(x: Array) -> pl.BlockSpec:
        if x.shape[2] == 1:
            return pl.BlockSpec((None, span, 1), lambda row, tile, part: (row, in_scan_order(part), 0))
        return pl.BlockSpec((None, span, lanes), lambda row, tile, part: (row, in_scan_order(part), tile))

    state = pl.BlockSpec((None, 1, lanes), lambda row, tile, part: (row, 0, tile))
    end, *results = pl.pallas_call(
        kernel,
        out_shape=[like(start[:, None])] + [like(inputs[0])] * outputs,
        grid=(batch, pl.cdiv(width, lanes), spans),
        in_specs=[[block(x) for x in inputs], state],
        out_specs=[state] + [block(inputs[0])] * outputs,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        interpret=interpret,
    )(inputs, start[:, None])
    return results, end[:, 0]
