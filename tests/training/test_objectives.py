"""DPO, distillation and a user's own loss, against the same losses in PyTorch and against unbroken runs."""

import dataclasses
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import plugins
from jaxlm.data.batch import Piece, Shape, collate
from jaxlm.data.text.tokenizer import EOS
from jaxlm.errors import UserError
from jaxlm.models.params import params_of
from jaxlm.objectives import Loss, NextToken
from jaxlm.objectives.base import score
from jaxlm.objectives.distill import Distill
from jaxlm.objectives.own import REGISTERED
from jaxlm.store.checkpoints import read_weights
from tests.helpers import (
    assert_same_run,
    curve,
    finish,
    plan,
    random_weights,
    relative_error,
    sentences,
    small_card,
    small_config,
    small_lm,
    start,
    train,
    train_flags,
    write_jsonl,
)

ROWS = [{"prompt": f"{x[:8]}:", "chosen": " yes.", "rejected": f" {x[-9:]}"} for x in sentences(12)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objectives") / "base"
    small_lm("llama").save(folder)
    return folder


def dpo(base, **changes):
    keys = {"objective__name": "dpo", "model__pretrained": str(base)}  # with dropout, which DPO turns off
    return keys | {"data__seq_len": 32, "data__batching": "auto", "train__export": "last"} | changes


def distill(teacher, **changes):
    return {"objective__name": "distill", "objective__teacher": str(teacher)} | changes


def test_dpo_gives_pytorchs_curve(base, tmp_path):
    from tests.oracles import open_strictly, torch

    keys = {"data__shuffle": False, "data__validation_fraction": 0, "train__batch_size": 2}
    keys |= {"train__accumulation_steps": 2, "optim__clip_norm": 0, "optim__weight_decay": 0, "objective__beta": 0.3}
    keys |= {"optim__schedule": "constant", "optim__learning_rate": 1e-3, "optim__beta2": 0.999}
    train("tiny", tmp_path / "run", write_jsonl(tmp_path / "rows.jsonl", ROWS), **dpo(base, **keys))

    tokenizer = jaxlm.load(base).tokenizer
    model, reference = (open_strictly("llama", base).double() for _ in range(2))

    def log_probability(model, row, side):
        prompt, reply = tokenizer(row["prompt"]).input_ids, tokenizer(row[side]).input_ids
        ids = torch.tensor([*prompt, *reply, tokenizer.eos_token_id])
        logs = model(ids[None, :-1]).logits[0].log_softmax(-1)
        return logs.gather(1, ids[1:, None])[len(prompt) - 1 :].sum()

    def reward(row, side):
        return 0.3 * (log_probability(model, row, side) - log_probability(reference, row, side).detach())

    optimizer, losses, margins = torch.optim.Adam(model.parameters(), 1e-3), [], []
    for step in range(6):
        margin = torch.stack([reward(x, "chosen") - reward(x, "rejected") for x in ROWS[step % 3 * 4 :][:4]])
        loss = -torch.nn.functional.logsigmoid(margin).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        margins.append(margin.mean().item())
    assert losses[-1] < 0.6
    assert list(curve(tmp_path / "run").values()) == pytest.approx(losses, abs=1e-4)
    assert list(curve(tmp_path / "run", "train/margin").values()) == pytest.approx(margins, abs=1e-3)


def test_dpo_under_lora_holds_no_second_model_and_resumes(base, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    keys = dpo(base, model__lora_rank=2, model__scan_layers=True, tokenizer__special_tokens=["<yes>"])
    whole = train("tiny", tmp_path / "whole", rows, **keys)
    assert not any("teacher" in name for name in whole.plan.card.blueprint.shapes)
    losses = curve(tmp_path / "whole", "eval/loss")
    assert losses[0] == pytest.approx(np.log(2), abs=1e-6) and losses[6] < 0.6
    assert curve(tmp_path / "whole", "eval/preference_accuracy")[6] == 1

    held = next(iter(whole.plan.data.splits.validation[""].read()))
    prompts, replies = [held.prompt] * 2, [side.text + EOS for side in held.sides]
    rises = np.subtract(*(jaxlm.load(x).score(prompts, replies) for x in (tmp_path / "whole", base)))
    # The new token takes a little probability from both sides.
    assert curve(tmp_path / "whole", "eval/margin")[6] == pytest.approx(0.1 * (rises[0] - rises[1]), abs=0.02)
    for stop_after in (2, None):
        train("tiny", tmp_path / "broken", rows, stop_after=stop_after, **keys)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def turn(role, content):
    return {"role": role, "content": content}


HISTORY = [turn("user", "a"), turn("assistant", "b"), turn("user", "c")]
SHAREGPT = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}, {"from": "human", "value": "c"}]
YES, NO = turn("assistant", "yes"), turn("assistant", "no")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": HISTORY, "chosen": [YES], "rejected": [NO]},
        {"prompt": HISTORY, "chosen": "yes", "rejected": "no"},
        {"chosen": [*HISTORY, YES], "rejected": [*HISTORY, NO], "messages": [*HISTORY, YES]},
        {"conversations": SHAREGPT, "chosen": {"from": "gpt", "value": "yes"}, "rejected": NO},
    ],
)
def test_each_shape_of_a_preference_gives_the_same_two_segments(row, base, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [row, row | {"rejected": [NO | {"content": ""}]}])
    made = plan("tiny", rows, **dpo(base, data__seq_len=48, data__validation_fraction=0))
    assert "1 documents" in made.data.describe()[0] and "1 dropped" in made.data.describe()[0]
    batch = jax.tree.map(lambda x: x[0, 0], next(made.data.batches()))
    for segment, reply in [(1, "yes"), (2, "no")]:
        own, decode = batch.segments == segment, made.card.tokenizer.decode
        assert decode(batch.inputs[own]).startswith("User: a\n\nAssistant: b")
        assert decode(batch.targets[own & (batch.weights > 0)]).strip() == reply
        assert batch.positions[own].tolist() == list(range(own.sum()))


