"""What travels between devices. Eight CPU devices get the partitioning that eight GPUs would."""

import json
import subprocess
import sys
import types

import numpy as np
import pytest

from jaxlm.parallel.fsdp import Division
from jaxlm.parallel.mesh import Mesh
from jaxlm.training.compilation.hlo import collective_bytes
from tests.helpers import curve, finish, start, train, train_flags


@pytest.mark.parametrize(
    ("parts", "rows", "expected", "slots"),
    [(1, 32, (1, 8, 1, 4), 32), (32, 1, (8, 1, 4, 1), 32), (4, 6, (4, 2, 1, 3), 24), (1, 4, (1, 8, 1, 1), 8)],
)
def test_spare_devices_take_micro_batches(parts, rows, expected, slots):
    division, x = Division.of(parts, rows, 8), np.arange(parts * rows * 2).reshape(parts, rows, 2)
    assert (division, division.slots) == (expected, slots)
    np.testing.assert_array_equal(division.collect(division.spread(x), x), x)


@pytest.mark.parametrize(("hosts", "per_host", "fsdp"), [(2, 8, 8), (2, 8, 2), (4, 4, 2), (16, 4, 8)])
def test_a_group_of_shards_stays_inside_a_host_where_it_fits(hosts, per_host, fsdp, monkeypatch):
    devices = [
        types.SimpleNamespace(id=i, process_index=i % hosts, slice_index=i % hosts, platform="tpu")
        for i in range(hosts * per_host)
    ]
    monkeypatch.setattr("jax.sharding.Mesh", lambda grid, *rest: grid)
    monkeypatch.setattr("jaxlm.parallel.mesh.NamedSharding", lambda *args: None)
    grid = Mesh(fsdp, devices).grid
    assert grid.shape == (hosts * per_host // fsdp, fsdp)
    assert {len({device.process_index for device in group}) for group in grid} == {max(fsdp // per_host, 1)}


def test_collectives_count_their_larger_side_in_every_round_of_a_loop():
    text = """
%body (p: (s32[], f32[2,4])) -> (s32[], f32[2,4]) {
  %p = (s32[], f32[2,4]) parameter(0)
  %x = f32[2,4]{1,0} get-tuple-element(%p), index=1
  %started = (f32[2,4]{1,0}, f32[16,4]{1,0}) all-gather-start(%x), dimensions={0}
  %whole = f32[16,4]{1,0} all-gather-done(%started)
  ROOT %part = f32[2,4]{1,0} reduce-scatter(%whole), dimensions={0}, to_apply=%add
}

ENTRY %main (a: bf16[10], b: pred[3]) -> bf16[10] {
  %a = bf16[10]{0} parameter(0)
  %b = pred[3]{0} parameter(1)
  %start = (s32[], f32[2,4]) parameter(2)
  %loop = (s32[], f32[2,4]) while(%start), condition=%test, body=%body, backend_config={"known_trip_count":{"n":"5"}}
  %begun = ((bf16[10]{0}), bf16[10]{0}) all-reduce-start(%a), to_apply=%add
  ROOT %sum = (bf16[10]{0}, /*index=1*/pred[3]{0}) all-reduce(%a, %b), to_apply=%add
}
"""
    assert collective_bytes(text) == {"all-gather": 5 * 256, "reduce-scatter": 5 * 256, "all-reduce": 20 + 23}


def test_an_operand_may_name_an_element_of_a_nested_tuple():
    text = """
ENTRY %main (p: (f32[3], (bf16[2,4], s32[]))) -> f32[3] {
  %p = (f32[3]{0}, /*index=1*/(bf16[2,4]{1,0:T(8,128)S(1)}, s32[])) parameter(0)
  %inner = () all-gather(%p#1#0), dimensions={0}
  %pair = () all-to-all(%p#1), dimensions={0}
  ROOT %first = () all-reduce(%p#0), to_apply=%add
}
"""
    assert collective_bytes(text) == {"all-gather": 16, "all-to-all": 20, "all-reduce": 12}


def on_eight_devices(flags):
    out, err = finish(start("train", [*flags, "--dry_run", "--json"], devices=8))
    return json.loads(out), err


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised_subprocesses")
@pytest.mark.parametrize("recipe", ["mingru", "tiny", "recursive", "pegasus"])
def test_only_weights_and_gradients_travel_at_any_batch_size(recipe, documents_file, pairs_file):
    settings = {"model.d_model": 64, "optim.name": "adamw", "parallel.fsdp": 8}
    settings["data.train"] = pairs_file if recipe == "pegasus" else documents_file
    for batch in ({"train.batch_size": 8}, {"train.batch_size": 512, "train.accumulation_steps": 4}):
        flags = [f"--config.{key}={value}" for key, value in (settings | batch).items()]
        found, _ = on_eight_devices([f"--config={recipe}:quick", *flags])
        ratio = found["collective_bytes"] / (4 * found["parameters"])
        print(f"{recipe}, {batch}: {ratio:.2f} times the weights")
        assert 1.9 < ratio < 4


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised_subprocesses")
@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("recursive", {"train__batch_size": 1, "train__accumulation_steps": 16, "parallel__fsdp": 4}),
        ("recursive", {"model__routing": "expert", "model__depths": 2, "train__batch_size": 8, "parallel__fsdp": 2}),
        ("mingru", {"train__batch_size": 2, "train__accumulation_steps": 3, "model__remat": True}),
        ("tiny", {"model__lora_rank": 2, "model__n_layers": 2, "model__scan_layers": True, "parallel__fsdp": 8}),
        (
            "hybrid",
            {"model__mixers": "delta,window", "model__n_layers": 2, "train__batch_size": 7, "parallel__fsdp": 2},
        ),
    ],
    ids=["folded", "expert", "carried", "lora", "hybrid"],
)
def test_micro_batches_spread_over_devices_give_the_curve_of_one(recipe, changes, documents_file, tmp_path):
    """With dropout on."""
    train(recipe, tmp_path / "one", documents_file, **changes | {"parallel__fsdp": 1})
    _, err = finish(start("train", train_flags(recipe, tmp_path / "eight", documents_file, **changes), devices=8))
    assert ("are padding" in err) == (recipe != "recursive")
    for key in ("train/loss", "train/gradient_norm", "eval/loss", "eval/tokens"):
        assert curve(tmp_path / "eight", key) == pytest.approx(curve(tmp_path / "one", key), abs=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised_subprocesses")
def test_weights_are_gathered_as_needed_and_the_fused_loss_and_evaluation_move_no_rows():
    program = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 8)
from jaxlm.data.batch import Shape, collate
from jaxlm.models.mingru import MinGRUConfig
from jaxlm.models.params import Blueprint
from jaxlm.parallel.mesh import Mesh
from jaxlm.training.options import OptimConfig
from jaxlm.parallel.fsdp import Sharing
from jaxlm.objectives.next_token import NextToken
from jaxlm.training.step import Stepper
from jaxlm.training.validate import sharded_sums
from jaxlm.training.compilation.hlo import collective_bytes
from tests.helpers import small_card
from tests.release.own_parts import Loud

def compiled(blueprint, mesh, leading, length):
    stepper = Stepper(blueprint, OptimConfig(), mesh, "float32")
    return stepper, stepper.trace(collate([], leading, Shape(length))).lower().compile()

deep = small_card("transformer", n_layers=8, d_model=256, d_ff=1024).blueprint
scratch = compiled(deep, Mesh(8), (1, 8), 8)[1].memory_analysis().temp_size_in_bytes
assert scratch < 0.6 * 4 * deep.size, scratch / (4 * deep.size)

compiled(Blueprint(Loud, MinGRUConfig(d_model=16, d_ff=16)), Mesh(8), (1, 8), 8)

wordy, mesh = small_card("mingru", vocab_size=50_000).blueprint, Mesh()
stepper, step = compiled(wordy, mesh, (3, 16), 1024)  # its loss takes four chunks
assert 4 * wordy.size <= collective_bytes(step.as_text()).total() < 1.01 * 4 * wordy.size
sharing, batch = Sharing.of(wordy, mesh), mesh.place_batch(collate([], (16,), Shape(1024)))
evaluation = sharded_sums.lower(NextToken(), wordy, sharing, "float32", stepper.abstract.params, batch, None).compile()
assert collective_bytes(evaluation.as_text()).total() < 100
"""
    finish(subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True))
