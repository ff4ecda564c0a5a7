"""A weight says what it is. Precision, decay, Muon, sharding, LoRA and resizing read only that."""

import enum
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

Axes = tuple[str, ...]  # a name for each: "vocab", "width", "in", "out", "rank", ...
_SHARED_DRAWS = (2**17, 2**21)


class Role(enum.StrEnum):
    EMBEDDING = "embedding"  # a table whose rows are looked up
    MATRIX = "matrix"  # a projection inside the model
    HEAD = "head"
    ROUTER = "router"
    ADAPTER = "adapter"
    FILTER = "filter"  # any other array that weighs its input, such as a convolution's taps
    VECTOR = "vector"  # biases and norms' scales

    @property
    def is_cast(self) -> bool:
        """Whether it takes the compute dtype.

        A table's gradient is a sum over a token's every use, which bfloat16 cannot hold. A
        router's rounding changes its choices.
        """
        return self in (Role.MATRIX, Role.HEAD, Role.ADAPTER)

    @property
    def may_be_held_cast(self) -> bool:
        """Whether it may be stored in the compute dtype while it is frozen."""
        return self in (Role.MATRIX, Role.HEAD, Role.EMBEDDING)

    @property
    def is_decayed(self) -> bool:
        return self is not Role.VECTOR

    @property
    def takes_muon(self) -> bool:
        return self is Role.MATRIX

    @property
    def takes_adapter(self) -> bool:
        return self in (Role.MATRIX, Role.ROUTER)


class Kind(NamedTuple):
    role: Role
    axes: Axes


def weight(value: Array, role: Role, axes: Axes) -> nnx.Param:
    if len(axes) != value.ndim:
        raise ValueError(f"A weight of shape {value.shape} needs {value.ndim} axes, not {axes}.")
    return nnx.Param(value, kind=Kind(Role(role), tuple(axes)))


def initial_std(fan_in: int) -> float:
    """That of PyTorch's `Linear`."""
    return (3 * fan_in) ** -0.5


def normal(rngs: nnx.Rngs, std: float, *shape: int, role: Role | None = None, axes: Axes = ()) -> nnx.Param:
    """A weight drawn from a normal distribution. Without a role, `guessed_kind` gives it one."""
    value = _drawn(rngs.params(), std, shape) if std else jnp.zeros(shape)
    return nnx.Param(value) if role is None else weight(value, role, axes)


def _drawn(key: Array, std: float, shape: tuple[int, ...]) -> Array:
    """Outside jit, shapes share a few compilations, as a longer draw begins like a shorter."""
    count = math.prod(shape)
    if isinstance(key, jax.core.Tracer) or count > _SHARED_DRAWS[-1]:
        return std * jax.random.normal(key, shape)
    size = next(size for size in _SHARED_DRAWS if size >= count)
    numbers = np.asarray(jax.random.normal(key, (size,)))
    return jax.device_put(numbers.dtype.type(std) * numbers[:count].reshape(shape))


def kind_of(name: str, variable: Any) -> Kind:
    """What a weight has declared. Being in `lm_head` or `router` gives it that role unasked."""
    kind = variable.get_metadata().get("kind")
    if kind is None:
        return guessed_kind(name, variable.ndim)
    return _in_its_place(name, kind)


def guessed_kind(name: str, ndim: int) -> Kind:
    """By Flax's naming, for a weight that declares nothing, as in a stock `nnx` layer."""
    if name.endswith(".kernel") and ndim >= 2:
        kind = Kind(Role.MATRIX, ("",) * (ndim - 2) + ("in", "out"))
    elif ndim < 2 or "bias" in name:
        kind = Kind(Role.VECTOR, ("",) * ndim)
    elif name.endswith(".embedding") and ndim == 2:
        kind = Kind(Role.EMBEDDING, ("vocab", "width"))
    else:
        kind = Kind(Role.FILTER, ("",) * ndim)
    return _in_its_place(name, kind)


def _in_its_place(name: str, kind: Kind) -> Kind:
    owner = name.partition(".")[0]
    if owner == "lm_head" and kind.axes:
        role = Role.HEAD if kind.role is Role.MATRIX else kind.role
        return Kind(role, (*kind.axes[:-1], "vocab"))
    if owner == "router" and kind.role is Role.MATRIX:
        return kind._replace(role=Role.ROUTER)
    return kind
