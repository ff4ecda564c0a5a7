"""What XLA's GPU compiler makes of a step. GPT-2 has 124M parameters, bfloat16 and no dropout."""

import json
import re

import pytest
from compile_for_gpus import FULL, forecast

from tests.helpers import finish, start, train_flags

pytestmark = [pytest.mark.slow, pytest.mark.gpu_compiler]


@pytest.mark.parametrize(
    ("case", "utilisation", "kernels"),
    [
        ("mingru-32x1024", 0.31, {"scan": "pallas_mosaic"}),
        ("gpt2-16x1024", 0.40, {"attention": "tokamax"}),
        ("delta", 0.16, {"delta": "pallas_gpu"}),
        ("chat", 0.15, {"attention": "tokamax"}),
    ],
)
def test_a_full_sized_step_moves_few_bytes_on_an_h100(case, utilisation, kernels):
    found = forecast(FULL[case])
    print(found)
    assert (found["precision"], found["fits"], found["kernels"]) == ("bfloat16", True, kernels)
    assert utilisation < found["modelled_utilisation"] < 0.8
    assert 1e9 < found["scratch_bytes_per_device"] < 12e9


def test_gpt2s_scratch_memory_at_a_long_context():
    assert 1e9 < forecast(FULL["gpt2-2x8192"])["scratch_bytes_per_device"] < 10e9


def test_gpt2s_collectives_on_eight_h100s():
    found = forecast(FULL["gpt2-128x1024-fsdp"])
    print(found)
    assert 0.7e9 < found["collective_bytes"] < 2e9
    assert found["scratch_bytes_per_device"] < 9e9


def test_mingru_on_eight_h100s_sends_its_gradient_once():
    found = forecast(FULL["mingru-8"])
    assert (found["kernels"], found["devices"]) == ({"scan": "pallas_mosaic"}, 8)
    assert found["collective_bytes"] == pytest.approx(4 * found["parameters"], rel=0.01)


def test_the_plan_says_what_dropout_costs(text_file, tmp_path):
    changes = {"model__dropout": 0.1, "model__d_model": 128, "model__n_heads": 2, "data__seq_len": 1024}
    flags = [*train_flags("tiny", tmp_path, text_file, **changes), "--dry_run", "--target=a100"]
    _, err = finish(start("train", flags))
    found = re.search(r"Dropout keeps attention from the fused kernels: .* ([\d.]+) ms .* ([\d.]+) ms", err)
    assert float(found[1]) > float(found[2]) and "model.attention_dropout=0" in err


def test_a_small_card_says_what_does_not_fit_and_which_kernel_stands_in(text_file, tmp_path):
    changes = {"train__batch_size": 2**21, "model__attention": "cudnn", "model__dropout": 0}
    flags = [*train_flags("tiny", tmp_path, text_file, **changes), "--dry_run", "--json", "--target=rtx4060"]
    out, err = finish(start("train", flags))
    assert not json.loads(out)["fits"] and "cudnn cannot be compiled without its GPU" in err


def test_a_hybrid_of_every_mixer_compiles_for_eight_h100s(documents_file, tmp_path):
    changes = {"model__mixers": "mingru,minlstm,attention,window,delta", "model__n_layers": 5, "model__d_model": 128}
    changes |= {"data__seq_len": 256, "train__batch_size": 8, "parallel__fsdp": 8}
    flags = [*train_flags("hybrid", tmp_path, documents_file, **changes), "--dry_run", "--json", "--target=h100:8"]
    found = json.loads(finish(start("train", flags))[0])
    assert found["kernels"] == {"scan": "pallas_mosaic", "attention": "tokamax", "delta": "pallas_gpu"}
    assert found["collective_bytes"] < 4 * 4 * found["parameters"]
