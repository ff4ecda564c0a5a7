"""`lm.score` and lm-eval's tasks, against one pass over each text alone."""

import dataclasses
import json

import numpy as np
import pytest
from scipy.special import log_softmax

from jaxlm import evaluate
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.errors import UserError
from jaxlm.evaluation import scoring
from tests.data.test_chats import chat_tokenizer
from tests.data.test_special_tokens import sentencepiece
from tests.helpers import char_tokenizer, sentences, small_card, small_lm, write_jsonl

EOS = char_tokenizer().eos_id


def ids_of(text):
    return char_tokenizer().encode([text])[0].tolist()


def alone(lm, prompt, completion, source=None):
    ids = np.pad(prompt + completion, (0, 49 - len(prompt + completion)))[None, :-1]
    logits = lm.logits(ids) if source is None else lm.logits([source], ids)
    logs = log_softmax(np.asarray(logits[0], np.float64), -1)
    return sum(logs[len(prompt) - 1 + i, token] for i, token in enumerate(completion))


@pytest.mark.parametrize("family", ["llama", "mingru", "t5"])
def test_texts_of_unequal_length_score_as_each_does_alone(family, monkeypatch):
    monkeypatch.setattr(scoring, "CPU_BATCH_TOKENS", 128)
    monkeypatch.setattr(scoring, "CPU_HEAD_ROWS", 16)
    lm = small_lm(family)
    prompts, completions = [*sentences(9, most=3), "", "a"], [*sentences(9, seed=1, most=3), "the cat", ""]
    if family == "t5":
        start = [lm.model.config.start_id]
        expected = [alone(lm, start, ids_of(y), [*ids_of(x), EOS]) for x, y in zip(prompts, completions)]
    else:
        expected = [alone(lm, ids_of(x) or [EOS], ids_of(y)) for x, y in zip(prompts, completions)]
    assert lm.score(prompts, completions) == pytest.approx(expected, abs=1e-3)
    assert lm.score([], []) == []
    with pytest.raises(UserError, match="2 prompts but 1 completions"):
        lm.score(["a", "b"], ["c"])


def test_a_text_beyond_the_positions_is_scored_from_its_latest_tokens(capsys):
    lm, text = small_lm("llama"), " ".join(sentences(9))[:100]
    ids = ids_of(text)
    assert lm.score([text[:90]], [text[90:]]) == pytest.approx([alone(lm, ids[51:90], ids[90:])], abs=1e-3)
    assert "48 positions" in capsys.readouterr().err
    windows = [(0, 1, 25), (0, 25, 49), (11, 49, 60)]
    expected = sum(alone(lm, ids[start:first], ids[first:stop]) for start, first, stop in windows)
    assert lm.score(text[:1], text[1:60]) == pytest.approx([expected], abs=1e-3)


def test_a_source_that_ends_in_a_typed_eos_gets_no_second_one():
    card = small_card("t5", vocab_size=300)
    card = dataclasses.replace(card, tokenizer=Tokenizer.from_transformers(sentencepiece("words")))
    (plain, _), (typed, _) = scoring.encode_pairs(card, ["the cat", "the cat</s>"], ["cat", "cat"])
    assert typed.tolist() == plain.tolist()


def test_local_tasks_of_every_kind(tmp_path, capsys):
    pytest.importorskip("lm_eval")
    lm, prompts, choices = small_lm("mingru"), sentences(6, most=3), [" cat", " a dog", " red"]
    lm.save(tmp_path / "model")
    scores = [[alone(lm, ids_of(prompt), ids_of(choice)) for choice in choices] for prompt in prompts]
    written = [text.partition(".")[0] for text in lm.generate(prompts, max_new_tokens=5)]
    labels = [*np.argmax(scores[:4], 1), *np.argmin(scores[4:], 1)]
    rows = [{"q": x, "label": int(y), "a": z} for x, y, z in zip(prompts, labels, [*written[:3], *"???"])]
    shared = {"dataset_path": "json", "test_split": "test", "doc_to_text": "q", "target_delimiter": ""}
    shared["dataset_kwargs"] = {"data_files": {"test": str(write_jsonl(tmp_path / "a.jsonl", rows))}}
    generation = {"until": ["."], "max_gen_toks": 5}
    tasks = {
        "pick": {"output_type": "multiple_choice", "doc_to_choice": choices, "doc_to_target": "label"},
        "write": {"output_type": "generate_until", "doc_to_target": "a", "generation_kwargs": generation},
        "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "q"},
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(shared | task | {"task": name}))
    flags = [f"--model={tmp_path / 'model'}", f"--include_path={tmp_path}", "--json"]
    assert evaluate.main([*flags, "--tasks=pick,write,read"]) == 0
    result = json.loads(capsys.readouterr().out)
    bits = -sum(alone(lm, [EOS], ids_of(text)) for text in prompts) / np.log(2) / len("".join(prompts))
    found = result["pick"]["acc"], result["write"]["exact_match"], result["read"]["bits_per_byte"]
    assert found == pytest.approx((4 / 6, 3 / 6, bits), abs=1e-4)
    assert evaluate.main([*flags, "--tasks=pick", "--split=test"]) == 2
    assert "--split needs --data" in capsys.readouterr().err


def test_under_the_default_template_a_tasks_answer_has_the_tokens_of_a_reply():
    pytest.importorskip("lm_eval")
    from jaxlm.evaluation.lm_eval import Harness

    tokenizer = Tokenizer.from_transformers(chat_tokenizer(None))
    card = dataclasses.replace(small_card("mingru", vocab_size=300), tokenizer=tokenizer)
    harness = Harness(card, {}, seq_len=64, chat=True, template_options={}, think_end_token=None, options={})
    _, answer = harness._encode_pair(harness.apply_chat_template([{"role": "user", "content": "a"}]), "cat")
    assert tokenizer.decode(answer) == " cat"
