"""LoRA runs: their adapters in PEFT, their small checkpoints, and their model cards."""

import json
import re
import shutil

import numpy as np
import pytest
import transformers
from flax import nnx

import jaxlm
from jaxlm.errors import UserError
from jaxlm.models import FAMILIES, Model, ModelConfig, Output
from jaxlm.models.params import params_of
from jaxlm.store.workdir import read_metrics
from tests import oracles
from tests.helpers import assert_same_run, curve, exported, plan, sentences, snapshot, train, write_jsonl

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
    inputs = (IDS, IDS) if kind in ("t5", "flan-t5", "bart") else (IDS,)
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


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*(missing adapter keys|fan_in_fan_out|Unexpected keyword)")
@pytest.mark.parametrize(
    ("kind", "changes", "modules"),
    [
        ("gpt2", {"model__lora_targets": "attn", "tokenizer__special_tokens": "<x>"}, 4),
        ("t5", {"model__lora_targets": "q,value"}, 2),
        pytest.param("flan-t5", {"tokenizer__special_tokens": "<x>"}, 7, marks=pytest.mark.slow),
        pytest.param("bart", {"tokenizer__special_tokens": "<x>"}, 6, marks=pytest.mark.slow),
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
    (tmp_path / "moved").rename(base.with_name("again"))
    train("gpt2", tmp_path / "run", pairs_file, **lora(tmp_path / "again"))  # though it has finished
    shutil.copytree(tmp_path / "run/adapter", tmp_path / "shared/adapter")
    shared = jaxlm.load(tmp_path / "shared/adapter")
    np.testing.assert_allclose(shared.logits(IDS), jaxlm.load(llama_run).logits(IDS), atol=1e-5)
    (tmp_path / "again").rename(tmp_path / "moved")
    (weights := tmp_path / "run/adapter/adapter_model.safetensors").write_bytes(b"")
    train("gpt2", tmp_path / "run", pairs_file, **lora(tmp_path / "moved"))
    assert weights.read_bytes() == (llama_run / "adapter/adapter_model.safetensors").read_bytes()


@pytest.mark.slow
def test_frozen_bfloat16_weights_stay_so(llama_run, pairs_file, tmp_path):
    changes = lora(llama_run.parent / "base", train__precision="bf16", train__export_dtype="source")
    train("gpt2", tmp_path, pairs_file, stop_after=3, **changes)
    train("gpt2", tmp_path, pairs_file, **changes)
    card = (tmp_path / "model/README.md").read_text()
    assert "no scores" in card and f"{min(curve(tmp_path, 'eval/loss').values()):.4f}" not in card
    large = sum(x.size for x in exported(tmp_path).values() if x.ndim == 2)
    wide, narrow = (read_metrics(run)[0]["state_bytes_per_device"] for run in (llama_run, tmp_path))
    assert wide - narrow == 2 * large
    assert {x.dtype.name for x in exported(tmp_path).values()} == {"bfloat16"}
    assert curve(tmp_path) == pytest.approx(curve(llama_run), rel=0.01)

    train("gpt2", tmp_path, pairs_file, **changes | {"train__export_dtype": "float32"})
    assert {x.dtype.name for x in exported(tmp_path).values()} == {"float32"}
    assert f"{min(curve(tmp_path, 'eval/loss').values()):.4f}" in (tmp_path / "model/README.md").read_text()


@pytest.mark.slow
def test_the_full_chat_recipe_exports_what_it_scored(llama_run, pairs_file, tmp_path):
    changes = {"model__pretrained": str(llama_run.parent / "base"), "optim__learning_rate": 2e-4, "train__steps": 3}
    train("chat:full", tmp_path, pairs_file, data__seq_len=64, **changes)
    losses = curve(tmp_path, "eval/loss")
    assert losses[3] < losses[0]
    loss = jaxlm.load(tmp_path).evaluate(pairs_file, split="validation")["loss"]
    assert loss == pytest.approx(losses[3], abs=1e-5)


@pytest.mark.parametrize("folder", ["model", "adapter"])
def test_the_model_card_has_the_run_and_snippets_that_work(folder, llama_run, monkeypatch):
    text = (llama_run / folder / "README.md").read_text()
    losses = curve(llama_run, "eval/loss")
    for fact in ("`base`", "`pairs.jsonl`", "`model.lora_rank` | 2", f"{losses[0]:.4f}", f"{min(losses.values()):.4f}"):
        assert fact in text
    for path in (llama_run / folder).iterdir():
        assert str(llama_run.parent.parent).encode() not in path.read_bytes(), path
    monkeypatch.chdir(llama_run / folder)
    ours, theirs = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(ours + theirs, found := {})
    assert isinstance(found["model"], peft.PeftModel) == (folder == "adapter")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_adapter_follows_its_workdir_and_refuses_another_base(llama_run, tmp_path):
    expected = jaxlm.load(llama_run).logits(IDS)
    run = shutil.copytree(llama_run, tmp_path / "run")
    np.testing.assert_allclose(jaxlm.load(run / "adapter").logits(IDS), expected, atol=1e-5)

    adapter = shutil.copytree(run / "adapter", tmp_path / "published/adapter")
    with pytest.raises(UserError, match="base_model_name_or_path"):
        jaxlm.load(adapter)
    base = shutil.copytree(llama_run.parent / "base", tmp_path / "base")
    np.testing.assert_allclose(jaxlm.load(adapter).logits(IDS), expected, atol=1e-5)
    edit_json(base / "config.json", rope_parameters={"rope_theta": 500.0})
    with pytest.raises(UserError, match=r"rope_theta was 10000\.0 and is now 500\.0"):
        jaxlm.load(adapter)
    oracles.save_random_model("llama", base)  # unrounded
    with pytest.raises(UserError, match="its weights have changed"):
        jaxlm.load(adapter)
    np.testing.assert_allclose(jaxlm.load(run / "adapter").logits(IDS), expected, atol=1e-5)


def test_an_adapter_keeps_to_its_bases_commit(llama_run, pairs_file, hub, tmp_path):
    def publish(folder):
        return hub.publish("harbour/base", {x.name: x.read_bytes() for x in folder.iterdir()}, kind="models")

    commit = publish(llama_run.parent / "base")
    train("gpt2", tmp_path / "run", pairs_file, **lora("harbour/base"))
    adapter = shutil.copytree(tmp_path / "run/adapter", tmp_path / "adapter")
    assert peft.PeftConfig.from_pretrained(adapter).revision == commit
    assert commit in (adapter / "README.md").read_text()
    publish(llama_run / "model")
    np.testing.assert_allclose(jaxlm.load(adapter).logits(IDS), jaxlm.load(llama_run).logits(IDS), atol=1e-5)


def test_a_saved_model_keeps_its_scores_only_while_it_is_unchanged(llama_run, tmp_path):
    def has_score(**options):
        lm.save(tmp_path, **options)
        return f"{min(curve(llama_run, 'eval/loss').values()):.4f}" in (tmp_path / "README.md").read_text()

    lm = jaxlm.load(llama_run)
    assert has_score() and not has_score(dtype="bfloat16")
    lm.model.final_norm.scale[...] *= 2
    assert not has_score()
    lm.model.blocks[1].mlp.up = nnx.Linear(16, 24, use_bias=False, rngs=nnx.Rngs(0))
    with pytest.raises(UserError, match=r"blocks\.1\.mlp\.up was .* and is now a flax"):
        has_score()


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}{% endif %}"
)
START, END, SPARE = 300, 301, 302


