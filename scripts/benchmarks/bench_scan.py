"""Checks and times `mingru_scan`, forward and backward, in every implementation that this machine's device has.

It needs only JAX. With PyTorch, the peer is the paper's log-space scan; without it, the associative scan.
On a CPU with a C compiler, the loop in scan_peer.c is a second peer. Every side makes its results anew in each call.
Bandwidth counts the least that the two passes must move, nine arrays, against a plain addition on the same device.
"""

import ctypes
import functools
import importlib.util
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import benchmarking
import jax
import jax.numpy as jnp
import numpy as np
from benchmarking import Comparison, check, in_turn

from jaxlm.ops import kernels, mingru_scan
from jaxlm.util import process

SHAPES = ["4,1024,768", "16,512,384", "1,12288,256", "8,4096,256"]
TOLERANCE = {"float32": 2e-6, "bfloat16": 1e-2}  # relative L2 against float64
CHECKED_CHANNELS = 8
C_LOOP = "a loop in C"


@functools.partial(jax.jit, static_argnums=0)
def forward_and_backward(impl: str, gate_logits: jax.Array, candidate: jax.Array, h_grad: jax.Array) -> tuple:
    h, pull_back = jax.vjp(functools.partial(mingru_scan, impl=impl), gate_logits, candidate)
    return h, *pull_back(h_grad)


@functools.partial(jax.jit, static_argnums=0)
def inside_a_loss(impl: str, gate_logits: jax.Array, candidate: jax.Array, h_grad: jax.Array) -> tuple:
    """The loss in place of h, which is then scratch memory."""

    def loss(*inputs: jax.Array) -> jax.Array:
        return (mingru_scan(*inputs, impl=impl) * h_grad).sum()

    value, grads = jax.value_and_grad(loss, (0, 1))(gate_logits, candidate)
    return value, *grads


def exact(*arrays: np.ndarray) -> list[np.ndarray]:
    """The same three results from a float64 loop."""
    logits, candidate, d = (x.astype(np.float64).swapaxes(0, 1) for x in arrays)
    z, s = 1 / (1 + np.exp(-logits)), 1 / (1 + np.exp(-candidate))
    g, h = np.where(candidate >= 0, candidate + 0.5, s), np.zeros((len(z) + 1, *z.shape[1:]))
    for t in range(len(z)):
        h[t + 1] = (1 - z[t]) * h[t] + z[t] * g[t]
    for t in reversed(range(len(z) - 1)):
        d[t] += (1 - z[t + 1]) * d[t + 1]
    results = h[1:], d * (g - h[:-1]) * z * (1 - z), d * z * np.where(candidate >= 0, 1, s * (1 - s))
    return [x.swapaxes(0, 1) for x in results]


def corner(x: Any) -> np.ndarray:
    """The last row's last channels. Channels do not interact, and a loop over all of them would take minutes."""
    return np.asarray(x[-1:, :, -CHECKED_CHANNELS:], np.float64)


def error(results: Any, expected: list[np.ndarray]) -> float:
    pairs = [(corner(x), y) for x, y in zip(results, expected) if x.ndim]
    return max(float(np.linalg.norm(x - y) / np.linalg.norm(y)) for x, y in pairs)


def torch_peer(arrays: list[jax.Array]) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """The peer in float32, to be timed; and in float64 on a corner, where it is accurate enough to be checked."""
    import torch
    from torch_peers import log_space_scan

    def run(gate_logits: Any, candidate: Any, h_grad: Any) -> tuple:
        h = log_space_scan(gate_logits, candidate)
        grads = torch.autograd.grad(h, (gate_logits, candidate), h_grad)
        if h.is_cuda:
            torch.cuda.synchronize()
        return h.detach(), *grads

    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    timed = [torch.tensor(np.asarray(x, np.float32), device=device, requires_grad=True) for x in arrays]
    checked = [torch.tensor(corner(x), requires_grad=True) for x in arrays]
    return lambda: run(*timed), lambda: [x.numpy() for x in run(*checked)]


