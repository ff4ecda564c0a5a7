import numpy as np
import pytest

from jaxlm.data.batch import Piece, Shape, collate
from jaxlm.data.options import DataConfig
from jaxlm.data.read import sources
from jaxlm.data.read.columns import Columns
from jaxlm.data.read.documents import Documents
from jaxlm.data.text.corpus import Corpus
from jaxlm.data.text.encoding import Limits
from jaxlm.decoding.generate import Generator
from jaxlm.errors import UserError
from tests.helpers import char_tokenizer, small_card, write_jsonl

EOS = char_tokenizer().eos_id
DECODER, SEQ2SEQ = Limits(100, 16), Limits(100, 8, source_length=16, start_id=0, pad_id=0)


@pytest.fixture
def corpus_of(tmp_path):
    def make(rows, limits=DECODER):
        path = write_jsonl(tmp_path / f"rows{len(list(tmp_path.iterdir()))}.jsonl", rows)
        columns = Columns.of(DataConfig(), bool(limits.source_length))
        return Corpus.of(Documents.of(sources.scoring_split(str(path)), columns), char_tokenizer(), limits)

    return make


def first_row(corpus):
    return collate([[Piece.of(corpus[0])]], (1,), Shape(16, 16 * (corpus[0].source is not None)))


@pytest.mark.parametrize(
    "row",
    [
        {"text": "ab"},
        {"input_ids": [0, 1, EOS, EOS, EOS], "attention_mask": [1, 1, 1, 0, 0]},
        {"input_ids": [EOS, 0, 1, EOS], "attention_mask": [0, 1, 1, 1], "labels": [-100, 0, 1, EOS]},
        {"input_ids": [0, 1, EOS, EOS, EOS], "labels": [0, 1, EOS, -100, -100], "note": "ignored"},
    ],
)
def test_padding_with_the_eos_id_leaves_two_targets(row, corpus_of):
    batch = first_row(corpus_of([row]))
    assert batch.targets[batch.weights > 0].tolist() == [1, EOS]


def test_a_prompt_has_the_same_ids_in_training_and_generation_and_no_loss(corpus_of):
    batch = first_row(corpus_of([{"prompt": "Answer: ", "completion": "hi"}]))
    prompt = Generator(small_card("transformer"), {}, {}).encode(["Answer: "])[0]
    np.testing.assert_array_equal(batch.inputs[0, : len(prompt)], prompt)
    assert batch.targets[batch.weights > 0].tolist() == [7, 8, EOS]


def test_dropped_and_cut_rows_are_counted(corpus_of):
    long_prompt, long_completion = {"prompt": "a" * 20, "completion": "b"}, {"prompt": "a", "completion": "b" * 20}
    corpus = corpus_of([{"text": "plain"}, long_prompt, long_completion, {"prompt": "a", "completion": " "}])
    assert corpus.counts == {"no target within the length limit": 1, "cut": 1, "empty": 1}
    assert corpus.lengths.tolist() == [5, 16]
    np.testing.assert_array_equal(corpus[0].labels, corpus[0].ids)
    assert "1 dropped: no target within the length limit" in corpus.describe()
    with pytest.raises(UserError, match=r"no usable row \(2 dropped: no target within the length limit"):
        corpus_of([long_prompt] * 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 100]}, "token id 100"),
        ({"input_ids": [-1, 2]}, "token id -1"),
        ({"input_ids": [1, 2], "labels": [1, 100]}, "label 100"),
        ({"input_ids": [1, 2], "labels": [1]}, "labels and input_ids differ"),
        ({"input_ids": [1.5, 2]}, "'input_ids' should be a list of whole numbers"),
    ],
)
def test_bad_ids_are_reported_by_row(row, message, corpus_of):
    with pytest.raises(UserError, match=f"line 2: {message}"):
        corpus_of([{"input_ids": [1, 2]}, row])


@pytest.mark.parametrize("padding", [-100, 0])
def test_a_decoders_input_is_its_labels_after_the_start_token(padding, corpus_of):
    batch = first_row(corpus_of([{"input_ids": [9, EOS, 0], "labels": [5, 6, EOS, padding]}], SEQ2SEQ))
    real = batch.segments[0] > 0
    assert (batch.inputs[0, real].tolist(), batch.targets[0, real].tolist()) == ([0, 5, 6], [5, 6, EOS])
    assert batch.source[1].sum() == 2


@pytest.mark.parametrize(
    "row", [{"source": "a" * 40, "target": "b" * 9}, {"input_ids": [4] * 39 + [EOS], "labels": [1] * 9 + [EOS]}]
)
def test_long_sources_and_targets_are_cut_to_end_in_eos(row, corpus_of):
    corpus = corpus_of([row], SEQ2SEQ)
    assert (len(corpus[0].source), corpus[0].source[-1]) == (16, EOS)
    assert corpus[0].ids[1:].tolist() == [1] * 7 + [EOS]
    assert corpus.counts == {"source cut": 1, "cut": 1}


def test_limits_are_capped_at_an_encoder_decoders_positions_and_refused_by_a_decoder():
    assert small_card("pegasus", max_positions=16).limits(40).source_length == 16
    with pytest.raises(UserError, match="only 16 positions"):
        small_card("transformer", max_positions=16).limits(40)


def test_ids_that_end_with_another_eos_are_caught(corpus_of):
    with pytest.raises(UserError, match="another tokenizer"):
        corpus_of([{"input_ids": [9, 2], "labels": [5, 2]}], SEQ2SEQ)
