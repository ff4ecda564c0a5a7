"""Compiling before a run: the choice of kernels, the dry run, and refusing what cannot fit."""

import json
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm import train as train_command
from jaxlm.data.batch import Shape, collate
from jaxlm.errors import TrainingError, UserError
from jaxlm.objectives.next_token import NextToken
from jaxlm.ops import kernels, scan
from jaxlm.parallel.mesh import Mesh
from jaxlm.training.compilation import autotune, program
from jaxlm.training.compilation.roofline import Rates
from jaxlm.training.options import OptimConfig
from jaxlm.training.step import Stepper
from jaxlm.training.validate import Validator
from tests.helpers import assert_same_run, plan, small_card, train, train_flags


class StandIn:
    """A kernel for a CPU to try. It is the sequential scan, late by `delay` and with its gradient scaled."""

    single_documents = needs_device = False
    package = "jax"

    def __init__(self, delay=0.0, gradient=1.0, tried_on="cpu"):
        self.delay, self.gradient, self.tried_on, self.traced = delay, gradient, tried_on, 0

    def __call__(self, x, *arrays, **options):
        self.traced += 1
        if self.gradient is None:
            raise RuntimeError("No such instruction.\nA second line.")
        if self.delay:
            still = jax.lax.stop_gradient(x)
            x += jax.pure_callback(lambda x: time.sleep(self.delay) or np.zeros_like(x), still, still)
        h = scan.unfused("sequential", (x, *arrays), **options)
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
        patch.delattr(autotune, "choose")
        train("mingru", tmp_path / "parts", text_file)
    assert "good, as before" in capsys.readouterr().err
    train("mingru", tmp_path / "whole", text_file)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")

    saved = json.loads((tmp_path / "parts/config.json").read_text())["kernels"]
    monkeypatch.setattr(autotune, "choose", lambda *args: "auto")
    elsewhere = program.Program(plan("mingru", text_file), Mesh(), saved | {"hardware": "another"})
    elsewhere.prepare()
    assert elsewhere.kernel_names() == {"scan": "sequential"}


