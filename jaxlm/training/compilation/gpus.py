"""Machines that XLA's GPU compiler can compile for without their being here. Nothing can be run on them."""

import dataclasses
import os
import re
from typing import Any, NamedTuple

import jax

from jaxlm.errors import UserError, first_line, require, suggest
from jaxlm.parallel.idle_gpu import installed_cuda

GPUS_IN_A_HOST = 8
USUAL_MEMORY_FRACTION = 0.75  # what JAX takes of a GPU's memory, unless it is told otherwise


class Gpu(NamedTuple):
    kind: str
    capability: tuple[int, int]
    memory: int  # bytes
    tflops: float  # dense bfloat16
    cores: int
    units_per_core: int
    threads_per_core: int
    shared_per_core: int  # bytes
    l2_cache: int
    bandwidth: int  # bytes a second
    ghz: float


_A100 = Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 85_100_068_864, 312, 108, 64, 2048, 167_936, 40 << 20, 2039 * 10**9, 1.41)
GPUS = {
    "h100": Gpu(
        "NVIDIA H100 80GB HBM3", (9, 0), 84_929_347_584, 989, 132, 128, 2048, 233_472, 50 << 20, 3352 * 10**9, 1.98
    ),
    "a100": _A100,
    "a100-40gb": _A100._replace(kind="NVIDIA A100-SXM4-40GB", memory=42_298_834_944, bandwidth=1555 * 10**9),
    "rtx4060": Gpu("NVIDIA GeForce RTX 4060", (8, 9), 8 << 30, 30, 24, 128, 1536, 102_400, 24 << 20, 272 * 10**9, 2.46),
}


@dataclasses.dataclass(frozen=True)
class Target:
    gpu: Gpu
    count: int

    @classmethod
    def parse(cls, text: str) -> "Target":
        """From `h100` or `h100:8`."""
        found = re.fullmatch(r"([\w-]+)(?::([1-9]\d*))?", text.strip().lower())
        if found is None:
            raise UserError(f"--target must be a GPU and a count, such as h100:8, not {text!r}.")
        require(found[1] in GPUS, f"Unknown --target {found[1]}. {suggest(found[1], GPUS)}")
        count = int(found[2] or 1)
        fills_hosts = count <= GPUS_IN_A_HOST or count % GPUS_IN_A_HOST == 0
        require(fills_hosts, f"A --target of over {GPUS_IN_A_HOST} GPUs must be whole hosts of {GPUS_IN_A_HOST}.")
        return cls(GPUS[found[1]], count)

    @property
    def usable_memory(self) -> int:
        given = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
        return int(self.gpu.memory * float(given or USUAL_MEMORY_FRACTION))

    def devices(self) -> list[Any]:
        require(installed_cuda(), "--target needs XLA's GPU compiler, though no GPU. Install jaxlm's `gpu` extra.")
        from jax.experimental import topologies

        per_host = min(self.count, GPUS_IN_A_HOST)
        topology = f"1x{self.count // per_host}x{per_host}"
        try:
            return topologies.get_topology_desc(
                platform="cuda", target_config=self._described(), topology=topology
            ).devices
        except RuntimeError as error:
            raise UserError(f"This JAX cannot compile for a GPU that is not here: {first_line(error)}") from error

    def _described(self) -> str:
        """As the text of XLA's GpuTargetConfigProto."""
        gpu = self.gpu
        return f"""
            platform_name: "CUDA"
            device_description_str: "{gpu.kind}"
            dnn_version_info {{ major: 9 }}
            runtime_version {{ major: {installed_cuda()} }}
            gpu_device_info {{
                cuda_compute_capability {{ major: {gpu.capability[0]} minor: {gpu.capability[1]} }}
                core_count: {gpu.cores}
                fpus_per_core: {gpu.units_per_core}
                clock_rate_ghz: {gpu.ghz}
                threads_per_warp: 32
                threads_per_block_limit: 1024
                threads_per_core_limit: {gpu.threads_per_core}
                registers_per_core_limit: 65536
                registers_per_block_limit: 65536
                shared_memory_per_block: 49152
                shared_memory_per_block_optin: {gpu.shared_per_core - 1024}
                shared_memory_per_core: {gpu.shared_per_core}
                l2_cache_size: {gpu.l2_cache}
                block_dim_limit_x: 2147483647
                block_dim_limit_y: 65535
                block_dim_limit_z: 65535
                memory_bandwidth: {gpu.bandwidth}
                device_memory_size: {gpu.memory}
            }}"""


def stay_on_the_cpu() -> None:
    """Keeps JAX from starting any GPU that is here. Call it before JAX uses a device."""
    jax.config.update("jax_platforms", "cpu")
