"""Frozen weights, and the stacks in which a deep model holds them."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

from jaxlm.data.batch import Shape, collate
from jaxlm.models import Tokens
from jaxlm.objectives.base import score
from jaxlm.objectives.next_token import NextToken
from jaxlm.ops import Head
from jaxlm.ops.cross_entropy import score_tokens
from jaxlm.ops.head import Rows
from tests.helpers import random_weights, small_card

TOKENS = Tokens.whole(np.random.default_rng(0).integers(30, size=(2, 9)))


def with_lora(family, **options):
    return dataclasses.replace(small_card(family, **options).blueprint, lora_rank=2)


def split(blueprint, params):
    """The trainable weights, and the frozen ones as training holds them."""
    frozen = {name: params[name] for name in blueprint.frozen}
    for stack, names in blueprint.stacks.items():
        frozen[stack] = np.stack([frozen.pop(name) for name in names])
    return {name: params[name] for name in blueprint.trainable}, frozen


def gradient(blueprint):
    def loss(trainable, frozen):
        model, key = blueprint.build(trainable | frozen), jax.random.key(0)
        memory = model.encode(TOKENS, key=key) if model.is_encoder_decoder else None
        return model.head()(model(TOKENS, memory=memory, key=key).hidden).var()

    return jax.jit(jax.grad(loss))


def test_only_lora_freezes_weights_that_could_be_trained():
    plain, adapted = small_card("pegasus").blueprint, with_lora("pegasus")
    assert plain.frozen == ["decoder.sinusoids", "encoder.sinusoids", "logits_bias"]
    assert not plain.is_partly_frozen
    assert adapted.frozen == list(plain.shapes)
    assert adapted.is_partly_frozen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"), [("hybrid", {"mixers": ("mingru", "window"), "n_layers": 5}), ("t5", {})]
)
def test_stacked_weights_give_the_gradient_and_the_export_of_those_by_layer(family, options):
    looped = with_lora(family, dropout=0.2, scan_layers=True, **options)
    unrolled = looped.with_options(scan_layers=False)
    params = random_weights(looped)
    trainable, frozen = split(looped, params)
    assert looped.stacks and not unrolled.stacks
    assert {x: y.shape for x, y in frozen.items()} == {x: y.shape for x, y in looped.frozen_shapes("float32").items()}

    got = gradient(looped)(trainable, frozen)
    for name, expected in gradient(unrolled)(*split(unrolled, params)).items():
        np.testing.assert_allclose(got[name], expected, atol=1e-4, rtol=1e-4, err_msg=name)
    np.testing.assert_equal(looped.merge_adapters(trainable | frozen)[1], unrolled.merge_adapters(params)[1])


@pytest.mark.slow
def test_a_deep_stack_under_lora_is_one_loop_with_no_copy_of_its_frozen_weights():
    def lowered(layers):
        blueprint = with_lora("llama", n_layers=layers, d_model=256, d_ff=1024)
        trainable = {name: blueprint.shapes[name] for name in blueprint.trainable}
        return gradient(blueprint).lower(trainable, blueprint.frozen_shapes("float32"))

    deep = lowered(20)
    assert deep.as_text().count("dot_general") < lowered(2).as_text().count("dot_general")
    compiled = deep.compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 3
    assert " conditional(" not in compiled.as_text()


def test_trained_rows_give_the_losses_hits_and_gradients_of_a_whole_head(platform):
    rng, ids = np.random.default_rng(0), np.array([7, 0, 3])
    hidden, kernel, bias, change = (np.float32(rng.normal(size=x)) for x in [(3, 9, 4), (4, 11), 11, (3, 4)])
    best = (hidden @ jax.numpy.array(kernel).at[:, ids].add(change.T) + bias).argmax(-1)
    targets = np.where(rng.random((3, 9)) < 0.5, best, rng.integers(11, size=(3, 9)))
    weights = np.float32(rng.random((3, 9)) < 0.8) / 2

    def whole(hidden, change):
        logits = hidden @ jax.numpy.array(kernel).at[:, ids].add(change.T) + bias
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets) * weights
        return losses.sum(), (losses, (best == targets) * weights)

    def ours(hidden, change):
        total, scores = score_tokens(hidden, Head(kernel, bias, Rows(ids, change)), targets, weights, chunk_logits=99)
        return total, (scores.losses, scores.hits)

    got, expected = (jax.jit(jax.grad(f, (0, 1), has_aux=True))(hidden, change) for f in (ours, whole))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), got, expected)


@pytest.mark.parametrize("tie_head", [True, False])
def test_trained_rows_need_no_copy_of_their_table(tie_head):
    blueprint = with_lora("llama", n_layers=1, d_model=256, vocab_size=100_000, tie_head=tie_head)
    blueprint, batch = dataclasses.replace(blueprint, lora_rows=(5, 99_999)), collate([], (2,), Shape(16))

    def loss(trainable, frozen, batch):
        return score(NextToken(), blueprint, trainable | frozen, batch, "float32").terms["targets"]

    trainable = {name: blueprint.shapes[name] for name in blueprint.trainable}
    compiled = jax.jit(jax.grad(loss)).lower(trainable, blueprint.frozen_shapes("float32"), batch).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 256 * 100_000 / 4
