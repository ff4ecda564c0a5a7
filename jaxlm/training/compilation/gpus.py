"""Machines that XLA's GPU compiler can compile for without their being here. Nothing runs on them."""

import contextlib
import dataclasses
import os
import re
from typing import Any, NamedTuple
from unittest import mock

import jax

from jaxlm.errors import UserError, first_line, require, suggest
from jaxlm.parallel.idle_gpu import installed_cuda

GPUS_IN_A_HOST = 8
USUAL_MEMORY_FRACTION = 0.75  # what JAX takes of a GPU's memory, unless it is told otherwise
KIB, MIB, GIB = 2**10, 2**20, 2**30


class Core(NamedTuple):
    """A streaming multiprocessor."""

    capability: tuple[int, int]
    units: int  # float32 lanes
    threads: int
    shared_memory: int  # bytes
    shared_for_a_block: int


TURING = Core((7, 5), 64, 1024, 64 * KIB, 64 * KIB)
AMPERE = Core((8, 0), 64, 2048, 164 * KIB, 163 * KIB)
ADA = Core((8, 9), 128, 1536, 100 * KIB, 99 * KIB)
HOPPER = Core((9, 0), 128, 2048, 228 * KIB, 227 * KIB)
BLACKWELL = Core((10, 0), 128, 2048, 228 * KIB, 227 * KIB)


class Gpu(NamedTuple):
    kind: str
    core: Core
    cores: int
    ghz: float
    tflops: float  # dense, in 16 bits
    memory: int  # bytes
    l2_cache: int
    bandwidth: int  # of its memory, in GB/s
    link: int  # to the host's other GPUs, in GB/s each way

    def peak_flops(self, dtype: str) -> float:
        """A second. float32 is at full precision, without tensor cores."""
        if dtype == "float32":
            return 2 * self.cores * self.core.units * self.ghz * 1e9
        return self.tflops * 1e12


_A100 = Gpu("NVIDIA A100-SXM4-80GB", AMPERE, 108, 1.41, 312, 85_100_068_864, 40 * MIB, 2039, 300)
_H100 = Gpu("NVIDIA H100 80GB HBM3", HOPPER, 132, 1.98, 989, 84_929_347_584, 50 * MIB, 3352, 450)
GPUS = {
    "t4": Gpu("Tesla T4", TURING, 40, 1.59, 65, 15 * GIB, 4 * MIB, 320, 16),
    "rtx4060": Gpu("NVIDIA GeForce RTX 4060", ADA, 24, 2.46, 30, 8 * GIB, 24 * MIB, 272, 16),
    "rtx4090": Gpu("NVIDIA GeForce RTX 4090", ADA, 128, 2.52, 165, 24 * GIB, 72 * MIB, 1008, 32),
    "a100-40gb": _A100._replace(kind="NVIDIA A100-SXM4-40GB", memory=42_298_834_944, bandwidth=1555),
    "a100": _A100,
    "h100": _H100,
    "h200": _H100._replace(kind="NVIDIA H200", memory=140 * GIB, bandwidth=4800),
    "b200": Gpu("NVIDIA B200", BLACKWELL, 148, 1.965, 2250, 178 * GIB, 126 * MIB, 7700, 900),
}


class _AbsentDevice(NamedTuple):
    platform: str
    device_kind: str
    compute_capability: str
    core_count: int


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
        require(
            count <= GPUS_IN_A_HOST or count % GPUS_IN_A_HOST == 0,
            f"A --target of over {GPUS_IN_A_HOST} GPUs must be whole hosts of {GPUS_IN_A_HOST}.",
        )
        return cls(GPUS[found[1]], count)

    @property
    def usable_memory(self) -> int:
        given = os.environ.get("XLA_CLIENT_MEM_FRACTION")
        given = given or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
        return int(self.gpu.memory * float(given or USUAL_MEMORY_FRACTION))

    def devices(self) -> list[Any]:
        require(
            installed_cuda(),
            "--target needs XLA's GPU compiler, though no GPU. Install jaxlm's `gpu` extra.",
        )
        from jax.experimental import topologies

        per_host = min(self.count, GPUS_IN_A_HOST)
        topology = f"1x{self.count // per_host}x{per_host}"
        try:
            return topologies.get_topology_desc(
                platform="cuda", target_config=self._described(), topology=topology
            ).devices
        except RuntimeError as error:
            reason = first_line(error)
            raise UserError(f"This JAX cannot compile for an absent GPU: {reason}") from error

    def standing_in(self) -> contextlib.AbstractContextManager:
        """Kernels ask the default device for their architecture, and would take a CPU for an H100."""
        major, minor = self.gpu.core.capability
        device = _AbsentDevice("gpu", self.gpu.kind, f"{major}.{minor}", self.gpu.cores)
        return mock.patch("jax.extend.backend.get_default_device", lambda: device)

    def _described(self) -> str:
        """As the text of XLA's GpuTargetConfigProto."""
        gpu, core = self.gpu, self.gpu.core
        major, minor = core.capability
        # From Hopper on, kernels use instructions of that very architecture, as in sm_90a.
        features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
        return f"""
            platform_name: "CUDA"
            device_description_str: "{gpu.kind}"
            dnn_version_info {{ major: 9 }}
            runtime_version {{ major: {installed_cuda()} }}
            gpu_device_info {{
                cuda_compute_capability {{
                    major: {major} minor: {minor} feature_extension: {features}
                }}
                core_count: {gpu.cores}
                fpus_per_core: {core.units}
                clock_rate_ghz: {gpu.ghz}
                threads_per_warp: 32
                threads_per_block_limit: 1024
                threads_per_core_limit: {core.threads}
                registers_per_core_limit: 65536
                registers_per_block_limit: 65536
                shared_memory_per_block: 49152
                shared_memory_per_block_optin: {core.shared_for_a_block}
                shared_memory_per_core: {core.shared_memory}
                l2_cache_size: {gpu.l2_cache}
                block_dim_limit_x: 2147483647
                block_dim_limit_y: 65535
                block_dim_limit_z: 65535
                memory_bandwidth: {gpu.bandwidth * 10**9}
                device_memory_size: {gpu.memory}
            }}"""


def stay_on_the_cpu() -> None:
    """Keeps JAX from starting any GPU that is here. Call it before JAX uses a device."""
    jax.config.update("jax_platforms", "cpu")
