"""LoRA runs: their adapters in PEFT, their small checkpoints, and their model cards."""

import json
import re
import shutil

import numpy as np
import pytest

import jaxlm
from jaxlm.errors import UserError
from jaxlm.store.workdir import read_metrics
from tests import oracles
from tests.helpers import assert_same_run, curve, exported, plan, snapshot, train

peft = pytest.importorskip("peft")
IDS = [[5, 9, 40, 31, 7]]


def lora(base, **changes):
    return {"model__pretrained": str(base), "model__lora_rank": 2, "model__lora_alpha": 5.0} | changes


@pytest.fixture(scope="module")
def llama_run(pairs_file, tmp_path_factory):
    """Beside its base, which is in bfloat16."""
    folder = tmp_path_factory.mktemp("lora")
    oracles.save_random_model("llama", folder / "base").bfloat16().save_pretrained(folder / "base")
    train("gpt2", folder / "run", pairs_file, **lora(folder / "base"))
    return folder / "run"


def assert_peft_agrees(kind, base, run):
    inputs = (IDS, IDS) if kind in ("t5", "bart") else (IDS,)
    model = oracles.auto_class(kind).from_pretrained(base, dtype=oracles.torch.float32)
    model.resize_token_embeddings(jaxlm.load(run).model.config.vocab_size)
    plain = oracles.logits(model, *inputs)
    expected = oracles.logits(peft.PeftModel.from_pretrained(model, run / "adapter").eval(), *inputs)
    assert np.abs(expected - plain).max() > 0.01
    for folder in ("model", "adapter"):
        np.testing.assert_allclose(jaxlm.load(run / folder).logits(*inputs), expected, atol=1e-4)


@pytest.mark.filterwarnings("error:.*(missing adapter keys|fan_in_fan_out|Unexpected keyword)")
def test_peft_opens_our_adapter_and_we_open_its(llama_run, tmp_path):
    assert_peft_agrees("llama", llama_run.parent / "base", llama_run)
    model = oracles.auto_class("llama").from_pretrained(llama_run.parent / "base", dtype=oracles.torch.float32)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=3, init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path)
    np.testing.assert_allclose(jaxlm.load(tmp_path).logits(IDS), oracles.logits(adapted, IDS), atol=1e-4)


@pytest.mark.filterwarnings("error:.*(missing adapter keys|fan_in_fan_out|Unexpected keyword)")
@pytest.mark.parametrize(
    ("kind", "changes", "modules"),
    [
        ("gpt2", {"model__lora_targets": "attn", "tokenizer__special_tokens": "<x>"}, 4),
        ("t5", {"model__lora_targets": "q,value"}, 2),
        pytest.param("bart", {}, 6, marks=pytest.mark.slow),
    ],
)
def test_other_families_and_chosen_layers(kind, changes, modules, pairs_file, tmp_path):
    oracles.save_random_model(kind, tmp_path / "base")
    changes = lora(tmp_path / "base", train__export="last", data__validation_fraction=0, **changes)
    train("gpt2", tmp_path / "run", pairs_file, **changes)
    assert len(json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())["target_modules"]) == modules
    assert_peft_agrees(kind, tmp_path / "base", tmp_path / "run")


def test_a_target_that_names_no_layer_is_refused(llama_run, pairs_file):
    with pytest.raises(UserError, match=r"'proj', which names no layer.*q_proj"):
        plan("gpt2", pairs_file, **lora(llama_run.parent / "base", model__lora_targets="proj"))


def test_a_checkpoint_refers_to_its_base_which_may_move_but_not_change(llama_run, pairs_file, tmp_path):
    base = shutil.copytree(llama_run.parent / "base", tmp_path / "base")
    train("gpt2", tmp_path / "run", pairs_file, stop_after=3, **lora(base))
    names = (tmp_path / "run/checkpoints/3/state/_METADATA").read_text()
    assert "adapter.down" in names and "kernel" not in names and "embedding" not in names

    base.rename(tmp_path / "moved")
    before = snapshot(tmp_path / "run")
    with pytest.raises(UserError, match="needs its base"):
        train("gpt2", tmp_path / "run", pairs_file, **lora(base))
    oracles.save_random_model("llama", base)  # unrounded
    with pytest.raises(UserError, match="not those that this LoRA run began with"):
        train("gpt2", tmp_path / "run", pairs_file, **lora(base))
    assert snapshot(tmp_path / "run") == before

    train("gpt2", tmp_path / "run", pairs_file, **lora(tmp_path / "moved"))
    assert_same_run(tmp_path / "run", llama_run)
    (weights := tmp_path / "run/adapter/adapter_model.safetensors").write_bytes(b"")
    train("gpt2", tmp_path / "run", pairs_file, **lora(tmp_path / "moved"))
    assert weights.read_bytes() == (llama_run / "adapter/adapter_model.safetensors").read_bytes()


def test_frozen_bfloat16_weights_stay_so(llama_run, pairs_file, tmp_path):
    changes = lora(llama_run.parent / "base", train__precision="bf16", train__export_dtype="source")
    train("gpt2", tmp_path, pairs_file, stop_after=3, **changes)
    train("gpt2", tmp_path, pairs_file, **changes)
    large = sum(x.size for x in exported(tmp_path).values() if x.ndim == 2)
    wide, narrow = (read_metrics(run)[0]["state_bytes_per_device"] for run in (llama_run, tmp_path))
    assert wide - narrow == 2 * large
    assert {x.dtype.name for x in exported(tmp_path).values()} == {"bfloat16"}
    assert curve(tmp_path) == pytest.approx(curve(llama_run), rel=0.01)


@pytest.mark.parametrize("folder", ["model", "adapter"])
def test_the_model_card_has_the_run_and_snippets_that_work(folder, llama_run, monkeypatch):
    text = (llama_run / folder / "README.md").read_text()
    losses = curve(llama_run, "eval/loss")
    for fact in ("`base`", "`pairs.jsonl`", "`model.lora_rank` | 2", f"{losses[0]:.4f}", f"{min(losses.values()):.4f}"):
        assert fact in text
    assert str(llama_run.parent.parent) not in text
    monkeypatch.chdir(llama_run / folder)
    ours, theirs = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(ours + theirs, found := {})
    assert isinstance(found["model"], peft.PeftModel) == (folder == "adapter")
