"""The checks of check_accelerator.py. Each yields (status, facts) as it finds them."""

import dataclasses
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import benchmarking
import jax
import jax.numpy as jnp
import kill_and_resume
import numpy as np
from bench_scan import bandwidth, has_torch
from flax import nnx
from full_models import offline_settings, random_weights

from jaxlm import ops
from jaxlm.config import freeze, load_config
from jaxlm.data.batch import Piece, collate
from jaxlm.errors import first_line
from jaxlm.models.layers import MinGRUCell
from jaxlm.ops import kernels
from jaxlm.ops.self_check import Trial
from jaxlm.parallel.mesh import Mesh, compute_dtype
from jaxlm.training.compilation import autotune
from jaxlm.training.compilation.program import Program
from jaxlm.training.flops import peak_flops, step_flops
from jaxlm.training.plan import make_plan
from jaxlm.training.step import step_scalars
from jaxlm.weights.export import export

Findings = Iterator[tuple[str, dict[str, Any]]]
ROUNDS = 5
SMALL_MODEL = {"model.d_model": 16, "model.d_ff": 32, "model.n_layers": 1, "data.seq_len": 16, "data.min_tokens": 0}
SMALL_MODEL |= {"train.batch_size": 2, "train.accumulation_steps": 1, "data.target_len": 16}
# What stands in for the fused kernels on a CPU.
INTERPRETED = {
    "scan": ["pallas_gpu_interpreted", "pallas_tpu_interpreted"],
    "attention": ["splash_interpreted"],
    "delta": ["pallas_gpu_interpreted"],
}


def run(name: str, small: bool) -> Findings:
    if name == "resume":  # this process must not take the device, which on a TPU would keep it from the runs
        return resume()
    small = small or jax.default_backend() == "cpu"
    if name.startswith("step:"):
        return step(name.removeprefix("step:"), small)
    return {"scan": scan, "attention": attention, "delta": delta, "gru": gru}[name](small)


def median_seconds(work: Callable[[], Any]) -> float:
    work()
    return statistics.median(benchmarking.in_turn({"": work}, ROUNDS)[""])


def recorded(function: Callable[..., Any], *shapes: Any) -> kernels.Call:
    with kernels.recording() as calls:
        jax.eval_shape(function, *shapes)
    return next(iter(calls))


def trials(call: kernels.Call, portable: list[str], single_documents: bool = False) -> Findings:
    """Each kernel, forward and backward, against the reference in float32."""
    fused = kernels.candidates(call, kernels.platform(), single_documents) or INTERPRETED[call.op]
    trial = Trial(call, single_documents, {}, kernels.REFERENCES[call.op])
    for name in [*portable, *fused]:
        about = {"device": f"{jax.devices()[0].device_kind}, JAX {jax.__version__}", "call": call.name, "kernel": name}
        try:
            found = trial.checked(name)
        except kernels.KernelUnavailable as error:
            yield "skipped", about | {"note": str(error)}
        except Exception as error:  # a kernel's compiler may raise anything
            yield "failed", about | {"note": first_line(error)}
        else:
            yield "ok", about | {"error": found.error, "harsh_error": found.harsh_error, "ms": 1e3 * found.seconds}


def scan(small: bool) -> Findings:
    x = jax.ShapeDtypeStruct((3, 64, 128) if small else (8, 4096, 768), compute_dtype("auto"))
    resets = jax.ShapeDtypeStruct(x.shape[:2], bool)
    call, rate = recorded(lambda x, resets: ops.mingru_scan(x, x, reset=resets), x, resets), bandwidth()
    least_bytes = 9 * x.size * x.dtype.itemsize  # that the two passes must move
    for status, facts in trials(call, ["associative"]):
        if status == "ok":
            facts["share_of_bandwidth"] = least_bytes / (facts["ms"] / 1e3) / rate
        yield status, facts


def attention(small: bool) -> Findings:
    batch, heads, length = (3, 1, 256) if small else (6, 12, 1024)
    x = jax.ShapeDtypeStruct((batch, heads, length, 64), compute_dtype("auto"))
    segments = jax.ShapeDtypeStruct((batch, length), "int32")
    call = recorded(lambda x, s: ops.attention(x, x, x, ops.Mask(s, s, causal=True, consecutive=True)), x, segments)
    for rows, portable in (("packed rows", ["plain", "blockwise"]), ("one document a row", ["blockwise"])):
        for status, facts in trials(call, portable, rows != "packed rows"):
            yield status, facts | {"rows": rows}


def delta(small: bool) -> Findings:
    leading = (2, 2, 96) if small else (8, 8, 1024)
    keys, values = (jax.ShapeDtypeStruct((*leading, n), compute_dtype("auto")) for n in (32, 64))
    gates = jax.ShapeDtypeStruct(leading, "float32")
    call = recorded(lambda k, v, g: ops.gated_delta_rule(k, k, v, g, g), keys, values, gates)
    return trials(call, ["chunked"])


