"""BOS, EOS, masks and spaces, with transformers' tokenizers as the oracle."""

import json

import pytest
import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from jaxlm.data.options import DataConfig
from jaxlm.data.read import readers, sources
from jaxlm.data.read.columns import Columns
from jaxlm.data.read.documents import Documents
from jaxlm.data.text import encoding
from jaxlm.data.text.corpus import Corpus
from jaxlm.data.text.encoding import IGNORED, Limits
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.errors import UserError
from tests.helpers import char_tokenizer, plan, sentences, write_jsonl

STYLES = ["prepended", "metaspace", "words"]  # as Llama 2's first files, its later ones, and T5's have it


def sentencepiece(style):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", fuse_unk=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=90, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    backend.train_from_iterator([*sentences(50), "unloaded\n"], trainer)
    backend.decoder = decoders.Metaspace()
    if style == "prepended":
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    if style == "words":
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    template = "$A </s>" if style == "words" else "<s> $A"
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


@pytest.fixture
def corpus_of(tmp_path):
    def make(content, tokenizer, **limits):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.{'txt' if isinstance(content, str) else 'jsonl'}"
        path.write_text(content) if isinstance(content, str) else write_jsonl(path, content)
        limits = Limits(**{"vocab_size": 100, "length": 64} | limits)
        columns = Columns.of(DataConfig(), bool(limits.source_length))
        ours = tokenizer if isinstance(tokenizer, Tokenizer) else Tokenizer.from_transformers(tokenizer)
        return Corpus.of(Documents.of(sources.scoring_split(str(path)), columns), ours, limits)

    return make


def targets(example):
    labels = (example.ids if example.labels is None else example.labels)[1:]
    return labels[labels != IGNORED].tolist()


@pytest.mark.parametrize("style", STYLES[:2])
def test_a_text_has_the_tokenizers_bos_once_and_one_eos(style, corpus_of):
    theirs = sentencepiece(style)
    expected = theirs("the cat").input_ids
    rows = corpus_of(["the cat", "the cat</s>", "the cat</s></s>\n", "<s>the cat"], theirs)
    assert [rows[i].ids.tolist() for i in range(3)] == [[*expected, 2]] * 3
    assert rows[3].ids.tolist().count(1) == 1
    assert corpus_of("the cat", theirs)[0].ids.tolist() == expected
    assert corpus_of(["the cat"], theirs, bos=False)[0].ids.tolist() == [*expected[1:], 2]


def test_an_encoder_decoders_texts_end_in_one_eos(corpus_of):
    theirs = sentencepiece("words")
    example = corpus_of([{"source": "the cat </s>", "target": "a dog</s>"}], theirs, source_length=16)[0]
    assert (example.source.tolist(), targets(example)) == (theirs("the cat").input_ids, theirs("a dog").input_ids)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("pair", [("un", "loaded"), ("the cat", " sees"), ("the cat ", "sees"), ("", "the cat")])
def test_a_prompt_and_its_completion_join_to_their_text(style, pair, corpus_of):
    theirs = sentencepiece(style)
    example = corpus_of([dict(zip(("prompt", "completion"), pair))], theirs)[0]
    assert theirs.decode(example.ids, skip_special_tokens=True) == "".join(pair)


@pytest.mark.parametrize("style", STYLES)
def test_new_text_keeps_the_space_that_joins_it_to_its_prompt(style):
    ours = Tokenizer.from_transformers(sentencepiece(style))
    for prompt, rest in [("the cat", " sees a dog"), ("un", "loaded")]:
        assert ours.decode(ours.encode([rest], after=[prompt[-1]])[0], goes_on=True) == rest


@pytest.mark.parametrize("style", STYLES)
def test_a_long_document_has_the_ids_of_one_call(style, corpus_of, monkeypatch):
    for module, name, value in [(encoding, "CHUNK", 64), (readers, "BLOCK", 100), (readers, "LONG", 300)]:
        monkeypatch.setattr(module, name, value)
    theirs, text = sentencepiece(style), " ".join(sentences(40))
    corpus = corpus_of(f"a cat\n<|endoftext|>\n{text}\n<|endoftext|>\na dog", theirs, length=2000)
    expected = [theirs(x).input_ids + [2] * (style != "words") for x in ("a cat", text, "a dog")]
    assert [corpus[i].ids.tolist() for i in range(3)] == expected
    cut = corpus_of(f"{text}\n<|endoftext|>\n", theirs, length=100, truncate=True)
    assert (cut[0].ids.tolist(), cut.counts) == (expected[1][:101], {"cut": 1})


def test_characters_that_become_the_unknown_token_are_counted_and_shown(corpus_of, capsys):
    corpus_of(["a {cat}", "the <unk> dog"], sentencepiece("words"))
    said = capsys.readouterr().err
    assert "lacks 2 characters" in said and "(10%)" in said and "'{', '}'" in said


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"completion_mask": [0, 0, 1, 1]}, [7, 8]),
        ({"assistant_masks": [False, True, False, True]}, [6, 8]),
        ({"loss_mask": [0.0, 1.0, 0.0, 0.0]}, [6]),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 0]}, [7]),
        ({"completion_mask": [0, 1, 1, 1], "labels": [5, 6, -100, 8]}, [6, 8]),
        ({"completion_mask": [0, 0, 1, 1], "attention_mask": [1, 1, 1, 0]}, [7]),
    ],
)
def test_a_loss_mask_picks_the_targets(columns, expected, corpus_of):
    assert targets(corpus_of([{"input_ids": [5, 6, 7, 8]} | columns], char_tokenizer())[0]) == expected


def test_a_mask_that_is_not_used_or_does_not_fit_is_reported(corpus_of, capsys):
    corpus_of([{"input_ids": [5, 6], "reward_mask": [0, 1], "special_tokens_mask": [0, 0]}], char_tokenizer())
    said = capsys.readouterr().err
    assert "'reward_mask'" in said and "special" not in said
    with pytest.raises(UserError, match="line 1: 'completion_mask' should be a list with a 0 or 1 for each of the 2"):
        corpus_of([{"input_ids": [5, 6], "completion_mask": [1]}], char_tokenizer())


def test_every_file_of_a_tokenizer_goes_along(tmp_path):
    theirs = sentencepiece("metaspace")
    theirs.chat_template = {"default": "{{ messages }}", "tools": "{{ tools }}"}
    theirs.save_pretrained(tmp_path / "a")
    (tmp_path / "a/vocab.txt").write_text("kept")
    Tokenizer.from_pretrained(str(tmp_path / "a")).with_special_tokens(["<x>"]).save(tmp_path / "b")
    (tmp_path / "b/config.json").write_text(json.dumps({}))
    Tokenizer.read(tmp_path / "b").save(tmp_path / "c")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "c").chat_template == theirs.chat_template
    assert (tmp_path / "c/vocab.txt").read_text() == "kept" and not (tmp_path / "c/config.json").exists()


def test_a_mixtures_state_stays_small_beside_a_long_document(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["the cat " * 40_000])
    batches = plan("tiny", None, data__mixture=[{"source": str(path)}], data__validation_fraction=0).data.batches()
    next(batches)
    assert max(len(rest["inputs"]) for rest in batches.get_state()["rests"]) < 40_000
    batches.close()
