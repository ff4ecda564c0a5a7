"""Real processes, real signals and several devices. Hosts meet on 127.0.0.1."""

import signal
import socket
import subprocess
import sys
import time

import datasets
import numpy as np
import pytest

import jaxlm
from jaxlm.store.workdir import read_metrics
from tests.helpers import assert_same_run, curve, finish, sentences, start, train, train_flags, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimised_subprocesses")]


def start_hosts(*flags):
    """Both get the same flags, or each its own."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return [
        start("train", [*flags[i % len(flags)], f"--coordinator={address}", "--num_processes=2", f"--process_id={i}"])
        for i in range(2)
    ]


def finish_hosts(hosts, status=0):
    try:
        return [finish(host, status, timeout=240) for host in hosts]
    finally:
        for host in hosts:
            host.kill()


def wait_for_steps(process, workdir):
    deadline = time.monotonic() + 240
    while len(read_metrics(workdir)) < 3:
        assert process.poll() is None and time.monotonic() < deadline, finish(process, timeout=1)
        time.sleep(0.01)


def assert_one_curve(first, second):
    for key in ("train/loss", "eval/loss", "eval/tokens"):
        assert curve(second, key) == pytest.approx(curve(first, key), rel=0, abs=1e-4)


def test_thirty_steps_equal_three_tens_in_fresh_processes(documents_file, tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    changes = {"train__steps": 30, "optim__name": "muon", "train__accumulation_steps": 2}
    finish(start("train", train_flags("mingru", tmp_path / "whole", documents_file, **changes)))
    for stop in (10, 20, 30):
        finish(
            start(
                "train", [*train_flags("mingru", tmp_path / "parts", documents_file, **changes), f"--stop_after={stop}"]
            )
        )
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("recipe", ["tiny", "mingru", "gpt2", "pegasus", "recursive"])
def test_devices_shards_and_hosts_give_one_loss_curve(recipe, documents_file, pairs_file, tmp_path):
    """With dropout on, and six rows, which four devices do not divide."""
    data, changes = pairs_file if recipe in ("gpt2", "pegasus") else documents_file, {"train__batch_size": 6}
    if recipe == "gpt2":
        train(recipe, tmp_path / "base", data, train__steps=1)
        changes["model__pretrained"] = tmp_path / "base"
    train(recipe, tmp_path / "one", data, **changes)
    finish(start("train", train_flags(recipe, tmp_path / "sharded", data, parallel__fsdp=4, **changes), devices=4))
    assert_one_curve(tmp_path / "one", tmp_path / "sharded")
    whole, part = (curve(tmp_path / name, "state_bytes_per_device")[6] for name in ("one", "sharded"))
    assert 0.25 <= part / whole < 0.27
    if recipe in ("tiny", "mingru"):
        finish(start("train", train_flags(recipe, tmp_path / "four", data, **changes), devices=4))
        finish_hosts(start_hosts(train_flags(recipe, tmp_path / "hosts", data, **changes)))
        for name, devices in [("four", 4), ("hosts", 2)]:
            assert_one_curve(tmp_path / "one", tmp_path / name)
            assert curve(tmp_path / name, "devices")[6] == devices


def test_a_run_moves_between_devices_and_hosts(documents_file, tmp_path):
    def flags(**changes):
        return train_flags("mingru", tmp_path / "moved", documents_file, train__batch_size=6, **changes)

    train("mingru", tmp_path / "one", documents_file, train__batch_size=6)
    finish(start("train", [*flags(parallel__fsdp=4), "--stop_after=2"], devices=4))
    finish_hosts(start_hosts([*flags(parallel__fsdp=2, train__sample_every=4), "--stop_after=4"]))
    train("mingru", tmp_path / "moved", documents_file, train__batch_size=6)
    assert_one_curve(tmp_path / "one", tmp_path / "moved")
    np.testing.assert_allclose(
        *(jaxlm.load(tmp_path / name).logits([[1, 2, 3]]) for name in ("one", "moved")), atol=1e-4
    )


def test_two_hosts_save_resume_and_export_stacked_adapters(documents_file, tmp_path):
    changes = {"model__lora_rank": 2, "model__n_layers": 2, "train__batch_size": 6}
    train("tiny", tmp_path / "one", documents_file, **changes)
    flags = train_flags(
        "tiny", tmp_path / "hosts", documents_file, model__scan_layers=True, parallel__fsdp=2, **changes
    )
    finish_hosts(start_hosts([*flags, "--stop_after=2"]))
    finish_hosts(start_hosts(flags))
    assert_one_curve(tmp_path / "one", tmp_path / "hosts")
    np.testing.assert_allclose(
        *(jaxlm.load(tmp_path / name).logits([[1, 2, 3]]) for name in ("one", "hosts")), atol=1e-4
    )


@pytest.mark.parametrize("rows", [5, 1])
def test_two_hosts_share_a_few_validation_rows(rows, documents_file, tmp_path):
    changes = {
        "data__validation": str(write_jsonl(tmp_path / "few.jsonl", ["the cat."] * rows)),
        "train__batch_size": 6,
    }
    train("tiny", tmp_path / "one", documents_file, **changes)
    outputs = finish_hosts(start_hosts(train_flags("tiny", tmp_path / "hosts", documents_file, **changes)))
    assert_one_curve(tmp_path / "one", tmp_path / "hosts")
    assert ["Finished" in out for out, _ in outputs] == [True, False]


def test_hosts_that_do_not_share_the_workdir_are_refused_at_the_start(documents_file, tmp_path):
    hosts = start_hosts(*(train_flags("tiny", tmp_path / name / "run", documents_file) for name in "ab"))
    assert all("shared file system" in err for _, err in finish_hosts(hosts, 2))
    assert not any(tmp_path.iterdir())


def test_the_step_equals_a_pmap_reference():
    program = """
