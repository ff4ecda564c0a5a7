"""`jaxlm hybridize`: its first weights, its loss, its choice of layers, and the command."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import hybridize
from jaxlm.config import freeze
from jaxlm.conversion import choose, compare, weights
from jaxlm.data.batch import Piece, Shape, collate
from jaxlm.models.params import TEACHER, params_of
from jaxlm.objectives.base import score
from jaxlm.objectives.match_attention import MatchAttention
from jaxlm.training.loop import Trainer
from jaxlm.training.plan import make_plan
from tests.helpers import assert_same_run, curve, random_weights, sentences, small_card, small_lm, write_jsonl

IDS = np.random.default_rng(0).integers(0, 30, 21)
ROW = collate([[Piece(IDS[:-1], IDS[1:])]], (1,), Shape(20))


@pytest.mark.parametrize("family", ["llama", "transformer"])
def test_a_mingru_that_forgets_at_once_starts_as_attention_to_one_token(family):
    teacher = small_card(family).blueprint
    params = random_weights(teacher)
    hybrid = weights.hybrid_of(teacher, "mingru", [1])
    started = weights.started(hybrid, params)
    started |= {f"blocks.1.recurrence.{gate}.bias": np.full(16, 30, np.float32) for gate in ("gate", "out_gate")}
    first_tokens = IDS[:, None]
    got, wanted = hybrid.build(started).logits(first_tokens), teacher.build(params).logits(first_tokens)
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_the_fitting_loss_is_pytorchs_relative_error(tmp_path):
    import transformers

    from tests.oracles import open_strictly, torch

    teacher, student = small_lm("llama"), small_lm("hybrid_llama", recurrent_blocks=(1,))
    teacher.save(tmp_path / "teacher")
    student.save(tmp_path / "student")
    theirs, seen = open_strictly("llama", tmp_path / "teacher").double(), {}
    block = theirs.model.layers[1]
    block.input_layernorm.register_forward_hook(lambda layer, inputs, output: seen.update(x=inputs[0]))
    block.self_attn.register_forward_hook(lambda layer, inputs, output: seen.update(wanted=output[0]))
    theirs(torch.tensor(IDS[None, :-1]))
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "student", trust_remote_code=True).double()
    ours.blocks[1].register_forward_pre_hook(lambda layer, inputs: (seen["x"], inputs[1]))
    ours.blocks[1].recurrence.register_forward_hook(lambda layer, inputs, output: seen.update(got=output))
    ours(torch.tensor(IDS[None, :-1]))
    expected = (seen["got"] - seen["wanted"])[:, 1:].square().sum() / seen["wanted"][:, 1:].square().sum()

    blueprint = small_card("hybrid_llama", recurrent_blocks=(1,)).blueprint
    blueprint = dataclasses.replace(blueprint, teacher=small_card("llama").blueprint)
    params = params_of(student.model) | {TEACHER + name: x for name, x in params_of(teacher.model).items()}
    padded = collate([[Piece(IDS[:-1], IDS[1:])]], (2,), Shape(24))
    total, count = score(MatchAttention(), blueprint, params, padded, "float32").metrics["loss"]
    assert total / count == pytest.approx(expected.item(), rel=1e-4)


def test_a_blocks_harm_is_the_kl_of_the_model_with_only_that_block_replaced():
    teacher = small_card("transformer").blueprint
    params = random_weights(teacher)
    whole = weights.hybrid_of(teacher, "delta", [0, 1])
    params |= weights.started(whole, params)
    wanted = jax.nn.log_softmax(teacher.build(params).logits(ROW.inputs))
    expected = []
    for block in range(2):
        got = jax.nn.log_softmax(weights.hybrid_of(teacher, "delta", [block]).build(params).logits(ROW.inputs))
        expected.append((np.exp(wanted) * (wanted - got)).sum(-1).mean())
    np.testing.assert_allclose(choose.harms(teacher, whole, params, [ROW])[0], expected, rtol=1e-3)


def test_the_cache_is_counted_with_the_recurrent_state():
    hybrid = small_card("hybrid_llama", recurrent_blocks=(0,)).blueprint
    keys_and_values, segments, filled, history_and_memory = 2 * 40 * 8, 40, 1, (3 + 1) * 16
    assert compare.cache_bytes(hybrid, 40) == 4 * (keys_and_values + segments + filled + history_and_memory)


def test_fitting_costs_the_teachers_blocks_and_the_recurrences(tmp_path, documents_file):
    small_lm("llama").save(tmp_path / "teacher")
    small_lm("hybrid_llama", recurrent_blocks=(1,)).save(tmp_path / "student")
    config = {
        "model": {"family": "hybrid_llama", "pretrained": str(tmp_path / "student"), "frozen": "recurrence_norm"},
        "objective": {"name": "match_attention", "teacher": str(tmp_path / "teacher")},
        "data": {"train": str(documents_file), "seq_len": 20},
        "train": {"steps": 1},
    }
    width, d_ff, length = 16, 24, 20
    rotation = 3 * 8**2  # two heads of queries and one of keys
    teacher = 2 * (3 * width**2 + rotation + 3 * width * d_ff + 2 * length * width)
    recurrence = (3 * 2 + 3) * width**2  # the three projections in pass no gradient back
    assert make_plan(freeze(config, {})).step_flops(ROW) == 2 * length * (teacher + recurrence)


def flags(tmp_path, data, workdir, *more):
    paths = [f"--model={tmp_path / 'teacher'}", f"--data={data}", f"--workdir={tmp_path / workdir}"]
    return [*paths, "--tokens=2000", "--config.data.seq_len=16", *more]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "mixer"), [("llama", "mingru"), ("transformer", "delta")])
def test_each_stage_resumes_and_the_result_is_an_ordinary_model(
    family, mixer, tmp_path, documents_file, monkeypatch, capsys
):
    small_lm(family).save(tmp_path / "teacher")
    whole = tmp_path / "whole"
    (whole / "start").mkdir(parents=True)  # a user's own
    assert hybridize.main(flags(tmp_path, documents_file, "whole", f"--mixer={mixer}")) == 0
    assert "recall from 32 tokens back" in capsys.readouterr().out
    assert (whole / "start").exists() and "local model `teacher`" in (whole / "model/README.md").read_text()
    for run in (whole / "fitting", whole):
        first, *_, last = curve(run, "eval/loss").values()
        assert last < first
    harm = json.loads((whole / "fitting/harm_by_block.json").read_text())
    lm = jaxlm.load(whole)
    assert lm.model.config.recurrent_blocks == (np.add(harm["text"], harm["recall"]).argmin(),)
    assert lm.generate("a cat", max_new_tokens=4, min_new_tokens=4)[0]

    train, broken = Trainer.train, flags(tmp_path, documents_file, "broken", f"--mixer={mixer}")
    stops = iter([5, None, 7, None])

    def train_and_stop(self, stop_after):
        history = train(self, stop := next(stops))
        if stop:
            raise KeyboardInterrupt
        return history

    monkeypatch.setattr(Trainer, "train", train_and_stop)
    assert [hybridize.main(broken) for _ in range(3)] == [130, 130, 0]
    assert_same_run(whole, tmp_path / "broken")
    assert hybridize.main([*broken, "--keep=0"]) == 2
    assert "in 1 of 2 layers" in capsys.readouterr().err

    monkeypatch.undo()
    shutil.copytree(whole / "fitting", tmp_path / "other/fitting")
    other = flags(tmp_path, documents_file, "other", f"--mixer={mixer}", "--config.train.batch_size=4")
    assert hybridize.main(other) == 0
    assert "Stage 1 of 3 is done" in capsys.readouterr().err

    other += ["--tokens=3000", f"--data={write_jsonl(tmp_path / 'more.jsonl', sentences(60, seed=1))}"]
    assert hybridize.main(other) == 2 and "--new_data" in capsys.readouterr().err
    assert hybridize.main([*other, "--new_data"]) == 0


@pytest.mark.parametrize(
    ("family", "flag", "message"),
    [
        ("mingru", "--keep=0.5", "takes GPT-2 and the Llama family"),
        ("llama", "--keep=50", "from 0 to below 1"),
        ("llama", "--keep=0.9", "keeps all 2"),
        ("llama", "--config.objective.name=dpo", "sets objective.name itself"),
        ("llama", "--config.optim.learning_rat=1", "optim.learning_rate"),
        ("llama", "--config.tokenizer.special_tokens=<new>", "would add tokens"),
        ("llama", "--data=absent.txt", "absent.txt"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(family, flag, message, tmp_path, documents_file, capsys):
    small_lm(family).save(tmp_path / "teacher")
    assert hybridize.main(flags(tmp_path, documents_file, "run", flag)) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
