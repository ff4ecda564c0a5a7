"""A roofline model of a compiled program's time.

Kernels run one after another. Each takes the longest of three times: to move its bytes, to do its
products, and to be launched. Caches, poor tiling and waits for the host are ignored.
"""

import functools
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlm.parallel.mesh import Mesh
from jaxlm.training.compilation import hlo
from jaxlm.training.compilation.gpus import Gpu

LAUNCH_SECONDS = 2e-6
# An H100 is reported to reach 800 of its 989 TFLOP/s and 3,000 of its 3,352 GB/s.
SHARE_OF_PEAK = 800 / 989
SHARE_OF_BANDWIDTH = 3000 / 3352
LINK_SHARE_OF_BANDWIDTH = 0.1  # where the devices' link is unknown


class Rates(NamedTuple):
    """What one device does in a second."""

    flops: float  # in the type that the run computes in
    float32_flops: float
    bytes: float
    link_bytes: float

    @classmethod
    def of(cls, gpu: Gpu, dtype: str) -> "Rates":
        flops = SHARE_OF_PEAK * gpu.peak_flops(dtype)
        float32_flops = flops if dtype == "float32" else flops / 2  # TF32
        return cls(flops, float32_flops, SHARE_OF_BANDWIDTH * gpu.bandwidth * 1e9, gpu.link * 1e9)

    @classmethod
    def measured(cls, mesh: Mesh, dtype: str) -> "Rates":
        """From one large product and one large addition on this machine."""
        is_cpu = mesh.platform == "cpu"
        sharers = jax.local_device_count() if is_cpu else 1  # a CPU's devices share its cores
        side = 1024 if is_cpu else 8192
        matrix = jnp.ones((side, side), dtype)
        with jax.default_matmul_precision("float32" if dtype == "float32" else None):
            product = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)
            flops = 2 * side**3 / _least_seconds(product, matrix, matrix) / sharers
        vector = jnp.ones(2**22 if is_cpu else 2**26)
        moved = 2 * vector.nbytes / _least_seconds(jnp.add, vector, 1) / sharers
        float32_flops = flops if dtype == "float32" else flops / 2
        return cls(flops, float32_flops, moved, LINK_SHARE_OF_BANDWIDTH * moved)

    def seconds(self, compiled: Any, flops: float) -> float:
        """`flops` is the work that the program must do on a device.

        What its text does not show of that is inside hand-written kernels, and is added. So where
        nothing was `compiled`, the time is that of the `flops` alone.
        """
        total = in_products = 0.0
        for kernel in [] if compiled is None else hlo.kernels_of(compiled.as_text()):
            products = kernel.flops / (self.float32_flops if kernel.is_float32 else self.flops)
            moving = kernel.bytes / (self.link_bytes if kernel.collective else self.bytes)
            total += kernel.launches * max(products, moving, LAUNCH_SECONDS)
            in_products += kernel.launches * products
        return total + max(flops / self.flops - in_products, 0)


def _least_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    return min(timeit.repeat(lambda: function(*arguments).block_until_ready(), number=1, repeat=5))
