"""Starting on machines that are not here. Stand-ins take the place of JAX's cluster and of NVIDIA's tools."""

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

from jaxlm import train as train_command
from jaxlm.decoding import loop
from jaxlm.errors import UserError
from jaxlm.parallel import hosts, idle_gpu
from jaxlm.util import process as runtime
from tests.helpers import train, train_flags


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "8"}, list(range(8))),
        ({"SLURM_NTASKS": "2", "SLURM_NNODES": "2", "CUDA_VISIBLE_DEVICES": "4,5"}, [0, 1]),
        ({"SLURM_NTASKS": "16", "SLURM_STEP_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "8"}, None),
    ],
)
def test_a_nodes_only_task_takes_all_its_gpus_and_keeps_no_cache_of_its_own(
    env, expected, text_file, tmp_path, monkeypatch
):
    asked = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: asked.update(options))
    monkeypatch.delattr(runtime, "cache_compilations")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert train_command.main([*train_flags("tiny", tmp_path, text_file), "--coordinator=auto", "--stop_after=0"]) == 0
    assert asked["local_device_ids"] == expected


def test_a_pod_that_has_not_joined_is_refused(text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(UserError, match=r"one of 4 hosts.*--coordinator=auto"):
        train("tiny", tmp_path / "run", text_file)
    assert not (tmp_path / "run").exists()


def test_the_probe_of_a_shared_workdir_leaves_nothing(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(
        multihost_utils, "process_allgather", lambda x: seen.extend(tmp_path.rglob(".*")) or np.stack([x, x])
    )
    hosts.require_shared(tmp_path / "a/run")
    assert seen and not any(tmp_path.iterdir())


def test_hosts_agree_by_name(monkeypatch):
    """This is the second of three hosts."""
    monkeypatch.setattr(jax, "process_count", lambda: 3)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    monkeypatch.setattr(multihost_utils, "process_allgather", lambda x: np.array([0, x, 0]))
    assert (hosts.broadcast(7), hosts.max_over_hosts(7), hosts.min_over_hosts(7)) == (0, 7, 0)
    assert (hosts.any_host(True), hosts.any_host(False)) == (True, False)
    assert not hosts.first_host_says(lambda: 1 / 0)


@pytest.mark.slow
def test_samples_and_rouge_decode_from_weights_that_are_on_the_device(pairs_file, tmp_path, monkeypatch):
    """Several hosts gather them as NumPy arrays, which each call of the loop would upload."""
    seen, run = [], loop.run
    monkeypatch.setattr(hosts, "gather", jax.device_get)
    monkeypatch.setattr(loop, "run", lambda model, params, *rest: seen.append(params) or run(model, params, *rest))
    changes = {"train__steps": 1, "train__sample_every": 1, "train__sample_tokens": 4, "train__rouge_rows": 1}
    train("pegasus", tmp_path, pairs_file, **changes)
    assert len({id(params) for params in seen}) == 3  # two validations and a sample
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(seen))


@pytest.mark.parametrize(
    ("cuda", "driver", "message"),
    [
        (None, "550.54.15", "`gpu` extra"),
        (13, "550.54.15", "is 550, and CUDA 13 needs 580"),
        (13, "580.1", "tells it to"),
    ],
)
def test_an_idle_gpu_is_explained(cuda, driver, message, tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {driver}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(idle_gpu, "installed_cuda", lambda: cuda)
    idle_gpu.warn_of_idle_gpu()
    assert message in capsys.readouterr().err
