"""lm-eval's tasks, against its own `HFLM` on the exported model."""

import dataclasses
import functools
import itertools
import json
import os
import random
import subprocess

import jax
import numpy as np
import pytest
from tokenizers import processors

from jaxlm import evaluate
from jaxlm.api import LanguageModel
from jaxlm.data.text.tokenizer import Tokenizer
from tests.data.test_chats import chat_tokenizer
from tests.data.test_special_tokens import sentencepiece
from tests.helpers import random_weights, sentences, small_card, write_jsonl

lm_eval = pytest.importorskip("lm_eval")
pytest.importorskip("torch")

# The last reply always has a block of thoughts, and an option closes that in the prompt.
THINKING = (
    "{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('No system turn.') }}{% endif %}"
    "<|start|>{{ m.role[0] }}:"
    "{% if m.role == 'assistant' and loop.last %}<think></think>{% endif %}{{ m.content }}<|end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>a:{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CHECKSUM = """
process_results: !function checks.checksum
metric_list: [{metric: checksum, aggregation: mean, higher_is_better: true}]
"""
WRITE = {"output_type": "generate_until", "generation_kwargs": {"until": ["?"], "max_gen_toks": 8}}
TASKS = {
    "guess": {"output_type": "loglikelihood", "num_fewshot": 1},
    "bare": {"output_type": "loglikelihood", "num_fewshot": 0},
    "begun": {"output_type": "loglikelihood", "gen_prefix": "the", "description": "a cat"},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "long", "num_fewshot": 0},
    "write": WRITE,
    "go_on": WRITE | {"gen_prefix": "the"},
    "answer": WRITE | {"doc_to_target": "said"},
    "sentence": WRITE | {"doc_to_target": "said", "generation_kwargs": {"until": [".", "?"], "max_gen_toks": 8}},
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = [{"q": x, "a": x.split()[0], "long": " ".join([x] * 30), "said": "y"} for x in sentences(6, most=4)]
    shared = {"dataset_path": "json", "test_split": "test", "doc_to_text": "q", "doc_to_target": "a"}
    shared["dataset_kwargs"] = {"data_files": {"test": str(write_jsonl(folder / "a.jsonl", rows))}}
    (folder / "checks.py").write_text("import zlib\nchecksum = lambda _, x: {'checksum': zlib.crc32(x[0].encode())}")
    for name, task in TASKS.items():
        lines = [f"{key}: {json.dumps(value)}" for key, value in (shared | task | {"task": name}).items()]
        (folder / f"{name}.yaml").write_text("\n".join(lines) + (CHECKSUM if name in ("write", "go_on") else ""))
    return folder


def saved(folder, tokenizer, chain=()):
    """A random model or, with a `chain`, one in which each of those tokens leads to the next."""
    card = small_card("llama", vocab_size=310, max_positions=64)
    card = dataclasses.replace(card, tokenizer=Tokenizer.from_transformers(tokenizer))
    params = random_weights(card.blueprint)
    params["lm_head.kernel"][:, len(tokenizer) :] = 0
    if chain:
        params = {name: np.ones_like(x) if name.endswith("scale") else 0 * x for name, x in params.items()}
        for i, (token, following) in enumerate(itertools.pairwise(tokenizer.convert_tokens_to_ids(chain))):
            params["embed.embedding"][token, i] = params["lm_head.kernel"][i, following] = 1
    LanguageModel(card, jax.device_put(params)).save(folder)
    return folder


def thinking_tokenizer(special=False):
    tokenizer = chat_tokenizer(THINKING)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    return tokenizer


@pytest.fixture
def ours(tasks, capsys):
    def run(model, names, *flags):
        capsys.readouterr()
        status = evaluate.main([f"--model={model}", f"--tasks={names}", f"--include_path={tasks}", "--json", *flags])
        out, run.err = capsys.readouterr()
        assert status == 0, run.err
        return {(task, name): x for task, values in json.loads(out).items() for name, x in values.items()}

    return run


@pytest.fixture
def theirs(tasks, monkeypatch):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # it takes seconds
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")

    def run(model, names, num_fewshot=None, chat=False, **options):
        outcome = lm_eval.simple_evaluate(
            HFLM(str(model), device="cpu", dtype="float32", **options),
            tasks=names.split(","),
            task_manager=TaskManager(include_path=str(tasks), include_defaults=False),
            num_fewshot=num_fewshot,
            apply_chat_template=chat,
            bootstrap_iters=1000,
        )
        found = {(task, name): x for task, values in outcome["results"].items() for name, x in values.items()}
        numbers = {key: x for key, x in found.items() if "," in key[1] and not isinstance(x, str)}
        return pytest.approx({(task, name.removesuffix(",none")): x for (task, name), x in numbers.items()}, rel=1e-4)

    return run


@pytest.mark.slow
def test_long_prompts_and_documents_are_cut_as_lm_eval_cuts_them(ours, theirs, tmp_path):
    model, names = saved(tmp_path, sentencepiece("metaspace")), "guess,bare,read,write"
    assert ours(model, names, "--num_fewshot=5", "--seq_len=24") == theirs(model, names, 5, max_length=24)
    assert "lose their start" in ours.err
    config = json.loads((model / "config.json").read_text())
    config["jaxlm"]["usage"]["seq_len"] = 16  # lm-eval knows nothing of the trained length
    (model / "config.json").write_text(json.dumps(config))
    assert ours(model, "read,write", "--num_fewshot=5") == theirs(model, "read,write", 5)


def test_prompts_under_a_thinking_template_are_lm_evals(ours, theirs, tmp_path):
    tokenizer = thinking_tokenizer()
    tokenizer.bos_token = "<|end|>"  # which the tokenizer adds, and the template does not
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<|end|> $A", None, [("<|end|>", 2)])
    model, names = saved(tmp_path, tokenizer), "guess,begun,write,go_on"
    expected = theirs(
        model, names, chat=True, think_end_token="</think>", chat_template_args={"enable_thinking": False}
    )
    assert ours(model, names, "--template_option=enable_thinking=false") == expected
    assert "description" in ours.err
    assert ours(model, "guess", "--chat") == theirs(model, "guess", chat=True)


@pytest.mark.parametrize("special", [False, True])
def test_only_what_follows_the_thoughts_is_scored(special, ours, theirs, tmp_path):
    tokenizer = thinking_tokenizer(special)
    model = saved(tmp_path, tokenizer, [":", "<think>", "x", ".", "</think>", "Ċ", "y", "?", "z"])
    end = tokenizer.convert_tokens_to_ids("</think>") if special else "</think>"
    assert ours(model, "answer,write", "--chat") == theirs(model, "answer,write", chat=True, think_end_token=end)
    # This task's stop string also occurs in the thoughts.
    assert ours(model, "answer,sentence", "--chat")["sentence", "exact_match"] == 1
    if special:
        assert ours(model, "write", "--chat", "--think_end_token=x") == theirs(
            model, "write", chat=True, think_end_token="x"
        )


def test_tasks_start_no_process_and_leave_this_one_as_it_is(ours, tmp_path, monkeypatch):
    model, started = saved(tmp_path, sentencepiece("metaspace")), []

    def noting(function):
        return functools.wraps(function)(lambda *args, **more: started.append(args) or function(*args, **more))

    monkeypatch.setattr(os, "fork", noting(os.fork))
    monkeypatch.setattr(subprocess, "check_output", noting(subprocess.check_output))
    state = random.getstate()
    assert ours(model, "bare")["bare", "perplexity_stderr"] > 0
    assert not started and "DISABLE_MULTIPROC" not in os.environ and random.getstate() == state
