"""minGRU's scan as Pallas kernels: the gates and the recurrence in one pass over memory, in each direction.

The two platforms' runners know nothing of minGRU. They take `terms`, which maps a float32 tile of each input to the
recurrence's (a, b) and to a function that makes the tile's outputs from the states before and after each step.
Inputs are [batch, time, width or 1], outputs are like the first input, and states are float32 [batch, width].
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec

from jaxlm.ops.kernels import compose

Terms = Callable[..., tuple[Array, Array, Callable[[Array, Array], tuple[Array, ...]]]]
Result = tuple[list[Array], Array]

LANES = 128  # channels in a tile
GPU_ROWS = 8  # steps loaded together, so that their loads overlap
GPU_PROGRAMS = 1024  # enough to keep about 4 MB of loads in flight, which the largest GPUs need
GPU_SHORTEST_SPAN = 64
TPU_ROWS = 32  # steps scanned together, in registers
TPU_BLOCK = (256, 512)  # the most steps and channels in fast memory at once


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def fused_mingru(
    platform: str, interpret: bool, gate_logits: Array, candidate: Array, h0: Array, reset: Array | None
) -> Array:
    """`mingru_scan` of checked arguments, by the "gpu" or the "tpu" kernel."""
    return _forward(platform, interpret, gate_logits, candidate, h0, reset)[0]


def _forward(
    platform: str, interpret: bool, gate_logits: Array, candidate: Array, h0: Array, reset: Array | None
) -> tuple:
    keep = (
        jnp.ones((*candidate.shape[:2], 1), jnp.float32) if reset is None else (~reset)[..., None].astype(jnp.float32)
    )
    (h,), _ = _run(platform, interpret, _forward_terms, [gate_logits, candidate, keep], h0, outputs=1, reverse=False)
    return h, [gate_logits, candidate, keep, h]


def _backward(platform: str, interpret: bool, saved: list[Array], h_grad: Array) -> tuple:
    zero = jnp.zeros_like(h_grad[:, 0], jnp.float32)
    grads, h0_grad = _run(platform, interpret, _backward_terms, [*saved, h_grad], zero, outputs=2, reverse=True)
    return *grads, h0_grad, None


fused_mingru.defvjp(_forward, _backward)


def _gates(gate_logits: Array, candidate: Array, keep: Array) -> tuple[Array, Array, Array]:
    """The state's weight, the candidate's weight z, and g(candidate)."""
    g = jnp.where(candidate >= 0, candidate + 0.5, lax.logistic(candidate))
    return lax.logistic(-gate_logits) * keep, lax.logistic(gate_logits), g


def _forward_terms(gate_logits: Array, candidate: Array, keep: Array) -> tuple:
    a, z, g = _gates(gate_logits, candidate, keep)
    return a, z * g, lambda before, after: (after,)


def _backward_terms(gate_logits: Array, candidate: Array, keep: Array, h: Array, h_grad: Array) -> tuple:
    """The state is the gradient that flows back out of a step: e[t] = a[t] * (e[t+1] + h_grad[t])."""
    a, z, g = _gates(gate_logits, candidate, keep)

    def finish(before: Array, after: Array) -> tuple[Array, Array]:
        g_grad = (before + h_grad) * z
        # (1 - z) * (g - h[t-1]) equals g - h[t], so no step needs its neighbour's h.
        return g_grad * (g - h), jnp.where(candidate >= 0, g_grad, g_grad * g * (1 - g))

    return a, a * h_grad, finish


def _run(
    platform: str, interpret: bool, terms: Terms, inputs: Sequence[Array], start: Array, *, outputs: int, reverse: bool
) -> Result:
    """Returns the outputs and the last state. Under a mesh, each device takes its own rows.

    Time is padded at its end with zeros, so that state is right only for a reversed scan that starts from zero.
    """
    kernel = functools.partial({"gpu": _gpu, "tpu": _tpu}[platform], interpret, terms, outputs, reverse)
    mesh = jax.typeof(inputs[0]).sharding.mesh
    if mesh.size > 1 and not mesh.manual_axes:  # XLA cannot split a kernel by itself
        rows = PartitionSpec(None if len(start) % mesh.size else mesh.axis_names)
        kernel = jax.shard_map(kernel, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    return kernel(inputs, start)


def _gpu(interpret: bool, terms: Terms, outputs: int, reverse: bool, inputs: Sequence[Array], start: Array) -> Result:
    """A program walks one row's tile of channels through a span of time.

    If rows and tiles alone are too few to fill the chip, time is cut into spans. A first pass then reduces each span to
    one affine map, and composing those gives every span its starting state.
    """
    from jax.experimental.pallas import triton

    batch, length, width = inputs[0].shape
    tiles = pl.cdiv(width, LANES)
    wanted = pl.next_power_of_2(pl.cdiv(GPU_PROGRAMS, batch * tiles))  # a power of 2 divides the usual lengths
    span = max(_round_up(pl.cdiv(length, wanted), GPU_ROWS), min(GPU_SHORTEST_SPAN, _round_up(length, GPU_ROWS)))
    spans = pl.cdiv(length, span)
    inputs, start = _padded(inputs, start, spans * span, tiles * LANES)

    def kernel(sources: list[Any], start_ref: Any, decay_ref: Any, end_ref: Any, *targets: Any) -> None:
        def advance(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            decay, state = carry
            steps = [i * GPU_ROWS + j for j in range(GPU_ROWS)]
            steps = [span - 1 - t for t in steps] if reverse else steps
            for t, row in zip(steps, [[ref[t, :].astype(jnp.float32) for ref in sources] for t in steps]):
                a, b, finish = terms(*row)
                before, state, decay = state, a * state + b, a * decay
                for ref, value in zip(targets, finish(before, state)):
                    ref[t, :] = value.astype(ref.dtype)
            return decay, state

        first = jnp.ones(LANES, jnp.float32), start_ref[...]
        decay_ref[...], end_ref[...] = lax.fori_loop(0, span // GPU_ROWS, advance, first)

    def sweep(starts: Array, outputs: int) -> tuple[list[Array], Array, Array]:
        def block(x: Array) -> pl.BlockSpec:
            wide = x.shape[2] > 1
            return pl.BlockSpec((None, span, LANES if wide else 1), lambda tile, part, row: (row, part, tile * wide))

        state = pl.BlockSpec((None, None, LANES), lambda tile, part, row: (row, part, tile))
        decay, end, *results = pl.pallas_call(
            kernel,
            out_shape=[_like(starts)] * 2 + [_like(inputs[0])] * outputs,
            grid=(tiles, spans, batch),
            in_specs=[[block(x) for x in inputs], state],
            out_specs=[state] * 2 + [block(inputs[0])] * outputs,
            compiler_params=triton.CompilerParams(num_warps=2),
            interpret=interpret,
        )(inputs, starts)
        return results, decay, end

    starts, first, last = start[:, None], -reverse, reverse - 1  # [batch, spans, width]
    if spans > 1:
        _, decay, end = sweep(jnp.zeros((batch, spans, tiles * LANES), jnp.float32).at[:, first].set(start), 0)
        ends = lax.associative_scan(compose, (decay, end), reverse=reverse, axis=1)[1]
        starts = jnp.roll(ends, -1 if reverse else 1, 1).at[:, first].set(start)
    results, _, end = sweep(starts, outputs)
    return _unpadded(results, end[:, last], length, width)


def _tpu(interpret: bool, terms: Terms, outputs: int, reverse: bool, inputs: Sequence[Array], start: Array) -> Result:
    """Time is the last grid axis, which a TPU runs in order, so the state stays in fast memory from block to block."""
    batch, length, width = inputs[0].shape
    span = min(_round_up(length, TPU_ROWS), TPU_BLOCK[0])
    spans, lanes = pl.cdiv(length, span), math.gcd(_round_up(width, LANES), TPU_BLOCK[1])
    inputs, start = _padded(inputs, start, spans * span, _round_up(width, LANES))

    def earlier(x: Array, by: int, fill: Array | float) -> Array:
        """Each row's predecessor `by` steps back in the scan's direction, or `fill` if that is outside the tile."""
        row = lax.broadcasted_iota(jnp.int32, x.shape, 0)
        inside = row < TPU_ROWS - by if reverse else row >= by
        return jnp.where(inside, pltpu.roll(x, TPU_ROWS - by if reverse else by, 0), fill)

    def kernel(sources: list[Any], start_ref: Any, state_ref: Any, *targets: Any) -> None:
        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            state_ref[...] = start_ref[...]

        def advance(i: Array, state: Array) -> Array:
            first = span - (i + 1) * TPU_ROWS if reverse else i * TPU_ROWS
            rows = pl.ds(pl.multiple_of(first, TPU_ROWS), TPU_ROWS)
            a, b, finish = terms(*(ref[rows, :].astype(jnp.float32) for ref in sources))  # [TPU_ROWS, lanes]
            for by in (2**x for x in range(TPU_ROWS.bit_length() - 1)):  # each round doubles the steps composed
                a, b = compose((earlier(a, by, 1.0), earlier(b, by, 0.0)), (a, b))
            after = a * state + b
            for ref, value in zip(targets, finish(earlier(after, 1, state), after)):
                ref[rows, :] = value.astype(ref.dtype)
            return after[:1] if reverse else after[TPU_ROWS - 1 :]

        state_ref[...] = lax.fori_loop(0, span // TPU_ROWS, advance, state_ref[...])

    def block(x: Array) -> pl.BlockSpec:
        wide = x.shape[2] > 1
        return pl.BlockSpec(
            (None, span, lanes if wide else 1),
            lambda row, tile, part: (row, spans - 1 - part if reverse else part, tile * wide),
        )

    state = pl.BlockSpec((None, 1, lanes), lambda row, tile, part: (row, 0, tile))
    end, *results = pl.pallas_call(
        kernel,
        out_shape=[_like(start[:, None])] + [_like(inputs[0])] * outputs,
        grid=(batch, start.shape[1] // lanes, spans),
        in_specs=[[block(x) for x in inputs], state],
        out_specs=[state] + [block(inputs[0])] * outputs,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        interpret=interpret,
    )(inputs, start[:, None])
    return _unpadded(results, end[:, 0], length, width)


def _padded(inputs: Sequence[Array], start: Array, length: int, width: int) -> tuple[list[Array], Array]:
    """Adds zeros to make whole tiles, which the usual shapes are already."""
    spare_steps, spare = length - inputs[0].shape[1], width - start.shape[1]
    padded = [jnp.pad(x, ((0, 0), (0, spare_steps), (0, spare * (x.shape[2] == start.shape[1])))) for x in inputs]
    return padded, jnp.pad(start, ((0, 0), (0, spare)))


def _unpadded(results: list[Array], end: Array, length: int, width: int) -> Result:
    return [x[:, :length, :width] for x in results], end[:, :width]


def _like(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _round_up(size: int, unit: int) -> int:
    return pl.cdiv(size, unit) * unit
