"""The quick recipes, whole and as shipped."""

import shlex

import numpy as np
import pytest

import jaxlm
from jaxlm.config import freeze
from jaxlm.data.layouts import evaluation_batches
from jaxlm.training.plan import make_plan
from tests.helpers import curve, finish, start

pytestmark = pytest.mark.slow


def bigram_loss(recipe):
    """Of the best of several smoothings, on the very targets that the run is validated on."""
    plan = make_plan(freeze(jaxlm.load_config(recipe)))
    data, options, counts = plan.data, plan.config.train, np.zeros((plan.card.tokenizer.size,) * 2)
    for example in data.train[""]:
        np.add.at(counts, (example.ids[:-1], example.ids[1:]), 1)
    batches = evaluation_batches(
        data.validation[""], data.shape, options.batch_size, pack=True, most=options.eval_batches
    )
    inputs, targets = np.concatenate([[x.inputs[x.weights > 0], x.targets[x.weights > 0]] for x in batches], 1)
    tables = ((counts + extra) / (counts + extra).sum(1, keepdims=True) for extra in (0.01, 0.1, 1))
    return min(-np.log(table[inputs, targets]).mean() for table in tables)


@pytest.mark.parametrize("recipe", ["mingru", "tiny", "recursive", "pegasus"])
def test_a_quick_recipe_learns_offline_and_says_what_to_try_next(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    out, err = finish(start("train", [f"--config=configs/{recipe}.py", f"--workdir={tmp_path}"]))
    assert "Warning" not in err and "Sample" in out
    losses = list(curve(tmp_path, "eval/loss").values())
    assert losses[-1] < 0.6 * losses[0]
    if recipe in ("mingru", "tiny"):
        print(f"{recipe}: {losses[-1]:.3f}, bigram {bigram_loss(recipe):.3f}")
        assert losses[-1] < 0.85 * bigram_loss(recipe)
    if recipe == "recursive":
        assert sum(share >= 0.05 for share in list(curve(tmp_path, "eval/depth_histogram").values())[-1]) >= 2
    flags = [word for word in shlex.split(out.partition("Next, try:")[2]) if word.startswith("--")]
    assert finish(start("generate", [*flags, "--seed=0", "--min_new_tokens=5"]))[0].strip()