@functools.cache
def compiled_loop() -> Any:
    source = Path(__file__).with_name("scan_peer.c")
    with tempfile.TemporaryDirectory() as folder:
        # Linked without -ffast-math, which would make the whole process flush denormal numbers.
        flags = ["-O3", "-march=native", "-ffast-math", "-fopenmp", "-fPIC"]
        subprocess.run(["cc", "-c", *flags, source, "-o", "peer.o"], cwd=folder, check=True)
        subprocess.run(["cc", "-shared", "-fopenmp", "peer.o", "-o", "peer.so", "-lm"], cwd=folder, check=True)
        return ctypes.CDLL(f"{folder}/peer.so").both_ways


def c_peer(*arrays: np.ndarray) -> list[np.ndarray]:
    results = [np.empty_like(x) for x in arrays]
    pointers = (ctypes.c_void_p(x.ctypes.data) for x in (*arrays, *results))
    compiled_loop()(*map(ctypes.c_long, arrays[0].shape), *pointers)
    return results


def has_torch() -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return jax.default_backend() == "cpu" or torch.cuda.is_available()


def bandwidth() -> float:
    """Bytes a second, read and written, on an array far larger than any cache."""
    held, add = [jnp.ones(2**27)], jax.jit(lambda x: x + 1, donate_argnums=0)
    seconds = in_turn({"add": lambda: held.append(add(held.pop()).block_until_ready())}, 10)["add"]
    return 2 * held[0].nbytes / statistics.median(seconds[1:])


def main() -> None:
    flags = benchmarking.parser(__doc__, rounds=5)
    flags.add_argument("--shapes", nargs="+", default=SHAPES, metavar="B,T,W")
    flags.add_argument("--dtype", choices=TOLERANCE, help="[float32 on a CPU, bfloat16 elsewhere]")
    flags.add_argument("--impls", nargs="+", help="[all that this device has]")
    flags.add_argument("--tuned", action="store_true", help="Tune the allocator, for all sides, as `train` does.")
    flags.add_argument("--loss", action="store_true", help="Ours also computes a loss. The peers' work is as before.")
    args = flags.parse_args()
    if args.tuned:
        process.reuse_freed_memory()
    on_cpu = jax.default_backend() == "cpu"
    dtype, calls = args.dtype or ("float32" if on_cpu else "bfloat16"), 1 if on_cpu else 20
    fused = [name for name, kernel in kernels.TABLE["scan"].items() if kernel.tried_on == kernels.platform()]
    impls, peak = args.impls or ["auto", "sequential", "associative", *fused], bandwidth()
    print(f"{jax.devices()[0].device_kind}, {dtype}, measured bandwidth {peak / 1e9:,.1f} GB/s")
    results, peer = benchmarking.Results(args), "log-space PyTorch" if has_torch() else "associative"

    for shape in ([int(size) for size in text.split(",")] for text in args.shapes):
        arrays = [jax.random.normal(jax.random.key(i), shape, dtype) for i in range(3)]
        expected, sides = exact(*map(corner, arrays)), dict[str, Callable[[], Any]]()
        for impl in dict.fromkeys([*impls, *[peer] * (peer == "associative")]):
            sides[impl] = functools.partial(inside_a_loss if args.loss else forward_and_backward, impl, *arrays)
            found = error(sides[impl](), expected)
            check(found < TOLERANCE[dtype], f"{impl} at {shape} is off by {found:.1e}")
        if peer not in sides:
            sides[peer], in_float64 = torch_peer(arrays)
            check(error(in_float64(), expected) < 1e-6, "the peer computes something else")
        if on_cpu and dtype == "float32" and shutil.which("cc"):
            sides[C_LOOP] = functools.partial(c_peer, *map(np.asarray, arrays))
            check(error(sides[C_LOOP](), expected) < TOLERANCE[dtype], "the loop in C computes something else")

        def repeated(side: Callable[[], Any]) -> Any:  # a launch takes as long as a fast kernel
            return jax.block_until_ready([side() for _ in range(calls)])

        seconds = in_turn({name: functools.partial(repeated, side) for name, side in sides.items()}, args.rounds + 1)
        milliseconds = {name: [1000 * x / calls for x in times[1:]] for name, times in seconds.items()}
        for impl in impls:
            share = 9 * arrays[0].nbytes / (statistics.median(milliseconds[impl]) / 1000) / peak
            for other in (name for name in (peer, C_LOOP) if name in sides):
                times = milliseconds[impl], milliseconds[other]
                results.add(Comparison(f"{shape} {impl}", other, *times, "ms", f"{share:.0%} of bandwidth"))


if __name__ == "__main__":
    main()
