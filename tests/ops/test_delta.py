import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm.ops import gated_delta_rule
from tests.helpers import relative_error

RNG = np.random.default_rng(0)
LENGTH = 150  # two chunks and a part of one
QUERIES, KEYS = RNG.normal(size=(2, 2, 2, LENGTH, 4))
KEYS /= np.linalg.norm(KEYS, axis=-1, keepdims=True)
KEYS[1, :, 70:120] = KEYS[1, :, 70:71]  # equal keys make a chunk's system as ill-conditioned as it gets
VALUES, STATE = RNG.normal(size=(2, 2, LENGTH, 6)), RNG.normal(size=(2, 2, 4, 6))
LOG_DECAY = -RNG.random((2, 2, LENGTH)) * np.array([0.05, 5.0])[:, None]
ARRAYS = QUERIES, KEYS, VALUES, LOG_DECAY, RNG.random((2, 2, LENGTH)) ** 0.2, STATE
RESET = np.zeros((2, LENGTH), bool)
RESET[0, [0, 30, 31, 64, 127]] = True


def loop(queries, keys, values, log_decay, strength, state):
    outputs, state = np.zeros_like(values), state.copy()
    for row, head, t in np.ndindex(log_decay.shape):
        at, memory = (row, head, t), state[row, head]
        memory *= 0 if RESET[row, t] else np.exp(log_decay[at])
        memory += strength[at] * np.outer(keys[at], values[at] - keys[at] @ memory)
        outputs[at] = queries[at] @ memory
    return outputs, state


@pytest.mark.parametrize("impl", ["chunked", "sequential", "pallas_gpu_interpreted"])
def test_values_and_gradients_match_a_float64_loop_across_chunks_and_documents(impl):
    weights = [RNG.normal(size=x.shape) for x in (VALUES, STATE)]

    @jax.jit
    def both_ways(arrays):
        results, pull_back = jax.vjp(functools.partial(gated_delta_rule, reset=RESET, impl=impl), *arrays)
        return results, pull_back(tuple(map(np.float32, weights)))

    results, grads = both_ways(ARRAYS)
    for got, expected in zip(results, loop(*ARRAYS)):
        assert relative_error(got, expected) < 1e-5
    for i, grad in enumerate(grads):
        step = 1e-6 * np.sign(grad).astype(float)
        up, down = (loop(*ARRAYS[:i], ARRAYS[i] + x, *ARRAYS[i + 1 :]) for x in (step, -step))
        slope = sum(((a - b) * weight).sum() for a, b, weight in zip(up, down, weights)) / 2
        assert (np.asarray(grad) * step).sum() == pytest.approx(slope, rel=1e-4)


def test_arrays_that_disagree_are_refused():
    with pytest.raises(ValueError, match="agree in"):
        gated_delta_rule(QUERIES, KEYS, VALUES[:, :, 1:], *ARRAYS[3:])


@pytest.mark.parametrize("impl", ["chunked", "pallas_gpu_interpreted"])
def test_bfloat16_products_stay_near_float32_and_keep_a_float32_memory(impl):
    rounded = [jnp.asarray(x, jnp.bfloat16) for x in ARRAYS[:3]]

    @functools.partial(jax.jit, static_argnums=0)
    def both_ways(impl, arrays):
        results, pull_back = jax.vjp(functools.partial(gated_delta_rule, reset=RESET, impl=impl), *arrays)
        return *results, *pull_back((VALUES.astype(results[0].dtype), np.float32(STATE)))

    found = both_ways(impl, [*rounded, *ARRAYS[3:]])
    assert (found[0].dtype, found[1].dtype) == (jnp.bfloat16, jnp.float32)
    expected = both_ways("sequential", [*map(np.float32, rounded), *ARRAYS[3:]])
    for got, want in zip(found, expected, strict=True):
        assert relative_error(got, np.asarray(want)) < 0.02


TWO_CALLS = """
import jax, numpy as np
from jaxlm.ops import gated_delta_rule

def loss(first, second, gates):
    return sum(gated_delta_rule(x, x, x, -gates, gates)[0].sum() for x in (first, second))

gradient = jax.jit(jax.grad(loss, (0, 1)))
rng = np.random.default_rng(0)
arrays = *np.float32(rng.normal(size=(2, 64, 1, 64, 64)) / 9), np.float32(rng.random((64, 1, 64)))
"""


def test_the_chunked_form_calls_no_lapack():
    names = {}
    exec(TWO_CALLS, names)
    assert "custom_call" not in names["gradient"].lower(*names["arrays"]).as_text()


@pytest.mark.slow
def test_the_gradient_of_two_independent_calls_does_not_hang():
    rounds = "for _ in range(1000): last = jax.block_until_ready(gradient(*arrays))\nprint(np.isfinite(last).all())"
    every_core = "import os; os.sched_setaffinity(0, range(os.cpu_count()))" if sys.platform == "linux" else ""
    command = [sys.executable, "-c", every_core + TWO_CALLS + rounds]
    assert subprocess.check_output(command, text=True, timeout=300).strip() == "True"
