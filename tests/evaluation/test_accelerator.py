"""What scoring asks of an accelerator. The CPU poses as a GPU, and runs the portable kernels."""

import jax
import pytest

from jaxlm import evaluate
from jaxlm.evaluation import dataset, scoring
from jaxlm.evaluation.measure import Totals
from jaxlm.ops import kernels, self_check
from jaxlm.parallel import mesh
from tests.helpers import sentences, small_lm, train, write_jsonl

TEXTS = [text[:31] for text in sentences(200, most=40) if len(text) > 31]


@pytest.fixture
def fused(monkeypatch):
    """Gains (rows, dtype, precision) for each call that is offered a fused kernel."""
    calls = set()

    def first_right(call):
        queries = call.shapes[0]
        calls.add((len(queries), queries.dtype.name, kernels.matmul_precision()))
        return "auto"

    monkeypatch.setattr(kernels, "platform", lambda: "gpu")
    monkeypatch.setattr(kernels, "capability", lambda: (9, 0))
    monkeypatch.setattr(self_check, "first_right", first_right)
    return calls


def test_evaluate_and_score_take_large_batches_tensor_cores_and_fused_kernels(request, tmp_path, capsys, monkeypatch):
    file = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    lm = small_lm("llama")
    exact = lm.evaluate(file, seq_len=32)["loss"], lm.score([""] * len(TEXTS), TEXTS)

    fused = request.getfixturevalue("fused")
    lm = small_lm("llama", max_positions=49)  # no program for the CPU is kept for this one
    assert lm.evaluate(file, seq_len=32)["loss"] == pytest.approx(exact[0], rel=0.01)
    assert lm.score([""] * len(TEXTS), TEXTS) == pytest.approx(exact[1], rel=0.01)
    assert all(rows >= len(TEXTS) > 128 for rows, _, _ in fused) and len(fused) == 2
    assert {call[1:] for call in fused} == {("bfloat16", "tensorfloat32")}

    lm.save(tmp_path / "model")
    command = [f"--model={tmp_path / 'model'}", f"--data={file}", "--seq_len=32"]
    assert evaluate.main(command) == 0
    assert "Precision: float32 weights, TF32 products and attention in bfloat16" in capsys.readouterr().err
    with jax.default_matmul_precision("highest"):
        assert evaluate.main(command) == 0
    assert "Precision: float32\n" in capsys.readouterr().err
    assert ("float32", "highest") in {call[1:] for call in fused}
    monkeypatch.setattr(mesh, "compute_dtype", lambda precision: "bfloat16")  # as on a recent GPU
    assert evaluate.main(command) == 0
    assert "Precision: bfloat16" in capsys.readouterr().err


@pytest.mark.parametrize(("dtype", "precision"), [("float32", "float32"), ("bfloat16", None)])
def test_validation_takes_fused_kernels_in_the_runs_precision(dtype, precision, fused, text_file, tmp_path):
    train("tiny", tmp_path, text_file, stop_after=0, train__precision=dtype, data__seq_len=24, model__d_ff=25)
    assert fused == {(4, dtype, precision)}


def test_a_batch_is_read_only_once_the_next_has_started(tmp_path, monkeypatch):
    events = []

    def noting(event, function):
        return lambda *args: events.append(event) or function(*args)

    lm, scorer = small_lm("llama"), dataset.scorer
    monkeypatch.setattr(dataset, "scorer", lambda *args: noting("start", scorer(*args)))
    monkeypatch.setattr(Totals, "add", noting("read", Totals.add))
    lm.evaluate(write_jsonl(tmp_path / "a.jsonl", TEXTS[:24]), seq_len=32)
    monkeypatch.setattr(scoring, "target_scores", noting("start", scoring.target_scores))
    monkeypatch.setattr(scoring.TargetScores, "read", noting("read", scoring.TargetScores.read))
    lm.score([""] * len(TEXTS), TEXTS)
    assert events == 2 * ["start", "start", "read", "start", "read", "read"]
