"""What holds for every family."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from jaxlm.data.batch import Piece, Shape, collate
from jaxlm.models import FAMILIES
from jaxlm.objectives.base import score
from jaxlm.objectives.next_token import NextToken
from jaxlm.testing import check_family
from tests.helpers import DECODERS, ENCODER_DECODERS, random_weights, relative_error, small_card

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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["gpu"], indirect=True)
def test_a_loop_in_bfloat16_keeps_its_blocks_inputs_in_that_type_and_its_loss_exact(platform):
    plain = small_card("llama", dropout=0.2, n_layers=3, scan_layers=True).blueprint
    first, second, shape = pieces(plain)
    batch, params = collate([[first, second]], (1,), shape), random_weights(plain)

    def loss_and_gradient(blueprint, dtype):
        loss = functools.partial(score, NextToken(), blueprint, batch=batch, dtype=dtype, key=jax.random.key(0))
        return jax.jit(jax.value_and_grad(lambda params: loss(params).terms["targets"]))

    recomputed = loss_and_gradient(plain.with_options(remat=True), "bfloat16")
    program, inputs = str(recomputed.trace(params).jaxpr), f"[3,1,16,{plain.config.d_model}]"
    assert f"bf16{inputs}" in program and f"f32{inputs}" not in program
    loss, grads = recomputed(params)
    kept_loss, kept_grads = loss_and_gradient(plain, "bfloat16")(params)
    _, exact = loss_and_gradient(plain, "float32")(params)
    np.testing.assert_allclose(loss, kept_loss, rtol=1e-6)
    errors = [[relative_error(x[name], exact[name]) for name in exact] for x in (grads, kept_grads)]
    assert np.mean(errors[0]) < 1.5 * np.mean(errors[1])


def test_twelve_layers_keep_their_order():
    blueprint = small_card("transformer", n_layers=12).blueprint
    params = random_weights(blueprint)
    for i, block in enumerate(blueprint.build(dict(sorted(params.items()))).blocks):
        np.testing.assert_array_equal(block.qkv.kernel[...], params[f"blocks.{i}.qkv.kernel"])


def test_a_subclass_of_a_rotary_config_may_count_blocks():
    @dataclasses.dataclass(frozen=True)
    class Counting(FAMILIES["llama"].Config):
        n_blocks: int = 7

    assert Counting(n_layers=2).n_blocks == 7
    with pytest.raises(ValueError, match="unrotated_blocks must hold numbers from 0 to 1"):
        Counting(n_layers=2, unrotated_blocks=(2,))
