"""Rotary positions (Su et al., 2021), and the ways to stretch them over a longer context."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlm.ops import kernels
from jaxlm.ops.few_rows import FEW_ROWS


@dataclasses.dataclass(frozen=True)
class Rotary:
    base: float = 10_000.0
    fraction: float = 1.0  # of each head that is rotated
    interleaved: bool = False  # pair neighbouring channels, not those half the rotated width apart
    amplitude: float = 1.0  # multiplies the rotated channels

    def frequencies(self, width: int) -> Array:
        """One for each pair of the `width` channels that are rotated."""
        pairs = width // 2
        return self.base ** (-jnp.arange(pairs) / pairs)

    def __call__(self, x: Array, positions: Array) -> Array:
        """x is [batch, heads, time, head_dim], and positions [batch, time]."""
        frequencies = self.frequencies(int(x.shape[-1] * self.fraction))
        pairs = len(frequencies)
        angles = positions[:, None, :, None] * frequencies  # [batch, 1, time, pairs]
        cos, sin = self.amplitude * jnp.cos(angles), self.amplitude * jnp.sin(angles)
        turns_halves = 2 * pairs == x.shape[-1] and not self.interleaved
        if turns_halves and x.shape[2] > FEW_ROWS and kernels.platform() == "cpu":
            return _turned_by_product(x, cos, sin)
        axis = -1 if self.interleaved else -2  # of a pair's two channels
        # XLA would otherwise fuse these into each use, and compute them again for every head.
        cos, sin = lax.optimization_barrier((cos, jnp.stack([-sin, sin], axis)))
        turning, still = x[..., : 2 * pairs], x[..., 2 * pairs :]
        # Each pair gets an axis. On a CPU, splitting and joining halves is several times slower.
        paired = turning.reshape(*x.shape[:-1], *((pairs, 2) if self.interleaved else (2, pairs)))
        turned = paired * jnp.expand_dims(cos, axis) + jnp.flip(paired, axis) * sin
        return jnp.concatenate([turned.reshape(turning.shape).astype(x.dtype), still], -1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaledRotary(Rotary):
    """Its frequencies are divided by `factor`, for a longer context than the `original_positions`.

    Without those, all are. With them, as in Llama 3, only the slow ones are: fully up to
    `low_turns` in that context, not at all from `high_turns` on, and by a blend in between.
    """

    factor: float = 1.0
    original_positions: int | None = None
    low_turns: float = 1.0
    high_turns: float = 4.0

    def frequencies(self, width: int) -> Array:
        # Rounded as in PyTorch, since a position in the thousands multiplies any difference.
        exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
        plain = 1 / (self.base ** exponents.astype(np.float64)).astype(np.float32)
        kept = self.kept(plain, width)
        return jnp.asarray(kept * plain + (1 - kept) * plain / self.factor, jnp.float32)

    def kept(self, plain: np.ndarray, width: int) -> np.ndarray:
        """The part of each frequency that is not divided."""
        if self.original_positions is None:
            return np.zeros_like(plain)
        turns = self.original_positions * plain / (2 * np.pi)
        return np.clip((turns - self.low_turns) / (self.high_turns - self.low_turns), 0, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Yarn(ScaledRotary):
    """YaRN (Peng et al., 2023). Its blend is linear in a pair's number, not in its turns."""

    truncate: bool = True  # the blend begins and ends on whole pairs

    def kept(self, plain: np.ndarray, width: int) -> np.ndarray:
        def pair_with(turns: float) -> float:
            wavelength = (self.original_positions or 1) / turns
            return width / 2 * math.log(wavelength / (2 * math.pi), self.base)

        first, last = pair_with(self.high_turns), pair_with(self.low_turns)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, width - 1)
        divided = (np.arange(len(plain)) - first) / (last - first or 0.001)
        return 1 - np.clip(divided, 0, 1).astype(np.float32)


def yarn_amplitude(factor: float, weight: float = 1.0) -> float:
    """The paper's fit. It sharpens attention, which more keys would otherwise spread thin."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _turned_by_product(x: Array, cos: Array, sin: Array) -> Array:
    """Swaps each head's halves with a matrix of ones and zeros: the one way a CPU vectorises."""
    width = x.shape[-1]
    cos, sin = jnp.concatenate([cos, cos], -1), jnp.concatenate([-sin, sin], -1)
    cos, sin = lax.optimization_barrier((cos, sin))
    x, cos, sin = (array.swapaxes(1, 2) for array in (x, cos, sin))  # a projection's own layout
    swapped = x.reshape(-1, width) @ np.roll(np.eye(width, dtype=x.dtype), width // 2, 0)
    return (x * cos + swapped.reshape(x.shape) * sin).astype(x.dtype).swapaxes(1, 2)
