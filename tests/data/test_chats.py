"""Chats become tokens. The oracle is transformers' own mask, from the same template with its replies marked."""

import contextlib
import json

import numpy as np
import pytest
import tokenizers
import transformers
from tokenizers import decoders, pre_tokenizers

from jaxlm import train as train_command
from jaxlm.data.options import DataConfig
from jaxlm.data.read import sources
from jaxlm.data.read.columns import Columns
from jaxlm.data.read.documents import Documents
from jaxlm.data.text.corpus import Corpus
from jaxlm.data.text.encoding import IGNORED, Limits
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.errors import UserError
from tests.helpers import plan, sentences, train_flags, write_jsonl

# In each, « and » stand around a reply.
CHATML = (
    "{% if messages[0].role != 'system' %}<|start|>system\nBe brief.<|end|>{{ '\n' }}{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role + '\n' }}"
    "{% if m.role == 'assistant' %}«{{ m.content }}<|end|>»{% else %}{{ m.content }}<|end|>{% endif %}{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>{{ 'assistant\n' }}{% endif %}"
)
BRACKETS = (
    "<|start|>{% for m in messages %}"
    "{% if m.role == 'assistant' %}«{{ ' ' + m.content | trim }} </s>»{% else %}[Q] {{ m.content }} [/Q]{% endif %}"
    "{% endfor %}"
)
CLOSING = CHATML + "{% if not add_generation_prompt %}</s>{% endif %}"
THINKING = CHATML.replace("«", "«{% if loop.last %}(thinks){% endif %}")
CHAT = [
    {"role": "user", "content": "the cat sees"},
    {"role": "assistant", "content": "the cat"},
    {"role": "user", "content": "the cat"},
    {"role": "assistant", "content": "a café 猫\nruns."},
]


def chat_tokenizer(template):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {
        "special_tokens": ["</s>", "<|start|>", "<|end|>"],
        "initial_alphabet": pre_tokenizers.ByteLevel.alphabet(),
    }
    backend.train_from_iterator(
        sentences(50), tokenizers.trainers.BpeTrainer(vocab_size=300, show_progress=False, **options)
    )
    unmarked = template and template.replace("«", "").replace("»", "")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=unmarked)


@pytest.fixture
def corpus_of(tmp_path):
    def make(rows, template=CHATML, length=200, name="a.jsonl", **config):
        path = tmp_path / str(len(list(tmp_path.iterdir()))) / name
        path.parent.mkdir()
        path.write_text(rows) if isinstance(rows, str) else write_jsonl(path, rows)
        documents = Documents.of(sources.scoring_split(str(path)), Columns.of(DataConfig(**config), False))
        return Corpus.of(documents, Tokenizer.from_transformers(chat_tokenizer(template)), Limits(300, length))

    return make


def assert_as_transformers(example, chat, template):
    marked = template.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")
    expected = chat_tokenizer(template).apply_chat_template(
        chat, chat_template=marked, return_assistant_tokens_mask=True
    )
    end = np.flatnonzero(expected["assistant_masks"])[-1] + 1
    assert example.ids.tolist() == expected["input_ids"][:end]
    assert (example.labels != IGNORED).tolist() == expected["assistant_masks"][:end]


def replies(example):
    return chat_tokenizer(None).decode(example.labels[example.labels != IGNORED])


@pytest.mark.parametrize("template", [CHATML, BRACKETS, CLOSING], ids=["chatml", "brackets", "closing"])
def test_the_loss_is_on_every_reply_and_its_ending_and_on_nothing_else(template, corpus_of):
    chats = [CHAT, [{"role": "system", "content": "the dog"}, *CHAT[:3]], CHAT[1:]]
    corpus = corpus_of([{"messages": chat} for chat in chats], template)
    assert len(corpus) == 3
    for example, chat in zip(corpus, chats):
        assert_as_transformers(example, chat, template)


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each_reply(corpus_of):
    corpus = corpus_of([{"messages": CHAT}], THINKING)
    assert_as_transformers(corpus[0], CHAT[:2], THINKING)
    assert corpus[1].ids.tolist() == chat_tokenizer(THINKING).apply_chat_template(CHAT)["input_ids"][:-1]
    assert replies(corpus[1]) == "(thinks)a café 猫\nruns.<|end|>"
    assert "1 split by reply" in corpus.describe()


def test_a_system_turn_that_moves_to_the_latest_question_is_trained_on_as_it_is_prompted(corpus_of):
    template = BRACKETS.replace("messages %}", "messages if m.role != 'system' %}")
    template = template.replace(
        "[Q] ", "[Q] {% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}"
    )
    chat, theirs = [{"role": "system", "content": "猫"}, *CHAT], chat_tokenizer(template)
    for example, i in zip(corpus_of([{"messages": chat}], template), (2, 4), strict=True):
        assert replies(example) == f" {chat[i]['content']} </s>"
        assert theirs.decode(example.ids) == theirs.apply_chat_template(chat[:i], tokenize=False) + replies(example)


@pytest.mark.slow
def test_a_stream_says_what_it_drops(tmp_path, capsys):
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in (CHAT[:2], CHAT[:1])])
    changes = {"data__mixture": [{"source": str(data), "streaming": True}], "data__validation_fraction": 0}
    with contextlib.closing(plan("tiny", None, data__seq_len=64, data__chat=True, **changes).data.batches()) as batches:
        next(batches)
    assert "1 dropped: no reply" in capsys.readouterr().err


