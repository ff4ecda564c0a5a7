import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxlm
from jaxlm.data.options import DataConfig, TokenizerConfig
from jaxlm.data.read import sources
from jaxlm.data.read.columns import Columns
from jaxlm.data.read.documents import Documents
from jaxlm.data.text import encoding
from jaxlm.data.text.tokenizer import Tokenizer
from jaxlm.data.text.vocabulary import make_tokenizer
from tests.helpers import curve, plan, sentences, train, write_jsonl


def trained_on(text, name, **options):
    documents = Documents.of(sources.from_string(text), Columns.of(DataConfig(), False))
    return make_tokenizer(TokenizerConfig(name=name, **options), [documents], [], "", needs_pad=False)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.text(st.characters(codec="utf-8"), min_size=1), st.sampled_from(["char", "bpe", "byte_bpe"]))
def test_any_text_survives_a_round_trip_and_its_bytes_are_counted(text, name):
    tokenizer = trained_on(text, name)
    ids = tokenizer.encode([text])[0]
    assert tokenizer.decode(ids) == text
    assert tokenizer.byte_counts[ids].sum() == len(text.encode())


def test_the_alphabet_comes_from_all_splits_and_merges_from_training_alone(tmp_path):
    (tmp_path / "a.txt").write_text("abab " * 90 + "zqzq " * 10)
    tokenizer = plan("tiny", tmp_path / "a.txt", tokenizer__name="bpe").card.tokenizer
    assert [len(ids) for ids in tokenizer.encode([" abab", "zqzq"])] == [1, 4]
    assert tokenizer.eos_id is None


def test_bpe_reaches_its_size_and_transformers_gives_the_same_ids():
    text = " ".join(sentences(50))
    tokenizer = trained_on(text, "bpe", vocab_size=40, special_tokens=("<x>",))
    theirs = tokenizer.to_transformers()
    assert len(theirs) == tokenizer.size == 40
    assert theirs(f"<x>{text}").input_ids == tokenizer.encode([f"<x>{text}"])[0].tolist()
    assert theirs.decode(theirs(text).input_ids) == text


def test_byte_bpe_merges_and_takes_characters_that_it_never_saw(tmp_path):
    trained_on(" ".join(sentences(50)), "byte_bpe", vocab_size=280, special_tokens=("<x>",)).save(tmp_path)
    ours, theirs = Tokenizer.read(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    text = "the Ωμέγα\t語 🙂<x> cat"
    ids = ours.encode([text])[0].tolist()
    assert ours.size == 280 and len(ours.encode([" the"])[0]) == 1
    assert ids == theirs(text).input_ids
    assert ours.decode(ids, keep_special=True) == theirs.decode(ids) == text


@pytest.mark.parametrize("name", ["char", "bpe"])
@pytest.mark.parametrize("recipe", ["tiny", "pegasus"])
def test_new_characters_get_new_ids_and_old_ids_stay(recipe, name, pairs_file, tmp_path):
    keys = {"tokenizer__name": name, "tokenizer__vocab_size": 40, "tokenizer__special_tokens": "<x>"}
    first = plan(recipe, pairs_file, **keys)
    old = first.card.tokenizer
    assert first.data.splits.grown(old) is old
    rows = [{"prompt": f"<x>the ñ{i}", "completion": "語"} for i in range(2)]
    splits = plan(recipe, write_jsonl(tmp_path / "new.jsonl", rows), **keys).data.splits
    splits.grown(old).with_special_tokens(["<y>"]).save(tmp_path / "grown")

    ours = Tokenizer.read(tmp_path / "grown")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "grown")
    added = {token: i for i, token in enumerate([*"01ñ語", "<y>"], old.size)}
    assert theirs.get_vocab() == old.to_transformers().get_vocab() | added
    assert (ours.eos_id, ours.pad_id) == (old.eos_id, old.pad_id)
    text = "the cat<x>ñ 語<|endoftext|><y>"
    ids = ours.encode([text])[0].tolist()
    assert ids == theirs(text, add_special_tokens=False).input_ids
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True) == "the catñ 語"


def test_a_model_goes_on_with_new_characters_and_keeps_what_it_knew(trained, tmp_path):
    (text := tmp_path / "new.txt").write_text("the señor sees 語.\n" * 60)
    train("tiny", tmp_path / "run", text, model__pretrained=str(trained), optim__learning_rate=0.05)
    old, new = jaxlm.load(trained), jaxlm.load(tmp_path / "run")
    ids, size = [old.tokenizer("the cat").input_ids], len(old.tokenizer)
    assert new.tokenizer("ñ語").input_ids == [size, size + 1]
    assert new.evaluate(text)["loss"] < curve(tmp_path / "run", "eval/loss")[0] - 0.5

    train("tiny", tmp_path / "start", text, stop_after=0, model__pretrained=str(trained))
    start = jaxlm.load(tmp_path / "start")
    np.testing.assert_allclose(start.logits(ids)[..., :size], old.logits(ids), atol=1e-6)
    assert plan("tiny", text, tokenizer__name=str(trained / "model")).card.tokenizer.size == size + 2


def test_a_byte_level_tokenizer_knows_its_bytes_and_is_not_changed_by_chunking(monkeypatch):
    backend = tokenizers.ByteLevelBPETokenizer()
    text = "  \n\n".join(f"{line}\t¡é\u00ad 語 it's" for line in sentences(40))
    backend.train_from_iterator([text], vocab_size=330, show_progress=False)
    tokenizer = Tokenizer.from_backend(tokenizers.Tokenizer.from_str(backend.to_str()))
    whole = tokenizer.encode([text])[0]
    assert b"".join(tokenizer.token_bytes[i] for i in whole) == text.encode()
    monkeypatch.setattr(encoding, "CHUNK", 40)
    parts = list(encoding.chunks([text[:333], text[333:]]))
    assert len(parts) > 40
    np.testing.assert_array_equal(np.concatenate(tokenizer.encode(parts)), whole)


@pytest.mark.slow
def test_a_hub_tokenizer_gets_its_added_tokens_in_order():
    tokenizer = make_tokenizer(
        TokenizerConfig(name="gpt2", special_tokens=("<|startoftext|>", "<pad>")), [], [], "", needs_pad=False
    )
    assert tokenizer.encode(["<|startoftext|>Hello world<pad>"])[0].tolist() == [50257, 15496, 995, 50258]
    assert (tokenizer.eos_id, tokenizer.pad_id, tokenizer.size) == (50256, 50258, 50259)