def save_base_with_spare_tokens(folder, eos="<|endoftext|>", are_alike=True):
    """As Qwen's bases are: ChatML's tokens are there, and their rows were never trained."""
    model = oracles.save_random_model("llama", folder, tie_word_embeddings=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, chat_template=CHATML)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<|spare|>"], special_tokens=True)
    table = model.resize_token_embeddings(len(tokenizer), mean_resizing=False).weight.data
    table[START:] = table[0] / 3 if are_alike else table[[1, 2, 3]].flip(1)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(eos)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return table.numpy()


def chats(path):
    rows = [[{"role": "user", "content": x}, {"role": "assistant", "content": "the"}] for x in sentences(60, most=3)]
    return write_jsonl(path, [{"messages": turns} for turns in rows])


@pytest.mark.parametrize(
    ("eos", "are_alike", "trained"),
    [("<|endoftext|>", False, True), ("<|im_end|>", True, True), ("<|im_end|>", False, False)],
)
def test_a_chat_model_whose_rows_look_trained_keeps_them(eos, are_alike, trained, tmp_path):
    save_base_with_spare_tokens(tmp_path, eos, are_alike)
    lines = plan("gpt2", chats(tmp_path / "chats.jsonl"), data__seq_len=64, **lora(tmp_path)).data.describe()
    assert ("LoRA also trains the rows of '<|im_start|>', '<|im_end|>'" in lines) == trained


