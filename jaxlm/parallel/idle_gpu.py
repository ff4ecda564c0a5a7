"""Says why a machine's GPU is not in use."""

import importlib.metadata
import re
import shutil
import subprocess
from pathlib import Path

import jax

from jaxlm.util.console import log

OLDEST_DRIVERS = {13: 580, 12: 525}  # by CUDA version


def warn_of_idle_gpu() -> None:
    has_gpu = Path("/dev/nvidia0").exists() or shutil.which("nvidia-smi")
    if has_gpu and jax.default_backend() == "cpu":
        log.warning(f"This machine seems to have an NVIDIA GPU, but JAX is using the CPU. {_cause()}")


def installed_cuda() -> int | None:
    """The CUDA version of JAX's plugin, if there is one."""
    for version in OLDEST_DRIVERS:
        if any(importlib.metadata.distributions(name=f"jax-cuda{version}-plugin")):
            return version
    return None


def _cause() -> str:
    cuda, driver = installed_cuda(), _driver_version()
    if cuda is None:
        return "Install jaxlm's `gpu` extra."
    if driver is not None and driver < OLDEST_DRIVERS[cuda]:
        cure = "Update the driver" + (", or install jax[cuda12] instead." if cuda > 12 else ".")
        need = f"CUDA {cuda} needs {OLDEST_DRIVERS[cuda]} or later"
        return f"The driver's version is {driver}, and {need}. {cure}"
    if jax.config.values["jax_platforms"] == "cpu":
        return "JAX_PLATFORMS=cpu tells it to."
    return "Its CUDA plugin did not start. Run with JAX_PLATFORMS=cuda to see why."


def _driver_version() -> int | None:
    if not shutil.which("nvidia-smi"):
        return None
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    found = re.search(r"(\d{3})\.\d", output)
    return None if found is None else int(found[1])
