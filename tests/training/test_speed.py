import types

import pytest

from jaxlm.data.batch import Shape, collate
from jaxlm.training.flops import peak_flops, step_flops
from tests.helpers import curve, small_card, train


@pytest.mark.parametrize(
    ("family", "options", "blocks"), [("transformer", {}, 2), ("recursive", {"routing": "fixed"}, 7)]
)
def test_flops_are_six_a_matrix_weight_and_token_plus_attention(family, options, blocks):
    width, d_ff, vocab, length = 16, 24, 34, 8
    per_token = 6 * (blocks * (4 * width**2 + 2 * width * d_ff + 2 * length * width) + width * vocab)
    batch = collate([], (3, 2), Shape(length))
    assert step_flops(small_card(family, **options).blueprint, batch) == 3 * 2 * length * per_token


@pytest.mark.slow
def test_a_run_logs_its_utilisation_and_writes_a_trace(text_file, tmp_path):
    plan, _ = train("tiny", tmp_path, text_file, train__peak_tflops=1e-3, train__profile_at=5)
    per_token = step_flops(plan.card.blueprint, collate([], (1,), Shape(16))) / 16
    expected = curve(tmp_path, "tokens_per_second")[2] * per_token / 1e9
    assert curve(tmp_path, "mfu")[2] == pytest.approx(expected, rel=0.01)
    assert curve(tmp_path, "flops") == {step: step * 4 * 16 * per_token for step in range(7)}
    assert any(tmp_path.glob("profile/**/*.xplane.pb"))


def test_flops_are_the_same_whichever_kernels_run():
    blueprint, batch = small_card("transformer", max_positions=1024).blueprint, collate([], (1,), Shape(1024))
    forms = [{"attention": "plain"}, {"attention": "blockwise"}, {"attention": "cudnn"}, {"scan_layers": True}]
    assert len({step_flops(blueprint.with_options(**options), batch) for options in forms}) == 1


@pytest.mark.parametrize(
    ("kind", "peak"),
    [("TPU v5e", 197), ("TPU v5 lite", 197), ("TPU v5", 459), ("NVIDIA RTX A1000", 0), ("NVIDIA A100-SXM4-40GB", 312)],
)
def test_peaks_go_by_whole_words(kind, peak, monkeypatch):
    monkeypatch.setattr("jax.devices", lambda: [types.SimpleNamespace(device_kind=kind)])
    assert peak_flops(0, "bfloat16") == peak * 1e12