import jax, numpy as np, optax
jax.config.update("jax_num_cpu_devices", 4)
from jaxlm.data.batch import Piece, Shape, collate
from jaxlm.models import Tokens
from jaxlm.parallel.mesh import Mesh
from jaxlm.training.options import OptimConfig
from jaxlm.training.step import Stepper
from tests.helpers import random_weights, small_card

blueprint, ids = small_card("transformer").blueprint, np.random.default_rng(0).integers(30, size=(8, 10))
rows = [[Piece(x[:i], x[1 : i + 1])] for i, x in enumerate(ids, 1)]
params, batch = random_weights(blueprint), collate(rows, (1, 8), Shape(8))
optimizer = optax.adamw(0.1, eps=1.0, weight_decay=0)  # so large an epsilon lets an error of scale show

def reference(part):
    def loss(params):
        model = blueprint.build(params)
        logits = model.head()(model(Tokens.whole(part.inputs)).hidden)
        return (optax.softmax_cross_entropy_with_integer_labels(logits, part.targets) * part.weights).sum() / 36
    grads = jax.lax.psum(jax.grad(loss)(jax.tree.map(jax.numpy.asarray, params)), "devices")
    return optax.apply_updates(params, optimizer.update(grads, optimizer.init(params), params)[0])

expected = jax.device_get(jax.pmap(reference, "devices")(jax.tree.map(lambda x: x.reshape(4, 2, 8), batch)))
mesh = Mesh()
stepper = Stepper(blueprint, OptimConfig(eps=1.0, weight_decay=0, clip_norm=0), mesh, "float32")
state, _ = stepper.step(stepper.initial_state(0, params), mesh.place_batch(batch), 0, 0, 0.1, True)
for name, value in state.params.items():
    np.testing.assert_allclose(value, expected[name][0], atol=1e-6)
"""
    finish(subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True))


def test_the_scan_kernels_split_rows_over_a_mesh():
    program = """
