"""Records paused runs in today's format, with their logits and their curves to the end:

    python tests/release/record.py tests/fixtures/version-N

The tests import it too, to measure today's code as the releases were measured.
"""

import contextlib
import importlib
import io
import json
import os
import random
import re
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import optax

import jaxlm
from jaxlm.config import freeze, keys, load_config
from jaxlm.models import FAMILIES
from jaxlm.store.metrics import read_metrics
from jaxlm.training.run import run

OWN_FAMILIES, OWN_PARTS = (
    runpy.run_path(str(Path(__file__).with_name(name)))["FAMILIES"] for name in ("own_family.py", "own_parts.py")
)
RECIPES = ["mingru", "tiny", "recursive", "pegasus", "gpt2"]
TEXT, PAIRS = {"train": "documents.jsonl"}, {"train": "pairs.jsonl"}
MIXTURE = [{"source": "documents.jsonl"}, {"source": "pairs.jsonl", "text_column": "prompt", "streaming": True}]
# name: (its model, its data, its optimiser). Each is paused at step 2 of 4, with dropout on.
PAUSED = {
    "mingru": ({"family": "mingru"}, {"mixture": MIXTURE, "batching": "streams", "shuffle_window": 4}, "muon"),
    "pegasus": ({"family": "pegasus", "n_heads": 2}, PAIRS, "adafactor"),
    "own-optimizer": ({"family": "transformer", "n_heads": 2}, TEXT, "adamw"),
    "lora": ({"pretrained": "base", "lora_rank": 2}, TEXT, "adamw"),
}


def own_optimizer():
    lion = optax.lion(optax.linear_schedule(0.02, 0.01, 4))
    return optax.chain(optax.clip_by_global_norm(1.0), lion)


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
    changes["train.eval_carry_state"] = False  # as in the first release
    run(freeze(load_config(f"{recipe}:quick"), changes), folder / "run", write_report=lambda path: None)
    return [*losses(folder / "run"), read_metrics(folder / "run")[-1]["eval/loss"]]


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        importlib.import_module(f"jaxlm.{command}").main(["--help"])
    return sorted(set(re.findall(r"^  (?:-h, )?(--\w+)", shown.getvalue(), re.MULTILINE)))


def defaults(family):
    return {key: repr(option.default) for key, option in keys(family).items()}


def main(folder):
    folder.mkdir(parents=True)
    for file in Path(__file__).parent.parent.glob("fixtures/version-1/[dp]*.jsonl"):
        shutil.copy(file, folder)
    os.chdir(folder)
    expected = {}
    for name, arguments in PAUSED.items():
        config = paused_config(*arguments)
        optimizer = own_optimizer() if name == "own-optimizer" else None
        paused = jaxlm.fit(config, name, stop_after=2, optimizer=optimizer)
        with tempfile.TemporaryDirectory() as unbroken:
            finished = jaxlm.fit(config, unbroken, optimizer=optimizer)
            expected[name] = {"logits": last_logits(paused), "losses": losses(unbroken)}
        expected[name]["last"] = last_logits(finished)
        for spare in ("report.html", ".lock"):
            Path(name, spare).unlink(missing_ok=True)
        if name == "own-optimizer":
            paused.save("base")
    Path("runs.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