@pytest.mark.filterwarnings("error:.*(missing adapter keys|Unexpected keyword)")
def test_a_base_model_learns_to_end_its_turn(tmp_path):
    before = save_base_with_spare_tokens(tmp_path / "base")
    changes = lora(tmp_path / "base", data__seq_len=64, train__steps=30, train__eval_every=30, model__dropout=0)
    train("gpt2", tmp_path / "run", chats(tmp_path / "chats.jsonl"), **changes)
    after = exported(tmp_path / "run")["model.embed_tokens.weight"]
    assert np.flatnonzero((before != after).any(1)).tolist() == [START, END]

    model = peft.PeftModel.from_pretrained(oracles.open_strictly("llama", tmp_path / "base"), tmp_path / "run/adapter")
    lm = jaxlm.load(tmp_path / "run")
    ids = lm.tokenizer(["<|im_start|>user\na cat.<|im_end|>\n<|im_start|>assistant\nthe"]).input_ids
    expected = oracles.logits(model, ids)
    assert expected[0, -1].argmax() == END and expected[0, -1, END] > expected[0, -1, SPARE] + 3
    for folder in ("model", "adapter", "checkpoints/30"):
        np.testing.assert_allclose(jaxlm.load(tmp_path / "run" / folder).logits(ids), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*(missing adapter keys|Unexpected keyword)")
def test_new_tokens_are_learnt_under_an_untied_head(llama_run, tmp_path, monkeypatch):
    rows = [{"prompt": x, "completion": "<yes>"} for x in sentences(60, most=3)]
    changes = lora(llama_run.parent / "base", tokenizer__special_tokens="<yes>,<no>", train__steps=12)
    train("gpt2", tmp_path, data := write_jsonl(tmp_path.with_suffix(".jsonl"), rows), **changes)
    lm = jaxlm.load(tmp_path)
    yes, no = lm.score(["a cat."] * 2, ["<yes>", "<no>"])
    assert yes > no + 1  # frozen, the two rows would be the same
    scores = lm.evaluate(data, split="validation")
    for name in ("loss", "accuracy"):
        assert scores[name] == pytest.approx(curve(tmp_path, f"eval/{name}")[12], abs=1e-5)

    monkeypatch.chdir(tmp_path / "adapter")
    exec("".join(re.findall(r"```python\n(.*?)```", (tmp_path / "adapter/README.md").read_text(), re.S)), found := {})
    ids = [[5, 300, 9, 301]]
    for ours in (lm, jaxlm.load(".")):
        np.testing.assert_allclose(ours.logits(ids), oracles.logits(found["model"], ids), atol=1e-4)


class Stock(Model):
    """Only Flax's own layers."""

    Config = ModelConfig

    def __init__(self, config, *, rngs):
        self.config, self.lm_head = config, None
        self.embed = nnx.Embed(config.vocab_size, 16, rngs=rngs)
        self.plain = nnx.Linear(16, 16, rngs=rngs)
        self.general = nnx.LinearGeneral(16, (2, 8), rngs=rngs)

    def initial_state(self, batch, length):
        return ()

    def __call__(self, tokens, state=None, *, memory=None, key=None):
        x = self.general(nnx.tanh(self.plain(self.embed(tokens.ids))))
        return Output(x.reshape(*tokens.ids.shape, 16), state, {}, {})


def test_flaxs_own_layers_are_adapted(text_file, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "stock", Stock)
    config = {"model": {"family": "stock"}, "data": {"train": str(text_file), "seq_len": 16}}
    config |= {"train": {"steps": 3, "batch_size": 4}, "optim": {"learning_rate": 0.01}}
    base = jaxlm.fit(config, tmp_path / "base", stop_after=0)
    config["model"] |= {"pretrained": str(tmp_path / "base"), "lora_rank": 2}
    tuned = jaxlm.fit(config | {"tokenizer": {"special_tokens": ["the"]}}, tmp_path / "run")
    before, after = params_of(base.model), params_of(tuned.model)
    changed = {name for name in after if not np.array_equal(before[name], after[name])}
    assert changed == {"embed.embedding", "plain.kernel", "general.kernel"}
    loss = tuned.evaluate(text_file, split="validation")["loss"]
    assert loss == pytest.approx(curve(tmp_path / "run", "eval/loss")[3], abs=1e-5)
