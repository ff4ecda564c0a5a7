"""The C++ kernels, against float64 and against JAX's own forms. test_scan.py has the scan's float64 loop."""

import functools
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm.ops import few_rows, mingru_scan
from tests.helpers import relative_error

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("is_table", [False, True])
@pytest.mark.parametrize("count", [2, 7, 16])
def test_a_few_rows_times_a_matrix(count, is_table):
    rows, kernel = normal(count, 389), normal(389, 1013)  # these sizes leave a rest in every loop
    matrix = kernel.T if is_table else kernel
    product = jax.jit(functools.partial(few_rows.product, is_table=is_table))
    assert "jaxlm_product" in product.lower(rows, matrix).as_text()
    expected = rows.astype(np.float64) @ kernel
    assert relative_error(product(rows, matrix), expected) < 1e-6
    assert relative_error(jax.grad(lambda x: product(x, matrix).sum())(rows)[0], kernel.sum(1, np.float64)) < 1e-5


def test_rows_of_another_width_are_refused():
    with pytest.raises(TypeError, match="Cannot multiply"):
        few_rows.product(normal(4, 500), normal(512, 512))


SHARDED = """
import jax, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxlm.ops import mingru_scan

x, rows = np.random.default_rng(0).normal(size=(2, 16, 3)).astype("float32"), PartitionSpec("d")
gradient = jax.grad(lambda x: mingru_scan(x, x, x[:, 0]).sum())
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("d",), (kind,))
    for function in (gradient, jax.shard_map(gradient, mesh=mesh, in_specs=rows, out_specs=rows)):
        got = jax.jit(function)(jax.device_put(x, NamedSharding(mesh, rows)))
        np.testing.assert_allclose(got, gradient(x), atol=1e-5)
        assert not got.sharding.is_fully_replicated
"""


def test_the_scan_keeps_sharded_rows_on_their_devices():
    subprocess.run([sys.executable, "-c", SHARDED], env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, check=True)


def test_the_scan_is_exact_at_the_ends_of_its_gates():
    logits = np.broadcast_to(np.float32([-1e4, -np.inf, 1e4, np.inf, np.nan] * 8), (1, 20, 40))
    candidate, h0 = np.abs(normal(1, 20, 40)), normal(1, 40)
    scan = jax.jit(mingru_scan)
    assert "jaxlm_scan" in scan.lower(logits, candidate, h0).as_text()
    expected = np.select([logits < 0, logits > 0], [h0[:, None], candidate + 0.5], np.nan)
    np.testing.assert_array_equal(scan(logits, candidate, h0), expected)


def test_the_scan_keeps_the_digits_of_small_gates():
    logits = np.tile(np.linspace(-80, 20, 2000, dtype=np.float32), (1, 16, 1))
    first = mingru_scan(logits, np.full_like(logits, 0.5))[0, 0]
    np.testing.assert_allclose(first, 1 / (1 + np.exp(-logits[0, 0].astype(np.float64))), rtol=4e-7)


def test_the_scan_can_be_mapped_and_differentiated_twice():
    def curvature(impl, x):
        slope = jax.grad(lambda x: jnp.square(mingru_scan(x, 2 * x, impl=impl)).sum())
        return jax.grad(lambda x: jnp.square(slope(x)).sum())(x)

    x = normal(2, 1, 17, 3)
    got, expected = (jax.jit(jax.vmap(functools.partial(curvature, impl)))(x) for impl in ("auto", "sequential"))
    assert relative_error(got, np.asarray(expected)) < 1e-5


@pytest.mark.parametrize(("compiler", "message"), [("no-such-compiler", "is not installed"), ("false", "not be built")])
def test_the_scan_runs_without_its_kernel(compiler, message):
    code = "import numpy as np, jaxlm.ops; print(jaxlm.ops.mingru_scan(*np.zeros((2, 1, 32, 1)))[0, 1, 0])"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"CXX": compiler}, capture_output=True, text=True
    )
    assert done.stdout == "0.375\n" and message in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [4, 8])
def test_narrower_instructions_are_right_too(lanes):
    tests = [__file__, "tests/ops/test_scan.py", "tests/training/test_quantized.py"]
    command = [sys.executable, "-m", "pytest", *tests, "-k", "a_few_rows or its_gates or small_gates or auto"]
    done = subprocess.run(
        command, env=os.environ | {"CXX": f"c++ -DMOST_LANES={lanes}"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
