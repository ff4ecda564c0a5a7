"""Frozen weights in 8 or 4 bits. qwix rounds and restores them, and is imported only then."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlm.ops import kernels, native
from jaxlm.ops.few_rows import FEW_ROWS

KINDS = ("int8", "nf4")
GROUP = 64  # inputs that share a scale in nf4, as in QLoRA


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """Stands in for a matrix, which `weight[...]` restores.

    In int8, each output has a scale. In nf4, each group of its inputs has, and a byte holds the
    codes of two inputs that are half the matrix apart.
    """

    codes: Any  # int8 [in, out], or uint8 [in / 2, out]
    scales: Any  # float32 [groups, out]
    dtype: Any = dataclasses.field(metadata={"static": True})  # that it is restored to

    @classmethod
    def of(cls, value: Any, kind: str, dtype: Any, *, is_table: bool = False) -> Self:
        """From float32 [in, out], or from a table [out, in], which is always int8."""
        if is_table:
            codes, scales = (x.T for x in _rounded(value.T, is_nf4=False))
        else:
            codes, scales = _rounded(value, is_nf4=kind == "nf4" and len(value) % 2 == 0)
        return cls(codes, scales, jnp.dtype(dtype))

    @property
    def is_nf4(self) -> bool:
        return self.codes.dtype == jnp.uint8

    @property
    def shape(self) -> tuple[int, ...]:
        *layers, rows, columns = self.codes.shape
        return (*layers, 2 * rows if self.is_nf4 else rows, columns)

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    def astype(self, dtype: Any) -> Self:
        return dataclasses.replace(self, dtype=jnp.dtype(dtype))

    def __getitem__(self, index: Any) -> Array:
        if index is not ... and len(self.scales) == len(self.codes) == self.shape[0]:
            rows = jnp.asarray(self.codes)[index] * jnp.asarray(self.scales)[index]
            return rows.astype(self.dtype)  # of a table, only those that are looked up
        return _restored(self.codes, self.scales).astype(self.dtype)[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(_restored(self.codes, self.scales), dtype)


def product(rows: Array, weight: Quantized, *, is_table: bool = False) -> Array:
    """[rows, in] times a kernel [in, out], or times a table [out, in]."""
    if len(rows) > FEW_ROWS or weight.is_nf4 or kernels.platform() != "cpu":
        whole = weight[...].T if is_table else weight[...]
        return jnp.matmul(rows.astype(weight.dtype), whole, preferred_element_type=rows.dtype)
    sums = _unwidened(is_table, rows.astype(jnp.float32), weight.codes)
    return (sums * weight.scales.ravel()).astype(rows.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _unwidened(is_table: bool, rows: Array, codes: Array) -> Array:
    """Decoding is as fast as the weights are read, and XLA would first write them all in float32."""
    if native.is_available("product"):
        return native.product(rows, codes, is_table=is_table)
    # XLA does multiply int8 by int8. One such row would lose the small channels beside a large
    # one, so a second holds what the first has missed.
    step = jnp.abs(rows).max(1, keepdims=True) / 127 + 1e-30
    coarse = jnp.round(rows / step)
    fine = jnp.round((rows / step - coarse) * 254)
    both = jnp.concatenate([coarse, fine]).astype(jnp.int8)
    times = functools.partial(jnp.matmul, preferred_element_type=jnp.int32)
    sums = jnp.inner(codes, both, preferred_element_type=jnp.int32).T if is_table else times(both, codes)
    return (sums[: len(rows)] + sums[len(rows) :] / 254) * step


@_unwidened.defjvp
def _derivative(is_table: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    rows, codes = primals
    return _unwidened(is_table, rows, codes), tangents[0] @ (codes.T if is_table else codes)


@functools.partial(jax.jit, static_argnames="is_nf4")
def _rounded(value: Array, *, is_nf4: bool) -> tuple[Array, Array]:
    import qwix

    if not is_nf4:
        array = qwix.quantize(value, jnp.int8, channelwise_axes=[1])
        return array.qvalue, array.scale
    group = math.gcd(len(value), GROUP)
    array = qwix.quantize(value, "nf4", channelwise_axes=[1], tiled_axes={0: group})
    low, high = jnp.split(array.qvalue.astype(jnp.uint8), 2)
    return low | high << 4, array.scale


@jax.jit
def _restored(codes: Array, scales: Array) -> Array:
    import qwix

    if codes.dtype == jnp.int8:
        return qwix.dequantize(qwix.QArray(codes, scales))
    return qwix.dequantize(qwix.QArray(jnp.concatenate([codes & 15, codes >> 4]), scales, qtype="nf4"))
