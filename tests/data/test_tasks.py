"""Each task's answers are worked out again from the tokens that the model reads."""

import numpy as np
import pytest

from jaxlm.errors import UserError
from tests.helpers import plan


def rows(spec, **changes):
    """Of the first batch: each row's tokens, and its answers by position."""
    batch = next(plan("hybrid", spec, data__seq_len=64, model__n_layers=2, **changes).data.batches())
    for inputs, targets, weights, segments in zip(*(x[0] for x in batch[:4])):
        yield inputs[segments > 0].tolist(), {int(i): targets[i] for i in np.flatnonzero(weights)}


def test_recall_asks_for_every_keys_value_once():
    for inputs, answers in rows("task:recall:pairs=5:vocab=16:gap=3"):
        table = dict(zip(inputs[0:10:2], inputs[1:10:2]))
        assert answers == {i: table.pop(inputs[i]) for i in range(13, 23, 2)}
        assert inputs[10:13] == [0] * 3 and not table and max(inputs) < 16


def test_copy_asks_for_the_scattered_tokens_in_order():
    for inputs, answers in rows("task:copy:length=40,tokens=7", data__batching="packed"):
        assert inputs[40:] == [1] * 7
        assert answers == dict(zip(range(40, 47), filter(None, inputs[:40]), strict=True))


def test_hops_asks_where_the_links_lead():
    counts = set()
    for inputs, answers in rows("task:hops:links=7:hops=3:vocab=20"):
        links = dict(zip(inputs[0:21:3], inputs[1:21:3]))
        assert list(answers) == list(range(22, 35, 2))
        for i, answer in answers.items():
            hops, node = inputs[i - 1 : i + 1]
            counts.add(hops)
            for _ in range(hops):
                node = links[node]
            assert answer == node != inputs[i]
    assert counts == {1, 2, 3}


def test_the_seed_draws_the_training_rows_and_only_split_seed_the_validation_rows():
    def drawn(**changes):
        data = plan("tiny", "task:recall:rows=500:validation_rows=200", **changes).data
        return [{tuple(example.ids) for example in corpora[""]} for corpora in (data.train, data.validation)]

    train, validation = drawn(seed=0)
    assert (len(train), len(validation), train & validation) == (500, 200, set())
    assert [x == y for x, y in zip(drawn(seed=1), (train, validation))] == [False, True]
    assert [x == y for x, y in zip(drawn(seed=0, data__split_seed=1), (train, validation))] == [True, False]


def test_split_seed_keeps_the_held_out_documents_whatever_the_seed(documents_file):
    def held(**changes):
        return plan("tiny", documents_file, **changes).data.fingerprints["validation"]

    assert held(seed=3) == held(seed=4, data__split_seed=3) != held(seed=4)


@pytest.mark.parametrize(
    ("recipe", "spec", "message"),
    [
        ("tiny", "task:recal", "Did you mean task:recall"),
        ("tiny", "task:recall:pair=3", "Did you mean pairs"),
        ("tiny", "task:recall:8", "sizes are written as"),
        ("tiny", "task:recall:pairs=200", "needs vocab=402"),
        ("tiny", "task:copy:tokens=0", "tokens must be at least 1"),
        ("tiny", "task:recall:pairs=8", "rows of 31 tokens, and seq_len is 16"),
        ("pegasus", "task:recall", "decoder"),
    ],
)
def test_a_task_that_cannot_be_made_is_refused(recipe, spec, message):
    with pytest.raises(UserError, match=message):
        plan(recipe, spec)


def test_rows_are_not_held_out_of_a_task():
    with pytest.raises(UserError, match="fresh validation rows"):
        plan("tiny", "task:recall", data__split="validation")
