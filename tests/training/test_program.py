"""Compiling before a run: the choice of kernels, the dry run, and refusing what cannot fit."""

import json
import time

import jax
import numpy as np
import pytest

from jaxlm import train as train_command
from jaxlm.data.batch import Shape, collate
from jaxlm.errors import TrainingError, UserError
from jaxlm.ops import kernels, scan
from jaxlm.parallel.mesh import Mesh
from jaxlm.training.compilation import autotune as tuning
from jaxlm.training.compilation import program
from jaxlm.training.loop import Trainer
from jaxlm.training.options import OptimConfig, ParallelConfig
from jaxlm.training.step import Stepper
from tests.helpers import assert_same_run, plan, small_card, train, train_flags


class StandIn:
    """A kernel for a CPU to try. It is the sequential scan, late by `delay` and with its gradient scaled."""

    single_documents = needs_device = False

    def __init__(self, delay=0.0, gradient=1.0, tried_on="cpu"):
        self.delay, self.gradient, self.tried_on, self.traced = delay, gradient, tried_on, 0

    def __call__(self, x, *arrays, **options):
        self.traced += 1
        if self.gradient is None:
            raise RuntimeError("No such instruction.\nA second line.")
        if self.delay:
            still = jax.lax.stop_gradient(x)
            x += jax.pure_callback(lambda x: time.sleep(self.delay) or np.zeros_like(x), still, still)
        h = scan.unfused("sequential", x, *arrays, **options)
        return self.gradient * h + jax.lax.stop_gradient(h - self.gradient * h)


@pytest.mark.slow
def test_the_fastest_right_kernel_is_chosen_said_and_kept(text_file, tmp_path, monkeypatch, capsys):
    table = {"wrong": StandIn(gradient=1.01), "slow": StandIn(delay=0.2), "broken": StandIn(gradient=None)}
    table |= {"good": StandIn(), "auto": StandIn(delay=0.1, tried_on="")}
    for name, kernel in table.items():
        monkeypatch.setitem(kernels.TABLE["scan"], name, kernel)
    train("mingru", tmp_path / "parts", text_file, stop_after=3)
    notes = [line for line in capsys.readouterr().err.splitlines() if "mingru_scan float32 [4, 16, 32]" in line]
    assert len(notes) == 3
    assert notes[0].startswith("Not using wrong") and "differ from the reference's by 0.01" in notes[0]
    assert notes[1].startswith("Not using broken") and notes[1].endswith("No such instruction.")
    assert ": good (portable " in notes[2] and "slow" in notes[2]
    assert table["good"].traced == 2  # in its trial and in the step

    with monkeypatch.context() as patch:
        patch.delattr(tuning, "choose")
        train("mingru", tmp_path / "parts", text_file)
    assert "good, as before" in capsys.readouterr().err
    train("mingru", tmp_path / "whole", text_file)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")

    saved = json.loads((tmp_path / "parts/config.json").read_text())["kernels"]
    monkeypatch.setattr(tuning, "choose", lambda *args: "auto")
    elsewhere = program.Program(plan("mingru", text_file), Mesh(ParallelConfig()), saved | {"hardware": "another"})
    monkeypatch.setattr(elsewhere, "_compile", lambda: None)
    elsewhere.prepare()
    assert elsewhere.kernel_names() == {"scan": "sequential"}


