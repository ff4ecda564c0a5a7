"""minGRU's scan as Pallas kernels: the gates and the recurrence in one pass over memory, in each direction.

This file has minGRU's maths. `gpu` and `tpu` each run any such recurrence, as `tiles` describes.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxlm.ops.scan_kernels import gpu, tpu
from jaxlm.ops.scan_kernels.tiles import Recurrence, Result


def fused_mingru(
    back_end: str, interpret: bool, gate_logits: Array, candidate: Array, h0: Array, reset: Array | None
) -> Array:
    """`mingru_scan` of checked arguments, by the "mosaic" (Mosaic GPU), "gpu" (Triton) or "tpu" kernel."""
    if reset is None:
        reset = jnp.zeros(candidate.shape[:2], bool)
    keep = (~reset)[..., None].astype(jnp.float32)
    runner = tpu.run if back_end == "tpu" else functools.partial(gpu.run, back_end)
    return _mingru(functools.partial(runner, interpret), [gate_logits, candidate, keep], h0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mingru(runner: Callable, inputs: list[Array], h0: Array) -> Array:
    (h,), _ = _run(runner, Recurrence(_forward_terms, outputs=1, reverse=False), inputs, h0)
    return h


def _forward(runner: Callable, inputs: list[Array], h0: Array) -> tuple:
    (h, lag), _ = _run(runner, Recurrence(_forward_terms, outputs=2, reverse=False), inputs, h0)
    return h, [*inputs, lag]


def _backward(runner: Callable, saved: list[Array], h_grad: Array) -> tuple:
    zero = jnp.zeros_like(h_grad[:, 0], jnp.float32)
    grads, h0_grad = _run(runner, Recurrence(_backward_terms, outputs=2, reverse=True), [*saved, h_grad], zero)
    return [*grads, None], h0_grad


_mingru.defvjp(_forward, _backward)


def _gates(gate_logits: Array, candidate: Array, keep: Array) -> tuple[Array, Array, Array]:
    """The state's weight, the candidate's weight z, and g(candidate)."""
    g = jnp.where(candidate >= 0, candidate + 0.5, lax.logistic(candidate))
    return lax.logistic(-gate_logits) * keep, lax.logistic(gate_logits), g


def _forward_terms(gate_logits: Array, candidate: Array, keep: Array) -> tuple:
    """The second output is the lag g - h[t], which equals (1 - z) * (g - h[t-1]).

    It is taken here, in float32. From a rounded h, it would be mere noise under an open gate.
    """
    a, z, g = _gates(gate_logits, candidate, keep)
    return a, z * g, lambda before, after: (after, g - after)


def _backward_terms(gate_logits: Array, candidate: Array, keep: Array, lag: Array, h_grad: Array) -> tuple:
    """The state is the gradient that flows back out of a step: e[t] = a[t] * (e[t+1] + h_grad[t])."""
    a, z, g = _gates(gate_logits, candidate, keep)

    def finish(before: Array, after: Array) -> tuple[Array, Array]:
        g_grad = (before + h_grad) * z
        return g_grad * lag, jnp.where(candidate >= 0, g_grad, g_grad * g * (1 - g))

    return a, a * h_grad, finish


def _run(runner: Callable, job: Recurrence, inputs: list[Array], start: Array) -> Result:
    """Returns the outputs and the last state. Under a mesh, each device takes its own rows.

    Time is padded at its end with zeros, so that state is right only for a reversed scan that starts from zero.
    """
    kernel = functools.partial(runner, job)
    mesh = jax.typeof(inputs[0]).sharding.mesh
    if mesh.size > 1 and not mesh.manual_axes:  # XLA cannot split a kernel by itself
        rows_divide = len(start) % mesh.size == 0
        rows = PartitionSpec(mesh.axis_names if rows_divide else None)
        kernel = jax.shard_map(kernel, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    outputs, end = kernel(inputs, start)
    _, length, width = inputs[0].shape
    return [x[:, :length, :width] for x in outputs], end[:, :width]
