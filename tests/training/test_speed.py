import pytest

from jaxlm.data.batch import Shape, collate
from jaxlm.training.speed import step_flops
from tests.helpers import curve, small_card, train


@pytest.mark.parametrize(
    ("family", "options", "blocks"), [("transformer", {}, 2), ("recursive", {"routing": "fixed"}, 7)]
)
def test_flops_are_six_a_matrix_weight_and_token_plus_attention(family, options, blocks):
    width, d_ff, vocab, length = 16, 24, 34, 8
    per_token = 6 * (blocks * (4 * width**2 + 2 * width * d_ff + 2 * length * width) + width * vocab)
    batch = collate([], (3, 2), Shape(length))
    assert step_flops(small_card(family, **options).blueprint, batch) == 3 * 2 * length * per_token


def test_a_run_logs_its_utilisation_and_writes_a_trace(text_file, tmp_path):
    plan, _ = train("tiny", tmp_path, text_file, train__peak_tflops=1e-3, train__profile_at=5)
    per_token = step_flops(plan.card.blueprint, collate([], (1,), Shape(16))) / 16
    expected = curve(tmp_path, "tokens_per_second")[2] * per_token / 1e9
    assert curve(tmp_path, "mfu")[2] == pytest.approx(expected, rel=0.01)
    assert any(tmp_path.glob("profile/**/*.xplane.pb"))
