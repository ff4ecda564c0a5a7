"""Products of bfloat16 matrices, in the form that XLA gives to a CPU's bfloat16 instructions.

That form has a float32 result, and operands that lie in memory as they are read. XLA widens any other first, which is
slower than float32 throughout, and up to ten times so for few rows.
"""

import contextlib
import contextvars
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.ops import kernels

_TAKES_ANY_AXES = jax.__version_info__ >= (0, 12)  # before, only a left operand of several rows, summed along them
_is_backward_fast = contextvars.ContextVar("is_backward_fast", default=False)


def applies_to(kernel: Array) -> bool:
    return kernel.dtype == jnp.bfloat16 and kernels.platform() == "cpu"


@contextlib.contextmanager
def fast_backward() -> Iterator[None]:
    """Products that are traced under this take that form in the backward pass too, but have no forward derivative."""
    token = _is_backward_fast.set(True)
    try:
        yield
    finally:
        _is_backward_fast.reset(token)


def product(rows: Array, kernel: Array) -> Array:
    """[rows, in] @ [in, out], all in bfloat16."""
    return (_fast_both_ways if _is_backward_fast.get() else _product)(rows, kernel)


def gradients(operands: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    """Of `product`, for its rows and its kernel."""
    rows, kernel = operands
    rows_grad = _rounded("ro,io->ri", grad, kernel)
    if _TAKES_ANY_AXES:
        return rows_grad, _rounded("ri,ro->io", rows, grad)
    columns = lax.optimization_barrier(rows.T.ravel()).reshape(rows.T.shape)  # a real copy, not a view
    return rows_grad, _rounded("ir,ro->io", columns, grad)


def _product(rows: Array, kernel: Array) -> Array:
    count = len(rows)
    if count == 1 and not _TAKES_ANY_AXES:
        rows = lax.optimization_barrier(jnp.pad(rows, ((0, 1), (0, 0))))
    return _rounded("ri,io->ro", rows, kernel)[:count]


def _rounded(formula: str, left: Array, right: Array) -> Array:
    return jnp.einsum(formula, left, right, preferred_element_type=jnp.float32).astype(jnp.bfloat16)


_fast_both_ways = jax.custom_vjp(_product)
_fast_both_ways.defvjp(lambda rows, kernel: (_product(rows, kernel), (rows, kernel)), gradients)