@pytest.mark.parametrize(("temperature", "label_weight"), [(1.0, 0.0), (2.0, 0.3)])
def test_distillations_loss_and_gradient_are_pytorchs(temperature, label_weight, tmp_path):
    from tests.oracles import open_strictly, torch, transformers

    student, teacher = small_lm("mingru", tie_head=True), small_lm("llama")
    student.save(tmp_path / "student")
    teacher.save(tmp_path / "teacher")
    ids = np.random.default_rng(0).integers(0, 30, (2, 12))
    labels = np.where(np.arange(11) < 3, -100, ids[:, 1:])
    batch = collate([[Piece(*x)] for x in zip(ids[:, :-1], labels)], (3,), Shape(13))

    blueprint = small_card("mingru", tie_head=True).blueprint
    taught = {f"teacher.{name}": x for name, x in params_of(teacher.model).items()}
    whole = dataclasses.replace(blueprint, teacher=small_card("llama").blueprint)
    objective = Distill(temperature, label_weight, chunk_logits=300)

    def loss_of(weights):
        return score(objective, whole, weights | taught, batch, "float32").terms["targets"] / 16

    loss, grads = jax.jit(jax.value_and_grad(loss_of))(random_weights(blueprint))

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "student", trust_remote_code=True).double()
    inputs, functional = torch.tensor(ids[:, :-1]), torch.nn.functional
    logits = model(inputs).logits[:, 3:].flatten(0, 1)
    wanted = open_strictly("llama", tmp_path / "teacher").double()(inputs).logits[:, 3:].flatten(0, 1).detach()
    kl = functional.kl_div((logits / temperature).log_softmax(1), (wanted / temperature).softmax(1), reduction="sum")
    text = functional.cross_entropy(logits, torch.tensor(ids[:, 4:]).flatten())
    expected = (1 - label_weight) * temperature**2 * kl / 16 + label_weight * text
    expected.backward()
    assert float(loss) == pytest.approx(expected.item(), abs=1e-5)
    for name, weight in model.named_parameters():
        assert relative_error(grads[name], weight.grad.numpy()) < 1e-4, name


def test_a_student_resumes_with_its_teacher_moved_and_refuses_another(base, documents_file, tmp_path):
    first, second = shutil.copytree(base, tmp_path / "first"), tmp_path / "second"
    keys = {"model__frozen_dtype": "int8", "model__scan_layers": True}
    train("mingru", tmp_path / "whole", documents_file, **distill(first, **keys))
    losses = curve(tmp_path / "whole", "eval/loss")
    assert losses[6] < losses[0] and losses == curve(tmp_path / "whole", "eval/kl")
    assert not any("teacher" in name for name in read_weights(tmp_path / "whole/checkpoints/6"))

    train("mingru", tmp_path / "broken", documents_file, stop_after=2, **distill(first, **keys))
    first.rename(second)
    with pytest.raises(UserError, match="needs its teacher"):
        train("mingru", tmp_path / "broken", documents_file, **distill(first, **keys))
    with pytest.raises(UserError, match="not those that this run began with"):
        train("mingru", tmp_path / "broken", documents_file, **distill(tmp_path / "whole", **keys))
    train("mingru", tmp_path / "broken", documents_file, **distill(second, **keys))
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_a_pair_whose_difference_is_cut_off_is_dropped_and_counted(base, tmp_path):
    rows = [{"chosen": f"{start} yes", "rejected": f"{start} no"} for start in ("a cat", "a cat " * 9)]
    made = plan("tiny", write_jsonl(tmp_path / "rows.jsonl", rows), **dpo(base, data__validation_fraction=0))
    assert "1 documents" in made.data.describe()[0] and "1 dropped: no difference" in made.data.describe()[0]