SHAREGPT = [{"from": "human", "value": "the cat\n\na dog"}, {"from": "gpt", "value": "runs"}]
MESSAGES = [{"role": "user", "content": "the cat\n\na dog"}, {"role": "assistant", "content": "runs"}]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([{"conversations": SHAREGPT, "id": 1}], {}),
        ([{"instruction": "the cat", "input": "a dog", "output": "runs"}], {}),
        ([{"instruction": "the cat\n\na dog", "input": None, "output": "runs<|end|>"}], {}),
        ([{"prompt": "the cat\n\na dog\n", "completion": " runs"}], {"chat": True}),
        ([{"prompt": MESSAGES[:1], "completion": MESSAGES[1:]}], {}),
        ([{"messages": None, "conversations": SHAREGPT}], {}),
        ([{"text": "other", "messages": MESSAGES}], {"chat": True}),
        ([{"chosen": MESSAGES}], {"text_column": "chosen"}),
        ([{"messages": [MESSAGES[0], {"role": "Assistant", "content": [{"type": "text", "text": "runs"}]}]}], {}),
        (json.dumps({"messages": MESSAGES}, indent=1), {"name": "a.json"}),
        ('messages\n"{}"\n'.format(json.dumps(MESSAGES).replace('"', '""')), {"name": "a.csv"}),
    ],
    ids=range(11),
)
def test_every_usual_shape_gives_the_same_tokens(rows, options, corpus_of):
    (example,) = corpus_of(rows, **options)
    assert_as_transformers(example, MESSAGES, CHATML)


@pytest.mark.parametrize("flag", [{"weight": 0}, {"loss": False}])
def test_a_system_column_is_a_turn_and_a_weight_of_zero_takes_a_reply_out(flag, corpus_of):
    (example,) = corpus_of([{"system": "the dog", "messages": [CHAT[0], CHAT[1] | flag, *CHAT[2:]]}])
    assert "system\nthe dog" in chat_tokenizer(None).decode(example.ids)
    assert replies(example) == "a café 猫\nruns.<|end|>"


def test_rows_without_a_reply_or_cut_before_one_are_counted(corpus_of):
    long = [{"role": "user", "content": "the cat " * 50}, CHAT[1]]
    corpus = corpus_of([{"messages": chat} for chat in (CHAT[:2], CHAT[:1], long, [])], length=60)
    assert (len(corpus), corpus.counts) == (1, {"no reply": 1, "no target within the length limit": 1, "empty": 1})


@pytest.mark.parametrize(
    ("turn", "template", "message"),
    [
        ({"role": "narrator", "content": "a"}, CHATML, "line 2, turn 1 has the unknown role 'narrator'"),
        ({"role": "user", "text": "a"}, CHATML, "line 2, turn 1 has no 'content'"),
        ({"role": "assistant", "content": None, "tool_calls": [{}]}, CHATML, "line 2, turn 1: a call has no name"),
        ({"role": "user", "content": [{"type": "image"}]}, CHATML, "line 2, turn 1: its content should be text"),
        (
            {"role": "tool", "content": "the cat"},
            CHATML.replace("messages %}", "messages if m.role != 'tool' %}"),
            "leaves",
        ),
        (CHAT[0], "{% if messages[2] %}{{ raise_exception('Too long') }}{% endif %}" + CHATML, "line 2: .*Too long"),
        (CHAT[0], CHATML + "{% if add_generation_prompt %}(thinks){% endif %}", "cannot be told apart"),
        (CHAT[0], "{% for m in messages %}{{ m.content }}\n{% endfor %}", "no special token"),
    ],
    ids=range(8),
)
def test_what_cannot_be_masked_rightly_is_refused(turn, template, message, corpus_of):
    with pytest.raises(UserError, match=message):
        corpus_of([{"messages": CHAT[:2]}, {"messages": [turn, *CHAT[:2]]}], template)


def test_a_template_that_writes_the_date_gives_the_same_tokens_every_day(corpus_of):
    (example,) = corpus_of([{"messages": CHAT}], "{{ strftime_now('%d %b %Y') }}" + CHATML)
    assert chat_tokenizer(None).decode(example.ids).startswith("01 Jan 2025")


def test_chats_are_packed_and_a_dry_run_marks_them_under_the_stated_template(tmp_path, capsys):
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": CHAT[:2]}] * 2)
    flags = train_flags("tiny", tmp_path / "run", data, data__seq_len=96, data__validation_fraction=0)
    assert train_command.main([*flags, "--dry_run"]) == 0
    out = capsys.readouterr().out
    assert out.count(r"row 1: 'User: the cat sees\n\nAssistant:« the cat<|endoftext|>»'") == 2
    assert "has no chat template" in out


def test_a_template_file_replaces_the_tokenizers(tmp_path):
    chat_tokenizer(BRACKETS).save_pretrained(tmp_path)
    (tmp_path / "own.jinja").write_text(chat_tokenizer(CHATML).chat_template)
    changes = {"tokenizer__name": str(tmp_path), "tokenizer__chat_template": str(tmp_path / "own.jinja")}
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}])
    made = plan("tiny", data, data__seq_len=200, data__validation_fraction=0, **changes)
    assert_as_transformers(made.data.train[""][0], CHAT, CHATML)
    assert made.card.generation["eos_token_id"] == [0, 2]