import functools, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
from jaxlm.ops import mingru_scan
from jaxlm.parallel.mesh import Mesh

@functools.partial(jax.jit, static_argnums=0)
def both_ways(impl, x, y, h_grad):
    h, pull_back = jax.vjp(functools.partial(mingru_scan, impl=impl), x, y)
    return h, *pull_back(h_grad)

mesh, arrays = Mesh(2), np.random.default_rng(0).normal(size=(3, 8, 5 * 6)).astype(np.float32)
arrays = [x.reshape(8, 5, 6) for x in mesh.place_batch(list(arrays))]
for impl in ("pallas_gpu_interpreted", "pallas_tpu_interpreted"):
    assert "all-gather" not in both_ways.lower(impl, *arrays).compile().as_text()
    for got, expected in zip(both_ways(impl, *arrays), both_ways("sequential", *arrays)):
        assert got.sharding.shard_shape(got.shape) == (2, 5, 6)
        np.testing.assert_allclose(got, expected, atol=1e-6)
"""
    finish(subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True))


@pytest.mark.parametrize(("hosts", "number"), [(1, signal.SIGINT), (1, signal.SIGTERM), (2, signal.SIGTERM)])
def test_a_signal_to_one_host_stops_all_on_one_saved_step(hosts, number, documents_file, tmp_path):
    flags = train_flags("tiny", tmp_path, documents_file, train__steps=10**6, train__eval_every=0, train__batch_size=6)
    processes = start_hosts(flags) if hosts > 1 else [start("train", flags)]
    try:
        wait_for_steps(processes[0], tmp_path)
        if number == signal.SIGINT:
            assert "Another trainer is using" in finish(start("train", flags), 2)[1]
    finally:
        processes[-1].send_signal(number)
        outputs = finish_hosts(processes, 128 + number)
    step = read_metrics(tmp_path)[-1]["step"]
    assert (tmp_path / f"checkpoints/{step}").is_dir()
    assert all(f"saved at step {step} of" in err and "Traceback" not in err for _, err in outputs)


def test_an_interrupt_that_also_ends_the_reader_of_the_log_still_saves(documents_file, tmp_path):
    """As Ctrl-C does to `jaxlm train 2>&1 | tee log`."""
    flags = train_flags("tiny", tmp_path, documents_file, train__steps=10**6, train__eval_every=0, train__batch_size=6)
    with start("train", flags, stderr=subprocess.STDOUT) as process:
        try:
            wait_for_steps(process, tmp_path)
            process.stdout.close()
            process.send_signal(signal.SIGINT)
            assert process.wait(240) == 130
        finally:
            process.kill()
    assert (tmp_path / f"checkpoints/{read_metrics(tmp_path)[-1]['step']}").is_dir()


def test_a_second_interrupt_exits_at_once():
    program = """
import os, signal, time
from jaxlm.util.signals import stop_requests
with stop_requests():
    for word in ("first", "second"):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)
        print("survived the", word, flush=True)
"""
    process = subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True)
    assert finish(process, 130)[0] == "survived the first\n"


def test_a_run_on_a_parquet_stream_exits(tmp_path):
    datasets.Dataset.from_dict({"text": sentences(3000)}).to_parquet(tmp_path / "a.parquet", batch_size=100)
    source = [{"source": str(tmp_path / "a.parquet"), "streaming": True}]
    flags = train_flags(
        "tiny", tmp_path / "run", None, data__mixture=source, train__steps=3, data__max_validation_rows=8
    )
    assert "Finished 3 steps" in finish(start("train", flags), timeout=120)[0]


def test_killed_runs_end_as_their_unbroken_twins():
    command = [sys.executable, "scripts/kill_and_resume.py", "--kills=6", "--recipes", "mingru", "recursive"]
    out, _ = finish(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True), timeout=1200)
    assert out.count("identical after 3 kills") == out.count("tokenising") == 2
