"""The first-order recurrence h[t] = a[t] * h[t-1] + b[t], and minGRU on top of it.

The scan runs on (a, b) directly. The log-space form of the minGRU paper is about a hundred times less accurate in
float32 at lengths over 1,000.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlm.ops import kernels, native
from jaxlm.ops.kernels import KernelUnavailable

# Maps a scan's two inputs, element by element, to its coefficients (a, b).
Coefficients = Callable[[Array, Array], tuple[Array, Array]]
# What every kernel is given: those two inputs, h0 in the dtype of the carry, and any resets.
Arrays = tuple[Array, Array, Array, Array | None]


def linear_scan(
    a: ArrayLike, b: ArrayLike, h0: ArrayLike | None = None, *, reset: ArrayLike | None = None, impl: str = "auto"
) -> Array:
    """Computes h[t] = a[t] * h[t-1] + b[t] for every t, carrying the state in float32.

    Args:
        a, b: [batch, time, width].
        h0: [batch, width], the state before the first step. Zero by default.
        reset: bool [batch, time], true where a document starts. There h[t] = b[t].
        impl: "associative", "sequential" or "auto" (sequential on a CPU, associative elsewhere).

    Returns:
        h, [batch, time, width], in the dtype of the inputs.
    """
    return _checked_scan(_unchanged, a, b, h0, reset, impl)


def mingru_scan(
    gate_logits: ArrayLike,
    candidate: ArrayLike,
    h0: ArrayLike | None = None,
    *,
    reset: ArrayLike | None = None,
    impl: str = "auto",
) -> Array:
    """Computes h[t] = (1 - z) * h[t-1] + z * g(candidate[t]), where z = sigmoid(gate_logits[t]).

    g(x) is x + 0.5 for x >= 0 and sigmoid(x) below. Shapes and options are those of `linear_scan`. The backward pass
    recomputes the gates, so only the inputs and h stay in memory.

    On a CPU, "auto" is a kernel in C++, if there is a compiler. For `jax.export`, name another `impl`.
    `impl` may also name a fused kernel of `kernels.TABLE`, or be "pallas" for the one that suits this GPU or TPU.
    """
    return _checked_scan(_mingru_gates, gate_logits, candidate, h0, reset, impl)


def _checked_scan(
    coefficients: Coefficients, x: ArrayLike, y: ArrayLike, h0: ArrayLike | None, reset: ArrayLike | None, impl: str
) -> Array:
    x, y = jnp.asarray(x), jnp.asarray(y)
    if x.ndim != 3 or x.shape != y.shape:
        raise ValueError(f"A scan takes two [batch, time, width] arrays of one shape, not {x.shape} and {y.shape}.")
    batch, length, width = x.shape
    dtype = jnp.result_type(x, y, float)
    x, y = x.astype(dtype), y.astype(dtype)
    carry_dtype = jnp.promote_types(dtype, jnp.float32)
    h0 = jnp.zeros((batch, width), carry_dtype) if h0 is None else jnp.asarray(h0, carry_dtype)
    if h0.shape != (batch, width):
        raise ValueError(f"h0 must be [batch, width] = {(batch, width)}, not {h0.shape}.")
    if reset is not None:
        reset = jnp.asarray(reset, bool)
        if reset.shape != (batch, length):
            raise ValueError(f"reset must be [batch, time] = {(batch, length)}, not {reset.shape}.")
    if not y.size:
        return y
    name = f"{'mingru_scan' if coefficients is _mingru_gates else 'linear_scan'} {dtype} {list(x.shape)}"
    return kernels.run("scan", impl, name, x, y, h0, reset, coefficients=coefficients)


def _unchanged(a: Array, b: Array) -> tuple[Array, Array]:
    return a, b


def _mingru_gates(gate_logits: Array, candidate: Array) -> tuple[Array, Array]:
    positive = jnp.where(candidate >= 0, candidate + 0.5, jax.nn.sigmoid(candidate))
    # sigmoid(-x) keeps the digits that 1 - sigmoid(x) would cancel.
    return jax.nn.sigmoid(-gate_logits), jax.nn.sigmoid(gate_logits) * positive


def _sequential(a: Array, b: Array, h0: Array, reverse: bool) -> Array:
    """One step at a time. Slicing in place is faster on a CPU than `lax.scan`, which must transpose to time-major."""
    length = a.shape[1]

    def step(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        h, out = carry  # out holds b where h is still to be written
        t = length - 1 - i if reverse else i
        a_t, b_t = (lax.dynamic_index_in_dim(x, t, 1, False, allow_negative_indices=False) for x in (a, out))
        h = a_t * h + b_t
        return h, lax.dynamic_update_index_in_dim(out, h, t, 1, allow_negative_indices=False)

    return lax.fori_loop(0, length, step, (h0, b))[1]


def _associative(a: Array, b: Array, h0: Array, reverse: bool) -> Array:
    """In log(time) rounds, by composing the steps' affine maps."""
    first = -1 if reverse else 0
    return lax.associative_scan(kernels.compose, (a, b.at[:, first].add(a[:, first] * h0)), reverse=reverse, axis=1)[1]


