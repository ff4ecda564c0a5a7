"""Small models, small data and small runs. Tests share these shapes, so that they share compilations."""

import contextlib
import functools
import json
import os
import random
import subprocess
import sys

import jax
import numpy as np
import safetensors.numpy

from jaxlm.api import LanguageModel
from jaxlm.config import freeze, load_config
from jaxlm.data.text.tokenizer import EOS, PAD, Tokenizer
from jaxlm.data.text.vocabulary import from_merges
from jaxlm.models import FAMILIES
from jaxlm.models.params import Blueprint
from jaxlm.reports.html import write_run_report
from jaxlm.store.metrics import read_metrics
from jaxlm.training.plan import make_plan
from jaxlm.training.run import run
from jaxlm.util import schema
from jaxlm.weights.card import Card

WORDS = "the a cat dog bird sees hears likes runs sleeps big small old red under over near quietly".split()  # noqa: SIM905
ALPHABET = "abcdefghijklmnopqrstuvwxyz .,:?A"
DECODERS = ["mingru", "minlstm", "transformer", "llama", "recursive", "hybrid"]
ENCODER_DECODERS = ["pegasus", "bart", "t5"]


def sentences(count, seed=0, most=9):
    rng, found = random.Random(seed), {}
    while len(found) < count:
        found[" ".join(rng.choices(WORDS, k=rng.randint(2, most))) + "."] = None
    return list(found)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row if isinstance(row, dict) else {"text": row}) + "\n" for row in rows))
    return path


def char_tokenizer():
    return Tokenizer.from_backend(from_merges({x: i for i, x in enumerate(ALPHABET)}, []), [PAD, EOS])


def random_weights(blueprint, seed=0):
    """Large and all non-zero, so that every weight matters to the output."""
    rng = np.random.default_rng(seed)

    def spread(name):  # large biases would make every token alike, and give all of them one depth
        return 0.05 if name.endswith("bias") else 1.0 if name == "embed.embedding" else 0.3

    return {
        name: (name.endswith("scale") + rng.normal(0, spread(name), shape.shape)).astype(np.float32)
        for name, shape in blueprint.shapes.items()
    }


@functools.cache
def small_card(family, **options):
    tokenizer, cls = char_tokenizer(), FAMILIES[family]
    sizes = {"vocab_size": tokenizer.size, "d_model": 16, "n_layers": 2, "n_heads": 2, "d_ff": 24, "max_positions": 48}
    sizes |= {"start_id": tokenizer.pad_id, "pad_id": tokenizer.pad_id, "tie_head": False}
    sizes |= {"n_kv_heads": 1}
    known = schema.options_of(cls.Config)
    return Card(Blueprint(cls, cls.Config(**{x: v for x, v in sizes.items() if x in known} | options)), tokenizer)


def small_lm(family, **options):
    card = small_card(family, **options)
    return LanguageModel(card, jax.device_put(random_weights(card.blueprint)))


def small_settings(recipe, data, **changes):
    """Overrides that shrink a recipe's quick config. Keywords spell `train.steps` as `train__steps`."""
    settings = {"model.d_model": 16, "model.n_layers": 1, "model.d_ff": 24, "model.dropout": 0.1}
    settings |= {"model.pretrained": None, "tokenizer.name": "char", "data.seq_len": 16, "data.length_buckets": 1}
    settings |= {"optim.name": "adamw", "optim.learning_rate": 0.01, "optim.warmup_steps": 0}
    settings |= {"train.steps": 6, "train.batch_size": 4, "train.log_every": 1, "train.eval_every": 3}
    settings |= {"train.eval_batches": 0, "train.sample_every": 0, "train.save_every": 0}
    settings |= {} if recipe == "mingru" else {"model.n_heads": 2}
    settings |= {"data.train": str(data)} if data else {}
    return settings | {key.replace("__", "."): value for key, value in changes.items()}


def small_config(recipe, data, **changes):
    return freeze(load_config(recipe), small_settings(recipe, data, **changes))


def plan(recipe, data, **changes):
    return make_plan(small_config(recipe, data, **changes))


def train(recipe, workdir, data, stop_after=None, new_data=False, **changes):
    config = small_config(recipe, data, **changes)
    return run(config, workdir, write_report=write_run_report, stop_after=stop_after, new_data=new_data)


def train_flags(recipe, workdir, data, **changes):
    settings = small_settings(recipe, data, **changes)
    flags = [f"--config.{key}={json.dumps(x) if isinstance(x, list) else x}" for key, x in settings.items()]
    return [f"--config={recipe}:quick", f"--workdir={workdir}", *flags]


def start(command, flags, devices=1, **popen):
    """A command in a process of its own."""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", f"jaxlm.{command}", *map(str, flags)], env=env, **pipes | popen)


def finish(process, status=0, timeout=600):
    """Waits for a process, checks its status and returns its (stdout, stderr)."""
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


@contextlib.contextmanager
def compilations():
    """Yields a list that gets an entry for each program that is lowered."""
    seen = []

    def note(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def curve(workdir, key="train/loss"):
    return {row["step"]: row[key] for row in read_metrics(workdir) if key in row}


def exported(workdir):
    return safetensors.numpy.load_file(workdir / "model" / "model.safetensors")


def assert_same_run(first, second):
    """Bit for bit."""
    assert (first / "model/model.safetensors").read_bytes() == (second / "model/model.safetensors").read_bytes()
    timeless = [[row | {"time": 0, "tokens_per_second": 0} for row in read_metrics(x)] for x in (first, second)]
    assert timeless[0] == timeless[1]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def relative_error(got, expected):
    return np.linalg.norm(np.asarray(got, np.float64) - expected) / np.linalg.norm(expected)