def gru(small: bool) -> Findings:
    """A minGRU layer, forward and backward, beside PyTorch's GRU of the same width, which on a GPU is cuDNN's."""
    batch, length, width = (2, 64, 32) if small else (16, 1024, 768)
    dtype = compute_dtype("auto")
    cell = jax.tree.map(lambda x: x.astype(dtype), MinGRUCell(width, width, rngs=nnx.Rngs(0)))
    x = jax.random.normal(jax.random.key(0), (batch, length, width), dtype)
    call = recorded(lambda x: cell(x), x)
    kernel = autotune.choose(autotune.ByTiming(False, {}), call, kernels.candidates(call, kernels.platform()))
    gradient = jax.jit(jax.grad(lambda cell, x: cell(x, scan=kernel).astype(jnp.float32).sum(), (0, 1)))
    ours = median_seconds(lambda: jax.block_until_ready(gradient(cell, x)))
    yield "ok", {"side": f"minGRU {list(x.shape)}, {autotune.label(kernel)} scan", "ms": 1e3 * ours}
    if not has_torch():
        yield "skipped", {"note": "PyTorch is not here, or cannot use this device."}
        return
    from torch_peers import gru_pass

    theirs = median_seconds(gru_pass(x.shape, "cpu" if kernels.platform() == "cpu" else "cuda"))
    yield "ok", {"side": "torch.nn.GRU", "ms": 1e3 * theirs, "theirs_over_ours": theirs / ours}


def resume() -> Findings:
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        kill_and_resume.write_data(Path(folder), rng)
        (moment,) = kill_and_resume.survive("mingru", 1, Path(folder), rng, while_starting=False)
    yield "ok", {"note": f"Killed while {moment}, it ended bit for bit as the unbroken run did."}


def step(case: str, small: bool) -> Findings:
    """On one device, with the kernels that a run would choose."""
    recipe = case.partition("-")[0]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = offline_settings(recipe, folder, vocabulary=64 if small else None)
        if case == "gpt2-1024":
            settings |= {"train.batch_size": 16, "data.seq_len": 1024, "model.dropout": 0}
        if recipe == "recursive":  # as the peer has it: every token at the greatest depth
            settings["model.routing"] = "fixed"
        if small:
            settings |= SMALL_MODEL | ({"model.d_inner": 32} if recipe == "mingru" else {"model.n_heads": 2})
        config = freeze(load_config(f"{recipe}:full"), settings)
        mesh = Mesh(config.parallel.fsdp, jax.local_devices()[:1])
        plan = make_plan(config, mesh=mesh)
        program = Program(plan, mesh)
        program.prepare()
        program.require_fit()

        leading, shape = program.largest_batch.inputs.shape[:2], plan.data.shapes[0]
        rng = np.random.default_rng(0)
        ids = rng.integers(2, plan.card.tokenizer.size, (*leading, shape.length + 1))
        sources = rng.integers(2, plan.card.tokenizer.size, (*leading, shape.source_length))
        pieces = [Piece(ids[at][:-1], ids[at][1:], sources[at] if sources.size else None) for at in np.ndindex(leading)]
        batch = collate([[piece] for piece in pieces], leading, shape)
        weights = random_weights(plan.card.blueprint)
        state = program.stepper.initial_state(np.uint32(0), weights)
        losses = []

        def one_step() -> None:
            nonlocal state
            scalars = step_scalars(rate=config.optim.learning_rate, keep_carried=False)
            state, result = jax.block_until_ready(program.stepper.step(state, mesh.place_batch(batch), *scalars))
            losses.append(float(np.divide(*jax.device_get(result.sums["loss"]))))

        ours = median_seconds(one_step)
        facts = {"side": f"jaxlm, {program.kernel_names()}", "ms": 1e3 * ours, "first_loss": losses[0]}
        if peak := peak_flops(0, program.dtype) / jax.device_count():
            facts["utilisation"] = step_flops(plan.card.blueprint, batch) / ours / peak
        yield "ok" if np.isfinite(losses).all() else "failed", facts
        if not has_torch():
            yield "skipped", {"note": "PyTorch is not here, or cannot use this device."}
            return
        from torch_peers import training_step

        export(plan.card, weights, folder / "model")
        device = "cpu" if mesh.platform == "cpu" else "cuda"
        optim = dataclasses.asdict(config.optim)
        loss, their_step = training_step(folder / "model", optim, ids, sources, device=device, dtype=program.dtype)
        theirs = median_seconds(their_step)
        agrees = abs(losses[0] / loss - 1) < 0.05  # ours had dropout on
        facts = {"side": "eager PyTorch", "ms": 1e3 * theirs, "first_loss": loss, "theirs_over_ours": theirs / ours}
        yield "ok" if agrees else "failed", facts