def _auto(a: Array, b: Array, h0: Array, reverse: bool) -> Array:
    on_cpu, elsewhere = (functools.partial(form, reverse=reverse) for form in (_sequential, _associative))
    return lax.platform_dependent(a, b, h0, cpu=on_cpu, default=elsewhere)


IMPLEMENTATIONS = {"auto": _auto, "associative": _associative, "sequential": _sequential}


def unfused(form: str, arrays: Arrays, *, coefficients: Coefficients) -> Array:
    """By one of `IMPLEMENTATIONS`, which run on any device, or by the CPU's compiled kernel."""
    recur, length, dtype = IMPLEMENTATIONS[form], arrays[0].shape[1], arrays[2].dtype

    def prepared(reset: Array | None, x: Array, y: Array) -> tuple[Array, Array]:
        a, b = coefficients(x.astype(dtype), y.astype(dtype))
        return (a if reset is None else jnp.where(reset[..., None], 0, a)), b

    def states(x: Array, y: Array, h0: Array, reset: Array | None) -> Array:
        return recur(*prepared(reset, x, y), h0, False)

    def gradients(x: Array, y: Array, h0: Array, reset: Array | None, h: Array, h_grad: Array) -> tuple:
        """Of x, y and h0. The gradient obeys the same recurrence, reversed: d[t] = a[t+1] * d[t+1] + h_grad[t]."""
        (a, _), pull_back = jax.vjp(functools.partial(prepared, reset), x, y)
        a_next = jnp.pad(a[:, 1:], ((0, 0), (0, 1), (0, 0)))
        d = recur(a_next, h_grad.astype(dtype), jnp.zeros_like(h0), True)
        h_previous = jnp.concatenate([h0[:, None], h[:, :-1]], axis=1)
        return *pull_back((d * h_previous, d)), a[:, 0] * d[:, 0]

    suits = form == "auto" and coefficients is _mingru_gates and dtype == jnp.float32
    # Decoding's few tokens fuse better without the compiled kernel.
    if suits and length >= kernels.FEW_TOKENS and native.is_available("scan"):
        states = native.in_place_of(states, native.scan_forward)
        gradients = native.in_place_of(gradients, native.scan_backward)

    @jax.custom_gradient
    def scan(x: Array, y: Array, h0: Array, reset: Array | None) -> tuple[Array, Callable]:
        def backward(h_grad: Array) -> tuple:
            # Without the barrier, XLA keeps the forward pass's gates after all.
            same_x, same_y, h_grad = lax.optimization_barrier((x, y, h_grad))
            return *gradients(same_x, same_y, h0, reset, h, h_grad), None

        h = states(x, y, h0, reset)
        return h.astype(x.dtype), backward

    return scan(*arrays)


def fused(back_end: str | None, interpret: bool, arrays: Arrays, *, coefficients: Coefficients) -> Array:
    """By a Pallas kernel: that of the back end, or else the one that suits this device."""
    x, _, h0, _ = arrays
    back_end = back_end or kernels.platform()
    if back_end not in ("mosaic", "gpu", "tpu"):
        raise KernelUnavailable("The Pallas scan needs a GPU or a TPU.")
    if coefficients is not _mingru_gates:
        raise KernelUnavailable("The Pallas scans have minGRU's gates built in. Use mingru_scan.")
    if h0.dtype != jnp.float32:
        raise KernelUnavailable(f"The Pallas scan carries float32, which is too little for {x.dtype} inputs.")
    if not interpret:
        _require_device(back_end)
    from jaxlm.ops.scan_kernels import fused_mingru  # Pallas is slow to import

    return fused_mingru(back_end, interpret, *arrays)


def _require_device(back_end: str) -> None:
    if back_end == "mosaic":
        # Before 0.12, JAX emits Hopper's instructions for any GPU, and LLVM then ends the process.
        oldest = (7, 5) if jax.__version_info__ >= (0, 12) else (9, 0)
        kernels.require_gpu("The Mosaic GPU scan", oldest)
    elif back_end == "gpu":
        kernels.require_gpu("The Triton scan", (8, 0))
    elif kernels.platform() != "tpu":
        raise KernelUnavailable("That Pallas scan needs a TPU.")
