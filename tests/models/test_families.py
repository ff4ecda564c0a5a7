"""What holds for every family."""

import functools

import jax
import numpy as np
import pytest

from jaxlm.data.batch import Piece, Shape, collate
from jaxlm.evaluation.loss import score
from jaxlm.models import Tokens
from tests.helpers import DECODERS, ENCODER_DECODERS, random_weights, small_card, small_lm

every_family = pytest.mark.parametrize("family", DECODERS + ENCODER_DECODERS)
IDS, SOURCE = np.random.default_rng(0).integers(30, size=(2, 2, 12))


def logits(lm, ids):
    return np.asarray(lm.logits(SOURCE, ids) if lm.model.is_encoder_decoder else lm.logits(ids))


@every_family
def test_later_tokens_change_nothing_earlier(family):
    lm, changed = small_lm(family), np.concatenate([IDS[:, :7], SOURCE[:, 7:]], 1)
    np.testing.assert_array_equal(logits(lm, IDS)[:, :7], logits(lm, changed)[:, :7])
    assert np.abs(logits(lm, IDS)[:, 7:] - logits(lm, changed)[:, 7:]).max() > 0.1


@every_family
def test_uneven_chunks_and_single_tokens_equal_the_whole(family):
    lm = small_lm(family)

    @jax.jit
    def feed(model, ids, start, state):
        memory = model.encode(Tokens.whole(SOURCE)) if model.is_encoder_decoder else None
        output = model(Tokens.whole(ids, start), state, memory=memory)
        return model.head()(output.hidden), output.state

    state, parts = lm.model.initial_state(2, 16), []
    for start, stop in [(0, 1), (1, 6), (6, 7), (7, 12)]:
        part, state = feed(lm.model, IDS[:, start:stop], start, state)
        parts.append(part)
    np.testing.assert_allclose(np.concatenate(parts, 1), logits(lm, IDS), atol=2e-5)


def pieces(blueprint):
    sources = (SOURCE[0, :5], SOURCE[1, :7]) if blueprint.family.is_encoder_decoder else (None, None)
    shape = Shape(16, 16 if blueprint.family.is_encoder_decoder else 0)
    return Piece(IDS[0, :4], IDS[0, 1:5], sources[0]), Piece(IDS[1, :9], IDS[1, 1:10], sources[1]), shape


@every_family
def test_packed_documents_have_the_loss_that_they_have_alone(family):
    blueprint = small_card(family).blueprint
    first, second, shape = pieces(blueprint)
    scorer = jax.jit(functools.partial(score, blueprint, jax.device_put(random_weights(blueprint)), dtype="float32"))
    packed = collate([[first, second]], (1,), shape)
    for segment, piece in enumerate((first, second), 1):
        only_this = packed._replace(weights=packed.weights * (packed.segments == segment))
        alone = scorer(collate([[piece]], (1,), shape)).cross_entropy
        np.testing.assert_allclose(scorer(only_this).cross_entropy, alone, rtol=2e-6)


@pytest.mark.parametrize("family", ["mingru", "transformer", "recursive", "t5"])
def test_rematerialisation_keeps_the_gradient_with_dropout_on(family):
    plain = small_card(family, dropout=0.2, n_layers=1).blueprint
    first, second, shape = pieces(plain)
    batch, texts, grads = collate([[first, second]], (1,), shape), [], []
    for blueprint in (plain, plain.with_options(remat=True)):
        loss = functools.partial(score, blueprint, batch=batch, dtype="float32", key=jax.random.key(0))
        traced = jax.jit(jax.grad(lambda params, loss=loss: loss(params).cross_entropy)).trace(random_weights(plain))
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
