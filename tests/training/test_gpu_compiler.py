"""What XLA's GPU compiler makes of a step. GPT-2 has 124M parameters, bfloat16 and no dropout."""

import json

import pytest
from compile_for_gpus import forecast

from tests.helpers import finish, start, train_flags

pytestmark = [pytest.mark.slow, pytest.mark.gpu_compiler]


@pytest.mark.parametrize(("case", "limit"), [("gpt2-16x1024", 9e9), ("gpt2-2x8192", 10e9)])
def test_gpt2s_scratch_memory_on_an_h100(case, limit):
    found = forecast(case)
    print(found)
    assert (found["precision"], found["fits"]) == ("bfloat16", True) and found["parameters"] > 124e6
    assert 1e9 < found["scratch_bytes_per_device"] < limit


def test_gpt2s_collectives_on_eight_h100s():
    found = forecast("gpt2-128x1024-fsdp")
    print(found)
    assert 0.7e9 < found["collective_bytes"] < 2e9
    assert found["scratch_bytes_per_device"] < 9e9


@pytest.mark.parametrize("count", [1, 8])
def test_mingru_compiles_with_the_fused_scan(count):
    found = forecast(f"mingru:full-{count}")
    print(found)
    assert (found["kernels"], found["devices"]) == ({"scan": "pallas_mosaic"}, count)
    assert found["collective_bytes"] == pytest.approx(0 if count == 1 else 4 * found["parameters"], rel=0.01)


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
    assert found["kernels"] == {"scan": "pallas_mosaic", "attention": "plain", "delta": "chunked"}
    assert found["collective_bytes"] < 4 * 4 * found["parameters"]