def test_keys_that_do_not_go_together_are_refused(base, trained, documents_file, tmp_path):
    pairs = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    for keys, message in [
        ({"objective__name": "distill"}, "needs objective.teacher"),
        ({"objective__teacher": str(base)}, "needs objective.name=distill"),
        ({"objective__name": "dop"}, "Unknown objective.name"),
        (dpo(base), "'chosen' and 'rejected'"),
        (dpo(base, model__frozen_dtype="nf4", data__train=str(pairs)), "would round only the start"),
        (distill(base, model__pretrained=str(trained)), "another vocabulary"),
        (distill(base, data__seq_len=64), "only 48 positions"),
        ({"model__frozen": ["embedd"]}, "names no weight"),
    ]:
        with pytest.raises(UserError, match=message):
            plan("tiny", documents_file, **keys)


def test_frozen_weights_stay_as_they_are_across_a_resume(base, documents_file, tmp_path):
    keys = {"model__pretrained": str(base), "model__frozen": ["embed", "layers.0"], "train__export": "last"}
    for stop_after in (2, None):
        train("tiny", tmp_path, documents_file, stop_after=stop_after, **keys)
    before, after = (params_of(jaxlm.load(x).model) for x in (base, tmp_path))
    same = {name for name in after if np.array_equal(before[name], after[name])}
    assert same == {name for name in after if name.startswith(("embed.", "blocks.0."))}


def test_the_manuals_objective_trains_and_resumes_and_a_change_is_refused(text_file, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/objectives.md").read_text()
    (tmp_path / "focal.py").write_text(re.search(r"file=focal.py\n(.*?)^```", manual, re.M | re.S)[1])
    monkeypatch.setattr(plugins, "_records", {})
    plugins.run_file(tmp_path / "focal.py")
    config = small_config("tiny", text_file).to_json()
    try:
        for stop_after in (2, None):
            train("tiny", tmp_path / "plugin", text_file, stop_after=stop_after, objective__name="focal")
    finally:
        focal = REGISTERED.pop("focal")()
    jaxlm.fit(config, tmp_path / "given", objective=focal, stop_after=3)
    with pytest.raises(UserError, match=r"objective\.name was"):
        jaxlm.fit(config, tmp_path / "given")
    focal.gamma = 0.0
    with pytest.raises(UserError, match=r"gamma=2\.0"):
        jaxlm.fit(config, tmp_path / "given", objective=focal)
    focal.gamma = 2.0
    jaxlm.fit(config, tmp_path / "given", objective=focal)
    assert_same_run(tmp_path / "plugin", tmp_path / "given")
    assert curve(tmp_path / "given")[1] < np.log(curve(tmp_path / "given", "train/perplexity")[1]) - 0.1


def test_an_objective_of_the_wrong_form_is_refused_before_the_workdir_is_made(text_file, tmp_path):
    class Uncounted(NextToken):
        def __call__(self, model, batch, **others):
            return Loss({"words": batch.weights.sum()}, {})

    with pytest.raises(UserError, match=r"\['words'\] needs a count"):
        jaxlm.fit(small_config("tiny", text_file).to_json(), tmp_path / "run", objective=Uncounted())
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["dpo", "packed dpo with lora", "distill"])
def test_eight_devices_give_one_devices_curve(case, base, documents_file, tmp_path, unoptimised_subprocesses):
    data, keys = write_jsonl(tmp_path / "rows.jsonl", ROWS), dpo(base, train__accumulation_steps=2)
    if case == "distill":
        data, keys = documents_file, distill(base, model__frozen_dtype="int8", train__batch_size=8)
    elif case != "dpo":
        keys |= {"model__lora_rank": 2, "data__batching": "packed", "data__seq_len": 48}
    train("tiny", tmp_path / "one", data, **keys)
    for stop in (["--stop_after=3"], []):
        finish(start("train", [*train_flags("tiny", tmp_path / "eight", data, parallel__fsdp=2, **keys), *stop], 8))
    for key in ("train/loss", "eval/loss"):
        assert curve(tmp_path / "eight", key) == pytest.approx(curve(tmp_path / "one", key), abs=1e-4)
