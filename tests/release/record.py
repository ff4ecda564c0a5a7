"""Records what a release stores and offers. Run it with that release first on PYTHONPATH:

    PYTHONPATH=RELEASE python tests/release/record.py tests/fixtures/version-1

The tests import it too, to measure today's code in the same way.
"""

import contextlib
import functools
import importlib
import inspect
import io
import json
import os
import pkgutil
import random
import re
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxlm
from jaxlm.__main__ import COMMANDS
from jaxlm.config import freeze, keys, load_config
from jaxlm.models import FAMILIES
from jaxlm.store.metrics import read_metrics
from jaxlm.training.run import run

OWN_FAMILIES, OWN_PARTS = (
    runpy.run_path(str(Path(__file__).with_name(name)))["FAMILIES"] for name in ("own_family.py", "own_parts.py")
)
RECIPES = ["mingru", "tiny", "recursive", "pegasus", "gpt2"]
TEXT, PAIRS = {"train": "documents.jsonl"}, {"train": "pairs.jsonl"}
# name: (its model, its data, its optimiser). Each is paused at step 2 of 4, with dropout on.
PAUSED = {
    "transformer": ({"family": "transformer", "n_layers": 2, "n_heads": 2}, TEXT | {"batching": "windows"}, "adamw"),
    "minlstm": ({"family": "minlstm"}, TEXT | {"batching": "streams"}, "adamw"),
    "recursive": ({"family": "recursive", "n_heads": 2}, TEXT, "muon"),
    "bart": ({"family": "bart", "n_heads": 2}, PAIRS, "adamw"),
    "t5": ({"family": "t5", "n_heads": 2}, PAIRS | {"batching": "packed"}, "muon"),
    "lora": ({"pretrained": "transformer", "lora_rank": 2}, TEXT, "adamw"),
    "near": ({"family": "near", "n_heads": 2}, TEXT, "muon"),
}


def paused_config(model, data, optimiser):
    return {
        "model": {"d_model": 4, "n_layers": 1, "d_ff": 4, "dropout": 0.1} | model,
        "data": {"seq_len": 16, "length_buckets": 1} | data,
        "optim": {"name": optimiser, "learning_rate": 0.02, "weight_decay": 0.5, "schedule": "cosine"},
        "train": {"steps": 4, "batch_size": 2, "accumulation_steps": 2, "log_every": 1, "eval_every": 0}
        | {"keep": 1, "export": "last"},
    }


def losses(workdir):
    return [row["train/loss"] for row in read_metrics(Path(workdir)) if "train/loss" in row]


def last_logits(lm):
    inputs = [[[1, 2, 3]]] * (1 + lm.model.is_encoder_decoder)
    return np.asarray(lm.logits(*inputs)[0, -1]).tolist()


def own_family_run(name, workdir):
    """Trains a user's family from its start, and decodes with it."""
    data = PAIRS if FAMILIES[name].is_encoder_decoder else TEXT
    model = {"family": name} if FAMILIES[name].is_recurrent else {"family": name, "n_heads": 2}
    lm = jaxlm.fit(paused_config(model, data, "muon"), workdir)
    ids = lm.generate_ids([[1, 2, 3, 4, 5], [6]], max_new_tokens=6, num_beams=2)
    return {"losses": losses(workdir), "logits": last_logits(lm), "ids": ids}


def quick_curve(recipe, folder):
    """A quick recipe as shipped, but for 10 steps, on text that is the same under every Python."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(1, 7))) for _ in range(200)]
    texts = [" ".join(rng.choices(words, k=rng.randint(3, 12))) for _ in range(2000)]
    is_pairs = recipe in ("pegasus", "gpt2")
    rows = [{"prompt": text, "completion": text[:9]} if is_pairs else {"text": text} for text in texts]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    changes = {"data.train": str(folder / "rows.jsonl"), "train.steps": 10, "train.log_every": 1}
    changes |= {"train.eval_batches": 1, "train.sample_every": 0}
    if "train.eval_carry_state" in keys(None):  # the release validates from zero state
        changes["train.eval_carry_state"] = False
    run(freeze(load_config(f"{recipe}:quick"), changes), folder / "run", write_report=lambda path: None)
    return [*losses(folder / "run"), read_metrics(folder / "run")[-1]["eval/loss"]]


def parameters(function):
    """As `name`, `name=` if it has a default, and `*` before those that are keywords only."""
    marks = {inspect.Parameter.KEYWORD_ONLY: "*"}
    named = [x for x in inspect.signature(function).parameters.values() if "VAR" not in x.kind.name]
    return " ".join(f"{marks.get(x.kind, '')}{x.name}{'' if x.default is x.empty else '='}" for x in named)


def names():
    """Every name without an underscore that a module defines, and a class's members, with any parameters."""
    found = {}
    for info in pkgutil.walk_packages(jaxlm.__path__, "jaxlm."):
        module = importlib.import_module(info.name)
        defined = re.findall(r"^(?:def |class )?([A-Za-z]\w*)(?:[(:]| =)", inspect.getsource(module), re.MULTILINE)
        for name in sorted({*defined, *getattr(module, "__all__", ())} & vars(module).keys()):
            value = getattr(module, name)
            found[f"{info.name}:{name}"] = parameters(value) if inspect.isfunction(value) else None
            if inspect.isclass(value) and value.__module__ == info.name:
                found |= {f"{info.name}:{name}.{member}": x for member, x in members(value).items()}
    return found


def members(cls):
    found = {}
    for name in vars(cls):
        if not name.startswith("_") or name in ("__init__", "__call__"):
            value = getattr(cls, name, None)
            found[name] = parameters(value) if inspect.isfunction(value) or inspect.ismethod(value) else None
    return found


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        importlib.import_module(f"jaxlm.{command}").main(["--help"])
    return sorted(set(re.findall(r"^  (?:-h, )?(--\w+)", shown.getvalue(), re.MULTILINE)))


def defaults(family):
    return {key: repr(option.default) for key, option in keys(family).items()}


def write(path, values):
    path.write_text("{\n" + ",\n".join(f"{json.dumps(x)}: {json.dumps(y)}" for x, y in values.items()) + "\n}\n")


def main(folder):
    os.chdir(folder)
    interface = {"flags": {x: flags(x) for x in COMMANDS}} | {f"keys of {x}": defaults(x) for x in FAMILIES}
    write(Path("interface.json"), interface)
    write(Path("names.json"), names())
    FAMILIES.update(OWN_FAMILIES | OWN_PARTS)
    expected = json.loads(Path("expected.json").read_text())
    with tempfile.TemporaryDirectory() as scratch:
        fresh = functools.partial(tempfile.mkdtemp, dir=scratch)
        for name in (x for x in PAUSED if x not in expected):
            config, unbroken = paused_config(*PAUSED[name]), fresh()
            paused = jaxlm.fit(config, name, stop_after=2)
            finished = jaxlm.fit(config, unbroken)
            expected[name] = {"logits": last_logits(paused), "losses": losses(unbroken), "last": last_logits(finished)}
            for spare in ("report.html", ".lock"):
                Path(name, spare).unlink(missing_ok=True)
            shutil.rmtree(unbroken)
        write(Path("expected.json"), expected)
        write(Path("own_families.json"), {name: own_family_run(name, fresh()) for name in OWN_FAMILIES | OWN_PARTS})
        write(Path("curves.json"), {recipe: quick_curve(recipe, Path(fresh())) for recipe in RECIPES})


if __name__ == "__main__":
    main(sys.argv[1])
