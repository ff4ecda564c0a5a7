"""The GPU runners, by Mosaic GPU and by Triton. A program walks one row's tile of channels through a span of time.

If rows and tiles alone are too few to fill the chip, time is cut into spans. A first sweep then reduces each span to
one affine map, and composing those gives every span its starting state.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxlm.ops.kernels import KernelUnavailable, compose
from jaxlm.ops.scan_kernels.tiles import LANES, Recurrence, Result, in_tiles, like
from jaxlm.util.arithmetic import round_up

GPU_ROWS = 8  # steps loaded together, so that their loads overlap
GPU_PROGRAMS = 1024  # enough to keep about 4 MB of loads in flight, which the largest GPUs need
GPU_SHORTEST_SPAN = 64


def run(back_end: str, interpret: bool, job: Recurrence, inputs: list[Array], start: Array) -> Result:
    batch, length, width = inputs[0].shape
    # With two channels a thread, a warp's bfloat16 load fills a cache line. That is not worth more padding, though.
    lanes = 2 * LANES if back_end == "mosaic" and pl.cdiv(width, LANES) % 2 == 0 else LANES
    programs_per_span = batch * pl.cdiv(width, lanes)
    wanted = pl.next_power_of_2(pl.cdiv(GPU_PROGRAMS, programs_per_span))  # a power of 2 divides the usual lengths
    span = round_up(max(pl.cdiv(length, wanted), min(GPU_SHORTEST_SPAN, length)), GPU_ROWS)
    spans = pl.cdiv(length, span)
    inputs, start = in_tiles(inputs, start, span, lanes)

    def sweep(job: Recurrence, starts: Array) -> list[Array]:
        """Each span's decay (the product of its a) and last state, both like `starts`, and then the outputs."""
        results = [like(starts)] * 2 + [like(inputs[0])] * job.outputs
        kernel = _mosaic if back_end == "mosaic" else _triton
        return kernel(interpret, job, span, lanes, inputs, results)(inputs, starts)

    first, last = (-1, 0) if job.reverse else (0, -1)
    starts = start[:, None]  # [batch, spans, width]
    if spans > 1:
        from_zero = jnp.zeros((batch, spans, start.shape[1]), jnp.float32).at[:, first].set(start)
        decays, ends = sweep(job._replace(outputs=0), from_zero)
        _, ends = lax.associative_scan(compose, (decays, ends), reverse=job.reverse, axis=1)
        previous_ends = jnp.roll(ends, -1 if job.reverse else 1, axis=1)
        starts = previous_ends.at[:, first].set(start)
    _, ends, *outputs = sweep(job, starts)
    return outputs, ends[:, last]


def _walk(
    job: Recurrence, span: int, load: Callable, store: Callable, decay: Array, state: Array
) -> tuple[Array, Array]:
    """A program's loop, which advances `decay` and `state`, both float32 [lanes], through its span.

    `load(t)` reads the inputs of the span's step t, and `store(t, values)` writes its outputs.
    """

    def advance(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        decay, state = carry
        steps = [i * GPU_ROWS + j for j in range(GPU_ROWS)]
        if job.reverse:
            steps = [span - 1 - t for t in steps]
        rows = [load(t) for t in steps]  # all before any store, which a compiler would not move a load past
        for t, row in zip(steps, rows):
            a, b, finish = job.terms(*row)
            before = state
            state = a * state + b
            decay = a * decay
            store(t, finish(before, state))
        return decay, state

    return lax.fori_loop(0, span // GPU_ROWS, advance, (decay, state))


def _mosaic(interpret: bool, job: Recurrence, span: int, lanes: int, inputs: list[Array], results: list) -> Callable:
    """A program is one warpgroup of 128 threads, and each keeps its own one or two neighbouring channels in registers.

    A step's load is thus one contiguous stretch of memory. Nothing is read twice or passed between threads, so the
    kernel uses neither shared memory nor the copy engine that only Hopper and later cards have.
    """
    from jax.experimental.pallas import mosaic_gpu as plgpu  # slow to import, and of no use to the other runners

    interpreter: Any = getattr(plgpu, "InterpretGPUParams", None)
    if interpret and interpreter is None:
        raise KernelUnavailable("Interpreting the Mosaic GPU scan needs JAX 0.12 or later.")
    batch, spans, width = results[0].shape
    layout = plgpu.Layout.WG_STRIDED((lanes,), vec_size=lanes // LANES)

    def kernel(sources: list[Any], start_ref: Any, decay_ref: Any, end_ref: Any, *targets: Any) -> None:
        """Each ref is a whole array, in the GPU's main memory."""
        row = lax.axis_index("row")
        part = lax.axis_index("part")
        channels = pl.ds(lax.axis_index("tile") * lanes, lanes)
        first_step = part * span

        def read(ref: Any, index: Array) -> Array:
            if ref.shape[2] == 1:
                return ref[row, index, 0]  # a scalar, the same in every thread
            return plgpu.layout_cast(ref[row, index, channels], layout)

        def load(t: Array) -> list[Array]:
            return [read(ref, first_step + t).astype(jnp.float32) for ref in sources]

        def store(t: Array, values: tuple[Array, ...]) -> None:
            for ref, value in zip(targets, values):
                ref[row, first_step + t, channels] = value.astype(ref.dtype)

        ones = plgpu.layout_cast(jnp.ones(lanes, jnp.float32), layout)
        decay, end = _walk(job, span, load, store, ones, read(start_ref, part))
        decay_ref[row, part, channels] = decay
        end_ref[row, part, channels] = end

    return plgpu.kernel(
        kernel,
        out_type=results,
        grid=(batch, spans, width // lanes),
        grid_names=("row", "part", "tile"),
        # No thread reads what another wrote, so they need not wait for each other at every store.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
        interpret=interpreter() if interpret else None,
    )


def _triton(interpret: bool, job: Recurrence, span: int, lanes: int, inputs: list[Array], results: list) -> Callable:
    from jax.experimental.pallas import triton  # JAX 0.12 deprecates it, and the other runners are to outlive it

    batch, spans, width = results[0].shape

    def kernel(sources: list[Any], start_ref: Any, decay_ref: Any, end_ref: Any, *targets: Any) -> None:
        def load(t: Array) -> list[Array]:
            return [ref[t, :].astype(jnp.float32) for ref in sources]

        def store(t: Array, values: tuple[Array, ...]) -> None:
            for ref, value in zip(targets, values):
                ref[t, :] = value.astype(ref.dtype)

        decay_ref[...], end_ref[...] = _walk(job, span, load, store, jnp.ones(lanes, jnp.float32), start_ref[...])

    def block(x: Array) -> pl.BlockSpec:
        if x.shape[2] == 1:
            return pl.BlockSpec((None, span, 1), lambda tile, part, row: (row, part, 0))
        return pl.BlockSpec((None, span, lanes), lambda tile, part, row: (row, part, tile))

    state = pl.BlockSpec((None, None, lanes), lambda tile, part, row: (row, part, tile))
    return pl.pallas_call(
        kernel,
        out_shape=results,
        grid=(width // lanes, spans, batch),
        in_specs=[[block(x) for x in inputs], state],
        out_specs=[state] * 2 + [block(inputs[0])] * job.outputs,
        compiler_params=triton.CompilerParams(num_warps=2),
        interpret=interpret,
    )