def test_a_kernel_that_fails_only_inside_the_step_is_dropped(text_file, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(kernels.TABLE["scan"], "frail", StandIn(gradient=None))
    monkeypatch.setattr(autotune, "choose", lambda *args: "frail")
    assert train("mingru", tmp_path, text_file).history.step == 6
    assert "does not compile with them: No such instruction." in capsys.readouterr().err


@pytest.mark.parametrize(("batching", "expected"), [("packed", ["cudnn"]), ("padded", ["cudnn", "cudnn_lengths"])])
def test_cudnn_is_told_only_of_lengths_where_no_row_is_packed(batching, expected, documents_file):
    planned = plan("tiny", documents_file, data__batching=batching)
    (call,) = autotune.calls_of(NextToken(), planned.card.blueprint, collate([], (2,), Shape(16)), "bfloat16")
    assert kernels.candidates(call, "gpu", planned.data.has_single_documents)[-len(expected) :] == expected
    assert kernels.candidates(call, "tpu", planned.data.has_single_documents) == ["splash"]


def test_the_dry_runs_json(text_file, tmp_path, capsys):
    assert train_command.main([*train_flags("tiny", tmp_path / "run", text_file), "--dry_run", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["fits"], found["kernels"], found["collective_bytes"]) == (True, {"attention": "plain"}, 0)
    assert found["total_tokens"] == 6 * 4 * 16
    assert found["checkpoint_bytes"] == 3 * 4 * found["parameters"] + 4  # AdamW's two moments and its count
    assert found["peak_bytes_per_device"] > found["checkpoint_bytes"] + 4 * found["parameters"]
    assert found["flops_per_step"] > 0 and found["modelled_utilisation"] is None  # a CPU's peak is unknown
    parts = found["estimated_seconds_by_part"]
    assert min(parts[x] for x in ("training", "evaluation", "saving")) > 0
    assert found["estimated_seconds"] == pytest.approx(sum(parts.values()))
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
    def exhausted(self, state):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.\nA long dump.")

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match=r"9 bytes\.\)\. Lower train\.batch_size"):
        patch.setattr(Validator, "evaluate", exhausted)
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
        stepper = Stepper(blueprint, OptimConfig(), Mesh(), "float32")
        step = stepper.trace(collate([], (1, 32768 // length), Shape(length))).lower().compile()
        return step.memory_analysis().temp_size_in_bytes

    assert scratch(8192) < 1.5 * scratch(1024)


def test_one_long_row_needs_little_more_scratch_memory_than_eight_short_ones():
    def scratch(rows):
        options = {"d_model": 64, "n_heads": 4, "d_ff": None, "n_layers": 2, "max_positions": 6144}
        stepper = Stepper(small_card("transformer", **options).blueprint, OptimConfig(), Mesh(), "float32")
        step = stepper.trace(collate([], (1, rows), Shape(6144 // rows))).lower().compile()
        return step.memory_analysis().temp_size_in_bytes

    assert scratch(1) < 1.5 * scratch(8)


def test_fsdps_leaner_layout_is_tried_where_the_compiler_raises_for_lack_of_memory(text_file, monkeypatch):
    layouts = []

    class OnASmallTpu(Stepper):
        def __init__(self, *args, gather_once, **options):
            super().__init__(*args, **options)
            self.gather_once = gather_once

        def trace(self, batch):
            layouts.append(self.gather_once)
            if self.gather_once:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.")
            return super().trace(batch)

    monkeypatch.setattr(program, "Stepper", OnASmallTpu)
    mesh = Mesh()
    mesh.splits_weights = True
    compiled = program.Program(plan("tiny", text_file, train__accumulation_steps=2), mesh)
    compiled.prepare()
    assert layouts == [True, False] and compiled.fits and compiled.scratch_bytes


def test_the_time_model_counts_a_loops_products_and_bytes():
    def rounds(x):
        return jax.lax.scan(lambda y, _: (jnp.tanh(y @ x), None), x, length=7)[0]

    compiled = jax.jit(rounds).lower(np.zeros((512, 512), np.float32)).compile()
    flops, size = 7 * 2 * 512**3, 4 * 512**2
    by_products = Rates(flops=1e9, float32_flops=1e9, bytes=1e30, link_bytes=1)
    assert by_products.seconds(compiled, 0) == pytest.approx(flops / 1e9, rel=0.01)
    assert by_products.seconds(compiled, 3 * flops) == pytest.approx(3 * flops / 1e9, rel=0.01)
    by_bytes = Rates(flops=1e30, float32_flops=1e30, bytes=size, link_bytes=1)
    assert 7 * 3 <= by_bytes.seconds(compiled, 0) < 7 * 8  # a round reads two arrays and writes one, at least


def test_a_kernel_that_needs_another_device_is_refused(text_file):
    with pytest.raises(UserError, match=r"needs a GPU.*model\.scan=auto"):
        plan("mingru", text_file, model__scan="pallas_mosaic")


def test_a_full_mingru_step_with_the_fused_scan_lowers_for_a_tpu(monkeypatch):
    device = jax.sharding.AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
    grid = jax.sharding.AbstractMesh(
        (4, 2), ("data", "fsdp"), (jax.sharding.AxisType.Auto,) * 2, abstract_device=device
    )
    mesh = Mesh()
    vars(mesh).update(grid=grid, size=8, _shards=2, replicated=jax.NamedSharding(grid, jax.P()))
    sizes = {"vocab_size": 50257, "d_model": 384, "d_inner": 768, "d_ff": None, "n_layers": 6, "tie_head": True}
    blueprint = small_card("mingru", **sizes).blueprint
    (call,) = autotune.calls_of(NextToken(), blueprint, collate([], (1,), Shape(1024)), "bfloat16")
    choices = {call.name: kernels.candidates(call, "tpu", False)[0]}
    stepper = Stepper(blueprint, OptimConfig(), mesh, "bfloat16", carried_shape=(1, 4), choices=choices)
    lowered = stepper.trace(collate([], (1, 4), Shape(1024))).lower(lowering_platforms=("tpu",))
    assert lowered.as_text().count("tpu_custom_call") == 2 * 6


@pytest.mark.parametrize(("fused_seconds", "is_advised"), [(1.0, True), (3.0, False)])
def test_dropping_dropout_is_advised_only_where_a_fused_kernel_is_faster(fused_seconds, is_advised, capsys):
    class Chooser:
        def choose(self, call, names):
            return autotune.Choice(names[0], fused_seconds) if names else autotune.Choice("auto", 2.0)

    call = kernels.Call("attention", "attention, dropout", (None,), {"rate": 0.1})
    assert autotune.choose(Chooser(), call, ["tokamax"]) == "auto"
    assert ("model.attention_dropout=0" in capsys.readouterr().err) == is_advised
