"""Frozen weights in int8 and nf4, against NumPy's rounding and against the same weights held in float32."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.errors import UserError
from jaxlm.models.params import params_of
from jaxlm.ops import native
from jaxlm.ops.quantized import Quantized, product
from jaxlm.parallel.mesh import Mesh
from jaxlm.training.compilation.program import Program
from jaxlm.training.plan import make_plan
from tests.helpers import (
    assert_same_run,
    curve,
    finish,
    relative_error,
    small_config,
    small_lm,
    start,
    train,
    train_flags,
)

IDS = np.random.default_rng(0).integers(0, 30, (2, 12))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized") / "base"
    small_lm("llama").save(folder)
    return folder


def lora(base, **changes):
    return {"model__pretrained": str(base), "model__lora_rank": 2, "train__export": "last"} | changes


@pytest.mark.parametrize(("kind", "error", "size"), [("int8", 0.01, 0.55), ("nf4", 0.1, 0.3)])
def test_a_matrix_is_small_and_close(kind, error, size):
    matrix = np.random.default_rng(0).normal(size=(256, 40)).astype(np.float32)
    matrix[:, 3] *= 100  # it must not coarsen the other outputs
    held = Quantized.of(matrix, kind, "float32")
    assert sum(x.nbytes for x in jax.tree.leaves(held)) < size * 2 * matrix.size
    assert 0 < relative_error(np.asarray(held)[:, 4:], matrix[:, 4:]) < error


@pytest.mark.parametrize("is_table", [False, True])
@pytest.mark.parametrize("has_compiler", [False, True])
def test_a_few_rows_keep_their_small_channels_beside_a_large_one(is_table, has_compiler, monkeypatch):
    if not has_compiler:
        monkeypatch.setattr(native, "is_available", lambda name: False)
    elif shutil.which("c++"):
        assert native.is_available("product")
    else:
        pytest.skip("needs a C++ compiler")
    rng = np.random.default_rng(0)  # the sizes take several tasks, and leave a rest in every loop
    matrix, rows = rng.normal(size=(301, 1003)).astype(np.float32), rng.normal(size=(3, 301)).astype(np.float32)
    matrix[0], rows[:, 0], rows[2] = 0, 300, 0
    held = Quantized.of(matrix.T if is_table else matrix, "int8", "float32", is_table=is_table)
    kernel = np.asarray(held, np.float64).T if is_table else np.asarray(held, np.float64)
    got, pull_back = jax.vjp(lambda x: product(x, held, is_table=is_table), rows)
    assert relative_error(got, rows @ kernel) < (1e-6 if has_compiler else 0.005)
    assert relative_error(pull_back(got)[0], np.asarray(got) @ kernel.T) < 1e-5


@pytest.mark.parametrize(("family", "options"), [("llama", {"tie_head": True}), ("mingru", {})])
def test_an_int8_model_decodes_as_its_export_does(family, options, tmp_path):
    whole = small_lm(family, **options)
    whole.save(tmp_path / "in")
    lm = jaxlm.load(tmp_path / "in", dtype="int8")
    matrices = [x for name, x in params_of(lm.model).items() if name.endswith(("kernel", "embedding"))]
    assert {x.codes.dtype.name for x in matrices} == {"int8"}
    assert 0 < relative_error(lm.logits(IDS), whole.logits(IDS)) < 0.05
    lm.save(tmp_path / "out")
    exported = jaxlm.load(tmp_path / "out")
    np.testing.assert_allclose(lm.logits(IDS), exported.logits(IDS), atol=1e-4)
    assert lm.generate_ids(IDS.tolist(), max_new_tokens=8) == exported.generate_ids(IDS.tolist(), max_new_tokens=8)


@pytest.mark.parametrize(("kind", "loops"), [("int8", False), ("nf4", True)])
def test_the_export_is_what_the_run_scored(kind, loops, base, documents_file, tmp_path):
    keys = lora(base, model__frozen_dtype=kind, model__scan_layers=loops)
    run, broken = tmp_path / "run", tmp_path / "broken"
    train("tiny", run, documents_file, **keys)
    lm, losses = jaxlm.load(run), curve(run, "eval/loss")
    assert losses[6] < losses[0]
    assert lm.evaluate(documents_file, split="validation")["loss"] == pytest.approx(losses[6], abs=1e-4)
    np.testing.assert_allclose(jaxlm.load(run / "checkpoints/6").logits(IDS), lm.logits(IDS), atol=1e-5)
    # The adapter opens over the base as it is stored, which is another model.
    assert relative_error(jaxlm.load(run / "adapter").logits(IDS), lm.logits(IDS)) > 1e-3
    assert "no scores" in (run / "adapter/README.md").read_text()

    train("tiny", broken, documents_file, stop_after=2, **keys)
    with pytest.raises(UserError, match="frozen_dtype"):
        train("tiny", broken, documents_file, **keys | {"model__frozen_dtype": "auto"})
    train("tiny", broken, documents_file, **keys)
    assert_same_run(run, broken)


def test_it_needs_a_frozen_base(base, documents_file, tmp_path):
    with pytest.raises(UserError, match=r"needs model\.pretrained"):
        train("tiny", tmp_path, documents_file, model__frozen_dtype="int8", model__lora_rank=2)
    with pytest.raises(UserError, match=r"needs model\.lora_rank"):
        train("tiny", tmp_path, documents_file, model__frozen_dtype="int8", model__pretrained=str(base))


def test_a_dry_run_counts_the_codes_and_downloads_no_weights(base, hub, documents_file, tmp_path):
    hub.publish("someone/base", {path.name: path.read_bytes() for path in base.iterdir()}, kind="models")

    def weight_bytes(kind):
        config = small_config("tiny", documents_file, **lora("someone/base", model__frozen_dtype=kind))
        plan = make_plan(config, is_dry_run=True)
        return Program(plan, Mesh()).stepper.memory()["weights"]

    inputs, outputs = np.array([(16, 16), (16, 8), (16, 8), (16, 16), (16, 24), (16, 24), (24, 16)]).T
    saved_in_a_block = (3 * inputs * outputs - 4 * outputs).sum()
    assert weight_bytes("float32") - weight_bytes("int8") == 2 * saved_in_a_block
    assert "config.json" in hub.downloads and "model.safetensors" not in hub.downloads


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind"), [("qwen3_5", "nf4"), ("gemma3", "int8"), ("lfm2", "auto"), ("gpt_neox", "int8")]
)
def test_fsdp_gives_one_devices_curve(family, kind, documents_file, tmp_path, unoptimised_subprocesses):
    pattern = {} if family == "gpt_neox" else {"full_every": 2}
    small_lm(family, n_layers=4, **pattern).save(tmp_path / "base")
    keys = lora(tmp_path / "base", model__frozen_dtype=kind, model__scan_layers=family != "gemma3")
    keys |= {"tokenizer__special_tokens": ["<yes>"], "optim__learning_rate": 0.002}  # 0.01 magnifies rounding
    train("tiny", tmp_path / "one", documents_file, **keys)
    finish(start("train", train_flags("tiny", tmp_path / "four", documents_file, parallel__fsdp=2, **keys), 4))
    for key in ("train/loss", "eval/loss"):
        assert curve(tmp_path / "four", key) == pytest.approx(curve(tmp_path / "one", key), abs=1e-4)
    assert json.loads((tmp_path / "four/config.json").read_text())["parallel"]["fsdp"] == 2
