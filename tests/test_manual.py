"""The manual's examples, run as written. They include the quick recipes, whole and as shipped."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from jaxlm.config import freeze
from jaxlm.data.packing import evaluation_batches
from jaxlm.training.plan import make_plan
from scripts.config_reference import reference
from tests.helpers import curve, finish, start

DOCS = Path(__file__).parent.parent / "docs"


def follow(page, folder, containing=""):
    """Runs a page's `checked` blocks, or those `containing` a text. Returns what each printed."""
    text = (DOCS / f"{page}.md").read_text()
    for name, code in re.findall(r"^```\w+ file=(\S+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        (folder / name).write_text(code)
    blocks = re.findall(r"^```(\w+) checked\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    blocks = [(kind, code) for kind, code in blocks if containing in code]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    options = {"cwd": folder, "env": env, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    programs = {"sh": ["bash", "-e"], "python": [sys.executable]}
    return [finish(subprocess.Popen([*programs[kind], "-c", code], **options), timeout=1200) for kind, code in blocks]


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


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["gpt2", "mingru", "tiny", "recursive", "pegasus"])
def test_a_quick_recipe_learns_and_says_what_to_try_next(recipe, tmp_path, monkeypatch):
    if recipe != "gpt2":
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    page = "transformers" if recipe in ("gpt2", "tiny") else recipe
    ((out, err),) = follow(page, tmp_path, containing=f"--config={recipe}:quick")
    workdir = tmp_path / "runs" / recipe
    assert "Warning" not in err and "Sample" in out
    losses = list(curve(workdir, "eval/loss").values())
    assert losses[-1] < (0.9 if recipe == "gpt2" else 0.6) * losses[0]  # GPT-2 knows English already
    if recipe in ("mingru", "tiny"):
        print(f"{recipe}: {losses[-1]:.3f}, bigram {bigram_loss(recipe):.3f}")
        assert losses[-1] < 0.85 * bigram_loss(recipe)
    if recipe == "recursive":
        assert sum(share >= 0.05 for share in list(curve(workdir, "eval/depth_histogram").values())[-1]) >= 2
    # Up to the first line break outside quotes.
    suggested = re.match(r"(?:'[^']*'|\"[^\"]*\"|[^'\"\n])*", out.partition("Next, try:\n")[2])[0]
    assert finish(start("generate", [*shlex.split(suggested)[2:], "--seed=0", "--min_new_tokens=5"]))[0].strip()


@pytest.mark.slow
def test_the_hybrid_recipe_learns_recall(tmp_path):
    follow("comparing", tmp_path)
    assert max(curve(tmp_path / "runs/recall", "eval/accuracy").values()) > 0.95


@pytest.mark.slow
def test_the_chat_recipe_learns_and_replies(tmp_path):
    (out, err), workdir = follow("chat", tmp_path)[0], tmp_path / "runs/chat"
    losses = list(curve(workdir, "eval/loss").values())
    print(f"chat: {losses}\n{out}")
    assert losses[-1] < 0.8 * losses[0]
    assert "Warning" not in err and "jaxlm chat --model=runs/chat" in out
    assert not out.rstrip().endswith("--model=runs/chat")  # the reply follows
    assert sum(path.stat().st_size for path in (workdir / "checkpoints").rglob("*")) < 100e6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "result"),
    [
        ("tutorial", "my-model/config.json"),
        ("data", "capitals-ids/train"),
        ("python", "rhyme/config.json"),
        ("runs", "both.html"),
        ("objectives", "runs/focal/model"),
        ("own-code", "runs/average/model"),
    ],
)
def test_a_pages_examples_run(page, result, tmp_path):
    follow(page, tmp_path)
    assert (tmp_path / result).exists()


def test_the_config_reference_is_up_to_date():
    assert (DOCS / "config.md").read_text() == reference()


def prose(page):
    """A page's text without its fenced code."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """Those that GitHub gives to the headings. It numbers the repeats of one from 1."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    names = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
    repeats = {f"{name}-{n}" for name in names for n in range(1, names.count(name))}
    return {*names, *repeats}


def test_every_relative_link_and_anchor_resolves():
    root, broken = DOCS.parent, []
    for page in [root / "README.md", root / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]:
        text = re.sub(r"`[^`\n]*`", "", prose(page))
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", text):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(root)}: {link}")
    assert not broken, "\n".join(broken)
