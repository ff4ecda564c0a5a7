"""What holds for every family."""

import functools

import jax
import numpy as np
import pytest

from jaxlm.data.batch import Piece, Shape, collate
from jaxlm.objectives.base import score
from jaxlm.objectives.next_token import NextToken
from jaxlm.testing import check_family
from tests.helpers import DECODERS, ENCODER_DECODERS, random_weights, small_card

every_family = pytest.mark.parametrize("family", DECODERS + ENCODER_DECODERS)
OPTIONS = {
    "hybrid": {"mixers": ("mingru", "delta", "window"), "n_layers": 3, "window": 5, "conv_width": 3},
    "llama": {"n_kv_heads": 2},
}
IDS, SOURCE = np.random.default_rng(0).integers(30, size=(2, 2, 12))


@every_family
def test_a_family_keeps_the_rules(family):
    check_family(family, **OPTIONS.get(family, {}))


def pieces(blueprint):
    sources = (SOURCE[0, :5], SOURCE[1, :7]) if blueprint.family.is_encoder_decoder else (None, None)
    shape = Shape(16, 16 if blueprint.family.is_encoder_decoder else 0)
    return Piece(IDS[0, :4], IDS[0, 1:5], sources[0]), Piece(IDS[1, :9], IDS[1, 1:10], sources[1]), shape


@pytest.mark.parametrize("family", ["mingru", "transformer", "recursive", "t5"])
def test_rematerialisation_keeps_the_gradient_with_dropout_on(family):
    plain = small_card(family, dropout=0.2, n_layers=1).blueprint
    first, second, shape = pieces(plain)
    batch, texts, grads = collate([[first, second]], (1,), shape), [], []
    for blueprint in (plain, plain.with_options(remat=True)):
        loss = functools.partial(score, NextToken(), blueprint, batch=batch, dtype="float32", key=jax.random.key(0))
        traced = jax.jit(jax.grad(lambda params, loss=loss: loss(params).terms["targets"])).trace(random_weights(plain))
        texts.append(traced.lower().as_text())
        grads.append(traced.lower().compile()(random_weights(plain)))
    assert texts[1].count("dot_general") > texts[0].count("dot_general")
    for name in grads[0]:
        np.testing.assert_allclose(grads[0][name], grads[1][name], atol=1e-4, err_msg=name)


def test_twelve_layers_keep_their_order():
    blueprint = small_card("transformer", n_layers=12).blueprint
    params = random_weights(blueprint)
    for i, block in enumerate(blueprint.build(dict(sorted(params.items()))).blocks):
        np.testing.assert_array_equal(block.qkv.kernel[...], params[f"blocks.{i}.qkv.kernel"])
