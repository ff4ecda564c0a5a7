"""Products of a few rows, as in decoding. On a CPU they are as fast as the weights are read."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxlm.ops import kernels, native

FEW_ROWS = 16
_BANDS = (96, 128, 64)  # rows of a kernel that a core reads at a time, by preference
_LEAST_SHARED = 2**18  # numbers. A smaller kernel does not repay waking a second core.


def product(rows: Array, matrix: Array, *, is_table: bool = False) -> Array:
    """[rows, in] times a kernel [in, out]; or times a table [out, in], which gives float32."""
    plain = _times_table if is_table else _times_kernel
    is_large = matrix.size >= _LEAST_SHARED and matrix.dtype == rows.dtype == jnp.float32
    if is_large and 1 < len(rows) <= FEW_ROWS and native.is_available("product"):
        kernel = functools.partial(native.product, is_table=is_table)
        return native.in_place_of(plain, kernel)(rows, matrix)
    return plain(rows, matrix)


def _times_table(rows: Array, table: Array) -> Array:
    # The table goes on the left. On the right, a CPU reads it up to four times slower.
    return jnp.matmul(table, rows.T.astype(table.dtype), preferred_element_type=jnp.float32).T


def _times_kernel(rows: Array, kernel: Array) -> Array:
    if len(rows) > FEW_ROWS or kernels.platform() != "cpu":
        return rows @ kernel
    if len(rows) > 1:
        # XLA's usual product repacks the kernel, which few rows do not repay. A transposed one doesn't.
        return jnp.einsum("ir,io->ro", lax.optimization_barrier(rows.T), kernel)
    # In bands, for all cores. XLA would use one, which cannot read memory at its full rate.
    band = next((size for size in _BANDS if len(kernel) % size == 0), None)
    if band is None or kernel.size < _LEAST_SHARED or kernel.dtype != jnp.float32:
        return rows @ kernel
    pieces = lax.optimization_barrier(rows.reshape(-1, 1, band))
    return (pieces @ kernel.reshape(len(pieces), band, -1)).sum(0)
