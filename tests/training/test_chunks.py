"""train.chunk_len, against the same rows read whole."""

import functools

import jax
import numpy as np
import pytest

from jaxlm.data.batch import Piece, Shape, collate
from jaxlm.errors import UserError
from jaxlm.objectives import NextToken
from jaxlm.objectives.base import score
from tests.helpers import (
    assert_same_run,
    curve,
    finish,
    plan,
    random_weights,
    relative_error,
    small_card,
    start,
    train,
    train_flags,
)


def batch_of(lengths, room):
    """A row for each list of documents' lengths."""
    rng = np.random.default_rng(0)
    rows = [[Piece(*rng.integers(20, size=(2, length))) for length in row] for row in lengths]
    return collate(rows, (len(rows),), Shape(room))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def gradient(blueprint, chunk_len, dtype, params, batch):
    def loss(params):
        found = score(NextToken(chunk_len=chunk_len), blueprint, params, batch, dtype)
        return found.terms["targets"], found.metrics["loss"]

    return jax.grad(loss, has_aux=True)(params)


@pytest.mark.parametrize(
    ("family", "options"),
    [("mingru", {}), ("hybrid", {"mixers": ("conv_delta", "short_conv")})],
)
def test_the_gradient_is_the_whole_rows(family, options):
    blueprint = small_card(family, **options).blueprint
    # Documents cross a chunk's end, begin at one and just before one; and some chunks are empty.
    arguments = "float32", random_weights(blueprint), batch_of([[70], [16, 15, 30], [5], []], 70)
    (got, got_loss), (expected, expected_loss) = (gradient(blueprint, x, *arguments) for x in (16, 0))
    np.testing.assert_allclose(got_loss, expected_loss, rtol=1e-6)
    for name, whole in expected.items():
        assert relative_error(got[name], np.asarray(whole)) < 1e-4, name


def test_many_chunks_add_up_in_float32():
    blueprint = small_card("mingru", n_layers=1).blueprint
    arguments = "bfloat16", random_weights(blueprint), batch_of([[8192]], 8192)
    got, expected = (gradient(blueprint, x, *arguments)[0]["lm_head.kernel"] for x in (16, 0))
    assert relative_error(got, np.asarray(expected)) < 0.01


def test_memory_hardly_grows_with_the_row():
    blueprint = small_card("mingru", n_layers=1).blueprint

    def bytes_a_token(chunk_len, length=2**16):
        lowered = gradient.lower(blueprint, chunk_len, "float32", blueprint.shapes, batch_of([[]], length))
        return lowered.compile().memory_analysis().temp_size_in_bytes / length

    assert bytes_a_token(256) < bytes_a_token(0) / 20


def test_a_run_with_carried_state_has_the_same_curve_and_resumes(text_file, tmp_path):
    keys = {"model__dropout": 0, "data__seq_len": 24}
    train("mingru", tmp_path / "whole", text_file, **keys)
    train("mingru", tmp_path / "chunks", text_file, train__chunk_len=10, **keys)
    for name in ("train/loss", "eval/loss"):
        assert curve(tmp_path / "chunks", name) == pytest.approx(curve(tmp_path / "whole", name), abs=1e-5)
    for stop_after in (2, None):
        train("mingru", tmp_path / "broken", text_file, stop_after, train__chunk_len=10, **keys)
    assert_same_run(tmp_path / "chunks", tmp_path / "broken")


@pytest.mark.slow
def test_sharded_weights_give_the_same_curve(text_file, tmp_path):
    keys = {"model__d_model": 128, "model__d_ff": 1024, "train__chunk_len": 6, "train__accumulation_steps": 2}
    train("mingru", tmp_path / "one", text_file, **keys)
    finish(start("train", train_flags("mingru", tmp_path / "four", text_file, parallel__fsdp=2, **keys), devices=4))
    assert curve(tmp_path / "four") == pytest.approx(curve(tmp_path / "one"), abs=1e-4)


@pytest.mark.parametrize(
    ("recipe", "keys", "message"),
    [("tiny", {}, "a model with no attention"), ("mingru", {"objective__name": "dpo"}, "objective.name=next_token")],
)
def test_what_needs_whole_rows_is_refused(recipe, keys, message, text_file):
    with pytest.raises(UserError, match=message):
        plan(recipe, text_file, train__chunk_len=8, **keys)
