"""What the operations that have a choice of kernel share."""

from jax import Array


class KernelUnavailable(ValueError):
    """The kernel that was asked for by name cannot run here. Only "auto" ever falls back."""


def compose(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
    """Two steps of a scan, h -> a * h + b, as one."""
    return later[0] * earlier[0], later[0] * earlier[1] + later[1]