def test_a_kernel_that_fails_only_inside_the_step_is_dropped(text_file, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(kernels.TABLE["scan"], "frail", StandIn(gradient=None))
    monkeypatch.setattr(tuning, "choose", lambda *args: "frail")
    assert train("mingru", tmp_path, text_file).history.step == 6
    assert "does not compile with them: No such instruction." in capsys.readouterr().err


@pytest.mark.parametrize(("batching", "expected"), [("packed", ["cudnn"]), ("padded", ["cudnn", "cudnn_lengths"])])
def test_cudnn_is_told_only_of_lengths_where_no_row_is_packed(batching, expected, documents_file):
    planned = plan("tiny", documents_file, data__batching=batching)
    (call,) = tuning.calls_of(planned.card.blueprint, collate([], (2,), Shape(16)), "bfloat16")
    assert tuning.candidates(call, "gpu", planned.data.has_single_documents) == expected
    assert tuning.candidates(call, "tpu", planned.data.has_single_documents) == ["splash"]


def test_the_dry_runs_json(text_file, tmp_path, capsys):
    assert train_command.main([*train_flags("tiny", tmp_path / "run", text_file), "--dry_run", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["fits"], found["kernels"], found["collective_bytes"]) == (True, {"attention": "plain"}, 0)
    assert found["total_tokens"] == 6 * 4 * 16
    assert found["checkpoint_bytes"] == 3 * 4 * found["parameters"] + 4  # AdamW's two moments and its count
    assert found["peak_bytes_per_device"] > found["checkpoint_bytes"] + 4 * found["parameters"]
    assert found["flops_per_step"] > 0 < found["estimated_seconds"]
    assert not (tmp_path / "run").exists()


def test_activations_that_cannot_fit_are_refused_before_the_workdir_is_made(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("the cat sleeps. " * 2000)
    flags = train_flags("tiny", tmp_path / "run", tmp_path / "a.txt", data__seq_len=16384, train__batch_size=2**16)
    assert train_command.main(flags) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert all(key in message for key in ("A step needs", "train.batch_size", "data.seq_len", "model.remat"))
    assert not (tmp_path / "run").exists()


def test_running_out_of_memory_is_one_message_and_a_workdir_with_no_checkpoint_takes_any_config(
    trained, text_file, pairs_file, tmp_path, monkeypatch
):
    def exhausted(self):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.\nA long dump.")

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match=r"9 bytes\.\)\. Lower train\.batch_size"):
        patch.setattr(Trainer, "_evaluate", exhausted)
        train("tiny", tmp_path, pairs_file, train__batch_size=8)
    assert (tmp_path / "tokenizer").exists()
    for stop in (2, None):  # the second start reads the workdir's tokenizer
        train("tiny", tmp_path, text_file, stop_after=stop)
    assert_same_run(tmp_path, trained)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target=h100:8"], "go with --dry_run"),
        (["--dry_run", "--target=h10:8"], "Did you mean h100?"),
        (["--dry_run", "--target=h100:12"], "whole hosts"),
        (["--dry_run", "--target=h100:0"], "such as h100:8"),
        (["--dry_run", "--target=H100:8"], "`gpu` extra"),
    ],
)
def test_a_bad_target_is_named(flags, message, capsys, monkeypatch):
    monkeypatch.setattr("jaxlm.training.compilation.gpus.installed_cuda", lambda: None)
    assert train_command.main(["--config=tiny", *flags]) == 2
    assert message in capsys.readouterr().err


def test_the_step_is_compiled_once_for_the_check_and_the_run(text_file, tmp_path, caplog):
    with jax.log_compiles():
        train("tiny", tmp_path, text_file, optim__eps=1.25e-8)  # a step that no other test has compiled
    assert caplog.text.count("Finished XLA compilation of jit(step)") == 1


def test_scratch_memory_does_not_grow_with_the_length_at_equal_tokens():
    def scratch(length):
        blueprint = small_card("transformer", n_layers=1, max_positions=8192, dropout=0.1).blueprint
        stepper = Stepper(blueprint, OptimConfig(), Mesh(ParallelConfig()), "float32")
        step = stepper.trace(collate([], (1, 32768 // length), Shape(length))).lower().compile()
        return step.memory_analysis().temp_size_in_bytes

    assert scratch(8192) < 1.5 * scratch(1024)


def test_a_kernel_that_needs_another_device_is_refused(text_file):
    with pytest.raises(UserError, match=r"needs a GPU.*model\.scan=auto"):
        plan("mingru", text_file, model__scan="pallas_mosaic")


def test_a_full_mingru_step_with_the_fused_scan_lowers_for_a_tpu(monkeypatch):
    device = jax.sharding.AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
    grid = jax.sharding.AbstractMesh(
        (4, 2), ("data", "fsdp"), (jax.sharding.AxisType.Auto,) * 2, abstract_device=device
    )
    mesh = Mesh(ParallelConfig())
    vars(mesh).update(grid=grid, size=8, _shards=2, replicated=jax.NamedSharding(grid, jax.P()))
    sizes = {"vocab_size": 50257, "d_model": 384, "d_inner": 768, "d_ff": None, "n_layers": 6, "tie_head": True}
    blueprint = small_card("mingru", **sizes).blueprint
    (call,) = tuning.calls_of(blueprint, collate([], (1,), Shape(1024)), "bfloat16")
    choices = {call.name: tuning.candidates(call, "tpu", False)[0]}
    stepper = Stepper(blueprint, OptimConfig(), mesh, "bfloat16", carried_shape=(1, 4), choices=choices)
    lowered = stepper.trace(collate([], (1, 4), Shape(1024))).lower(lowering_platforms=("tpu",))
    assert lowered.as_text().count("tpu_custom_call") == 2 * 6
