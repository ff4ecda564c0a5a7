"""Products of bfloat16 matrices, in the one form that XLA always gives to a CPU's bfloat16 instructions.

That form has a float32 result, and a left operand that is not transposed. Under JAX 0.10 any other is widened first,
and is slower than a product in float32.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.ops import kernels


def applies_to(kernel: Array) -> bool:
    return kernel.dtype == jnp.bfloat16 and kernels.platform() == "cpu"


@jax.custom_vjp
def product(rows: Array, kernel: Array) -> Array:
    """[rows, in] @ [in, out] -> float32 [rows, out]. Its gradient is rounded to bfloat16 for the backward products."""
    return _fast(rows, kernel)


def _fast(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def _forward(rows: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return _fast(rows, kernel), (rows, kernel)


def _backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    rows, kernel = saved
    grad = grad.astype(kernel.dtype)
    rows_grad = _fast(grad, kernel.T)
    kernel_grad = _fast(lax.optimization_barrier(rows.T), grad)
    return rows_grad.astype(rows.dtype), kernel_grad.astype(kernel.dtype)


product.defvjp(_forward, _backward)
