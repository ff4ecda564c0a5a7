"""The chunked delta rule as two Pallas kernels for a GPU, by Triton.

A program takes one head of one row through its chunks, with the memory in registers. So a chunk's
[size, size] matrices never reach main memory, but for its inverse. That and the memory at each
chunk's start are kept for the backward kernel, which differentiates one chunk at a time.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxlm.ops import kernels
from jaxlm.ops.delta.chunks import CHUNK, Arrays, decays, grid, in_chunks, overlaps, plain_product, product
from jaxlm.ops.padding import padded

NARROWEST, WIDEST = 16, 128  # channels of a head: Triton's least product, and what registers hold
Product = Callable[[Array, Array], Array]


def fused(interpret: bool, arrays: Arrays) -> tuple[Array, Array]:
    """With several devices, it must be called inside `jax.shard_map`."""
    queries, keys, values, log_decay, strength, state, reset = arrays
    length, key_dim, value_dim = keys.shape[2], keys.shape[3], values.shape[3]
    if not interpret:
        kernels.require_gpu("The delta rule's kernel", (8, 0))
        if values.dtype != jnp.bfloat16 or max(key_dim, value_dim) > WIDEST:
            raise kernels.KernelUnavailable(
                f"The delta rule's kernel needs bfloat16, and heads of at most {WIDEST} channels."
            )
    key_width, value_width = (max(pl.next_power_of_2(x), NARROWEST) for x in (key_dim, value_dim))
    queries, keys = (in_chunks(padded(x, {3: key_width}), CHUNK) for x in (queries, keys))
    values = in_chunks(padded(values, {3: value_width}), CHUNK)
    starts = jnp.broadcast_to(reset[:, None], strength.shape).astype(jnp.int32)
    log_left, documents = (jnp.cumsum(in_chunks(x, CHUNK), -1) for x in (log_decay, starts))
    inputs = queries, keys, values, log_left, in_chunks(strength, CHUNK)
    outputs, state = _rule(interpret, inputs, documents, padded(state, {2: key_width, 3: value_width}))
    outputs = lax.collapse(outputs, 2, 4)
    return outputs[:, :, :length, :value_dim], state[:, :, :key_dim, :value_dim]


def _system(times: Product, documents: Array, chunk: Sequence[Array]) -> Array:
    _, keys, _, log_left, strength = chunk
    return overlaps(times(keys, keys.T), strength, decays(log_left, documents).between)


def _inverse(lower: Array) -> Array:
    """Of I + lower. Each round joins the inverses of neighbouring blocks on the diagonal."""
    row, column = grid(CHUNK)
    apart = row ^ column  # its highest bit is the size of the smallest blocks that part the two
    inverse = jnp.where(apart == 0, 1.0, jnp.where(apart == 1, -lower, 0))
    size = 2
    while size < CHUNK:
        corners = jnp.where((apart >= size) & (apart < 2 * size), lower, 0)
        inverse -= inverse @ corners @ inverse
        size *= 2
    return inverse


def _advance(
    times: Product, documents: Array, chunk: Sequence[Array], inverse: Array, memory: Array
) -> tuple[Array, Array]:
    """A chunk's outputs [size, value_dim], and the memory after it."""
    queries, keys, values, log_left, strength = chunk
    left = decays(log_left, documents)
    errors = values - left.from_start[:, None] * times(keys, memory)
    corrections = times(inverse, strength[:, None] * errors)
    outputs = left.from_start[:, None] * times(queries, memory)
    outputs += times(left.between * times(queries, keys.T), corrections)
    memory = left.whole[:, None] * memory + times(keys.T, left.to_end[:, None] * corrections)
    return outputs, memory


def _forward_kernel(inputs: Any, documents: Any, start: Any, outputs: Any, end: Any, *kept: Any) -> None:
    times = functools.partial(plain_product, outputs.dtype)

    def step(number: Array, memory: Array) -> Array:
        chunk = [ref[number] for ref in inputs]
        inverse = _inverse(_system(times, documents[number], chunk))
        for ref, value in zip(kept, (inverse, memory)):
            ref[number] = value.astype(ref.dtype)
        found, memory = _advance(times, documents[number], chunk, inverse, memory)
        outputs[number] = found.astype(outputs.dtype)
        return memory

    end[...] = lax.fori_loop(0, outputs.shape[0], step, start[...])


def _backward_kernel(saved: Any, outputs_grad: Any, end_grad: Any, inputs_grad: Any, start_grad: Any) -> None:
    inputs, documents, inverses, memories = saved
    times = functools.partial(product, outputs_grad.dtype)
    plain_times = functools.partial(plain_product, outputs_grad.dtype)

    def step(done: Array, memory_grad: Array) -> Array:
        number = documents.shape[0] - 1 - done
        chunk = [ref[number].astype(jnp.float32) for ref in inputs]
        inverse, memory = (ref[number].astype(jnp.float32) for ref in (inverses, memories))

        advance = functools.partial(_advance, times, documents[number])
        _, through_advance = jax.vjp(advance, chunk, inverse, memory)
        results_grad = outputs_grad[number].astype(jnp.float32), memory_grad
        direct, inverse_grad, memory_grad = through_advance(results_grad)

        lower_grad = -plain_times(inverse.T, plain_times(inverse_grad, inverse.T))
        _, through_system = jax.vjp(functools.partial(_system, times, documents[number]), chunk)
        (indirect,) = through_system(lower_grad)
        for ref, first, second in zip(inputs_grad, direct, indirect):
            ref[number] = (first + second).astype(ref.dtype)
        return memory_grad

    start_grad[...] = lax.fori_loop(0, documents.shape[0], step, end_grad[...])


def _launch(interpret: bool, kernel: Callable[..., None], results: tuple, *arrays: Any) -> tuple:
    """One program for each row and head, which are the first two axes of every array."""
    from jax.experimental.pallas import triton

    def block(x: Any) -> pl.BlockSpec:
        rest = x.shape[2:]
        return pl.BlockSpec((None, None, *rest), lambda row, head: (row, head) + (0,) * len(rest))

    return pl.pallas_call(
        kernel,
        out_shape=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), results),
        grid=arrays[-1].shape[:2],
        in_specs=jax.tree.map(block, arrays),
        out_specs=jax.tree.map(block, results),
        compiler_params=triton.CompilerParams(num_warps=8, num_stages=1),
        interpret=interpret,
    )(*arrays)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rule(interpret: bool, inputs: tuple, documents: Array, state: Array) -> tuple[Array, Array]:
    return _launch(interpret, _forward_kernel, (inputs[2], state), inputs, documents, state)


def _forward(interpret: bool, inputs: tuple, documents: Array, state: Array) -> tuple:
    values = inputs[2]
    leading = values.shape[:3]  # batch, heads, chunks
    inverses = jax.ShapeDtypeStruct((*leading, CHUNK, CHUNK), values.dtype)
    memories = jax.ShapeDtypeStruct((*leading, *state.shape[2:]), values.dtype)
    results = values, state, inverses, memories
    outputs, state, *kept = _launch(interpret, _forward_kernel, results, inputs, documents, state)
    return (outputs, state), (inputs, documents, *kept)


def _backward(interpret: bool, saved: tuple, grads: tuple[Array, Array]) -> tuple:
    results = saved[0], grads[1]
    inputs_grad, state_grad = _launch(interpret, _backward_kernel, results, saved, *grads)
    return inputs_grad, None, state_grad


_rule.defvjp(_forward, _backward)
