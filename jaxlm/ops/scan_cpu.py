"""minGRU's scan as "auto" runs it on a CPU: two loops over time, with few passes over whole arrays around them.

The exponentials stay outside the loops, where every core works on them. The two gates are kept as one number, which
saves one of three exponentials and a whole array of scratch memory. A plain process pays dearly for that memory, since
the allocator hands a block of over 32 MB back to the system after every call.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax


def forward(gate_logits: Array, candidate: Array, h0: Array, reset: Array | None) -> Array:
    """h, in the dtype of h0."""
    gates = _packed(gate_logits.astype(h0.dtype))

    def step(t: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        h, out = carry  # out holds g(candidate) where h is still to be written
        h = _keep(gates, reset, t) * h + _unpacked(_at(gates, t))[1] * _at(out, t)
        return h, _written(out, h, t)

    return lax.fori_loop(0, gates.shape[1], step, (h0, made_positive(candidate.astype(h0.dtype))))[1]


def backward(
    gate_logits: Array, candidate: Array, h0: Array, reset: Array | None, h: Array, h_grad: Array
) -> tuple[Array, Array, Array]:
    """The gradients of the first three."""
    length = h.shape[1]
    gates = _packed(gate_logits.astype(h.dtype))

    def step(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        d, out = carry
        t = length - 1 - i
        d = _keep(gates, reset, jnp.minimum(t + 1, length - 1)) * d + _at(h_grad, t).astype(h.dtype)
        return d, _written(out, d, t)

    first, d = lax.fori_loop(0, length, step, (jnp.zeros_like(h0), lax.empty(h.shape, h.dtype)))
    # Unlike a concatenation, a pad fuses with what follows.
    previous = jnp.where(jnp.arange(length)[:, None] == 0, h0[:, None], jnp.pad(h[:, :-1], ((0, 0), (1, 0), (0, 0))))
    if reset is not None:
        previous = jnp.where(reset[..., None], 0, previous)
    keep, take = _unpacked(gates)
    positive = made_positive(candidate.astype(h.dtype))
    logits_grad = d * take * keep * (positive - previous)
    candidate_grad = d * take * jnp.where(candidate >= 0, 1, positive * (1 - positive))
    h0_grad = _keep(gates, reset, 0) * first
    return logits_grad.astype(gate_logits.dtype), candidate_grad.astype(candidate.dtype), h0_grad


def made_positive(candidate: Array) -> Array:
    """The paper's g."""
    return jnp.where(candidate >= 0, candidate + 0.5, jax.nn.sigmoid(candidate))


def _packed(gate_logits: Array) -> Array:
    """The smaller of z and 1 - z, whose digits the larger lacks, with the logit's sign to say which it is."""
    return jnp.copysign(jax.nn.sigmoid(-jnp.abs(gate_logits)), gate_logits)


def _unpacked(gates: Array) -> tuple[Array, Array]:
    """(1 - z, z)."""
    smaller, is_z = jnp.abs(gates), jnp.signbit(gates)
    return jnp.where(is_z, 1 - smaller, smaller), jnp.where(is_z, smaller, 1 - smaller)


def _keep(gates: Array, reset: Array | None, t: Array | int) -> Array:
    """[batch, width]: the share of the state that step t keeps."""
    keep, _ = _unpacked(_at(gates, t))
    return keep if reset is None else jnp.where(_at(reset, t)[:, None], 0, keep)


def _at(x: Array, t: Array | int) -> Array:
    return lax.dynamic_index_in_dim(x, t, 1, keepdims=False, allow_negative_indices=False)


def _written(out: Array, value: Array, t: Array) -> Array:
    return lax.dynamic_update_index_in_dim(out, value, t, 1, allow_negative_indices=False)
