import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxlm.data.batch import Piece, Shape, collate
from jaxlm.models import Tokens
from jaxlm.models.layers import (
    MLP,
    Attention,
    Block,
    CausalConv,
    Context,
    ConvolvedDelta,
    GatedDelta,
    Linear,
    Norm,
    Recurrence,
    Role,
    Rotary,
    ShortConv,
    run_stack,
)
from jaxlm.models.layers.replacement import DeltaReplacement, GRUReplacement
from jaxlm.models.params import Blueprint
from jaxlm.models.routers import TokenRouter
from jaxlm.objectives.base import score
from jaxlm.objectives.next_token import NextToken
from tests.helpers import DECODERS, ENCODER_DECODERS, random_weights, relative_error, small_card, small_lm
from tests.release.own_family import Near, NearConfig

X = np.random.default_rng(0).normal(size=(2, 12, 16)).astype(np.float32)
WHOLE = Context(*Tokens.whole(np.zeros((2, 12), int))[1:])
MIXERS = {
    "minGRU for attention": lambda rngs: GRUReplacement(16, 2, 6, rngs=rngs),
    "delta for attention": lambda rngs: DeltaReplacement(16, 2, 6, rngs=rngs),
    "convolved delta": lambda rngs: ConvolvedDelta(16, 4, 3, 5, key_heads=2, taps=3, std=0.3, rngs=rngs),
    "short convolution": lambda rngs: ShortConv(16, 3, std=0.3, bias=True, rngs=rngs),
    "attention": lambda rngs: Attention(
        16,
        4,
        8,
        std=0.3,
        kv_heads=2,
        window=5,
        rotary=Rotary(100.0, 0.5, True),
        qk_norm_eps=1e-6,
        fused=True,
        rngs=rngs,
    ),
    "recurrence": lambda rngs: Recurrence(16, 8, out_std=0.3, rngs=rngs),
    "delta": lambda rngs: GatedDelta(16, 2, 4, 8, std=0.3, rngs=rngs),
    "convolution": lambda rngs: CausalConv(16, 4, rngs=rngs),
}


@jax.jit
def call(mixer, x, state, context):
    return mixer(x, state, context)


@pytest.mark.parametrize("name", MIXERS)
def test_each_row_goes_on_from_its_own_place_whatever_padding_surrounds_it(name):
    mixer = MIXERS[name](nnx.Rngs(0))
    expected, _ = call(mixer, X, None, WHOLE)
    state, done = mixer.initial_state(2, 12), [0, 0]
    # For each call and row, the padding before the tokens, and their number.
    for layout in [[(0, 2), (3, 3)], [(0, 0), (1, 4)], [(0, 6), (5, 1)], [(2, 4), (0, 4)]]:
        x, segments, positions = np.full((2, 6, 16), 9, np.float32), np.zeros((2, 6), int), np.zeros((2, 6), int)
        for row, (before, count) in enumerate(layout):
            places, at = np.arange(done[row], done[row] + count), (row, slice(before, before + count))
            x[at], segments[at], positions[at] = X[row, places], 1, places
            done[row] += count
        y, state = call(mixer, x, state, Context(segments, positions))
        np.testing.assert_allclose(
            y[segments > 0], expected[np.nonzero(segments)[0], positions[segments > 0]], atol=1e-5
        )
    assert done == [12, 12]


def test_grouped_heads_a_window_rotation_and_norms_match_qwen3s_attention():
    torch = pytest.importorskip("torch")
    from transformers.models.qwen3 import modeling_qwen3 as qwen

    sizes = {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    config = qwen.Qwen3Config(**sizes, rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    config._attn_implementation = "eager"
    theirs = qwen.Qwen3Attention(config, 0)
    options = {"kv_heads": 2, "window": 5, "rotary": Rotary(50.0), "qk_norm_eps": config.rms_norm_eps, "bias": False}
    ours = Attention(16, 4, 8, std=0.3, rngs=nnx.Rngs(0), **options)
    for name in ("query", "key", "value", "out"):
        getattr(theirs, f"{name[0]}_proj").weight.data = torch.tensor(np.array(getattr(ours, name).kernel[...].T))
    x, behind = torch.tensor(X), torch.arange(12)[:, None] - torch.arange(12)
    angles = qwen.Qwen3RotaryEmbedding(config)(x, torch.arange(12)[None])
    expected, _ = theirs(x, angles, torch.where((behind >= 0) & (behind < 5), 0, -1e30))
    np.testing.assert_allclose(call(ours, X, None, WHOLE)[0], expected.detach(), atol=1e-5)


def test_the_delta_mixer_matches_qwen3_nexts_with_its_convolution_taken_out():
    torch = pytest.importorskip("torch")
    from transformers.models.qwen3_next import modeling_qwen3_next as qwen

    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 1}
    config = qwen.Qwen3NextConfig(hidden_size=16, linear_key_head_dim=4, linear_value_head_dim=8, **heads)
    ours, theirs = MIXERS["delta"](nnx.Rngs(0)), qwen.Qwen3NextGatedDeltaNet(config, 0)
    ours.fade_log_scale[...] = jnp.array([3.0, 1.0])

    def by_head(*layers):
        return np.concatenate([x.kernel[...].reshape(16, 2, -1) for x in layers], -1).reshape(16, -1).T

    weights = {
        "in_proj_qkvz.weight": by_head(ours.query, ours.key, ours.value, ours.gate),
        "in_proj_ba.weight": by_head(ours.strength, ours.fade),
        "conv1d.weight": np.ones((32, 1, 1)),
        "dt_bias": ours.fade_bias[...],
        "A_log": ours.fade_log_scale[...],
        "norm.weight": ours.norm.scale[...],
        "out_proj.weight": ours.out.kernel[...].T,
    }
    theirs.load_state_dict({name: torch.tensor(np.array(x)) for name, x in weights.items()})
    np.testing.assert_allclose(call(ours, X, None, WHOLE)[0], theirs(torch.tensor(X)).detach(), atol=1e-5)


def test_interleaved_partial_rotation_turns_neighbours_as_complex_numbers():
    x, positions = X[:, None], np.asarray(WHOLE.positions)
    turned = np.float64(x[..., :8]).view(complex) * np.exp(1j * positions[:, None, :, None] * 50 ** (-np.arange(4) / 4))
    expected = np.concatenate([turned.view(float), x[..., 8:]], -1)
    np.testing.assert_allclose(Rotary(50.0, 0.5, interleaved=True)(x, positions), expected, atol=1e-5)


def test_a_pattern_of_mixers_is_one_loop_and_a_remainder():
    rngs = nnx.Rngs(0)
    blocks = [
        Block(MIXERS[name](rngs), MLP(16, 8, "relu", std=0.3, rngs=rngs), lambda: Norm(16), dropout=0.2)
        for name in ["recurrence", "attention"] * 3 + ["recurrence"]
    ]
    states, context = [block.initial_state(2, 12) for block in blocks], WHOLE.with_key(jax.random.key(0))
    looped, unrolled = (jax.jit(functools.partial(run_stack, scan=scan)) for scan in (True, False))
    arguments = blocks, X, states, context
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), looped(*arguments), unrolled(*arguments))
    products = [str(jax.make_jaxpr(f)(*arguments)).count("dot_general") for f in (looped, unrolled)]
    assert products == [2 * 5 + 6, 4 * 5 + 3 * 6]


def batch_for(blueprint, ids):
    has_source = blueprint.family.is_encoder_decoder
    rows = [[Piece(x[:-1], x[1:], x[::-1][1:] if has_source else None)] for x in ids]
    length = ids.shape[1] - 1
    return collate(rows, (len(ids),), Shape(length, length if has_source else 0))


def gradient(blueprint, batch, dtype="float32", key=None):
    def loss(params, batch):
        scored = score(NextToken(), blueprint, params, batch, dtype, key=key)
        return scored.terms["targets"] / batch.weights.sum() + scored.terms["rows"] / len(batch.inputs)

    return functools.partial(jax.jit(jax.grad(loss)), batch=batch)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mingru", "transformer", "t5"])
def test_scanned_layers_give_the_unrolled_gradient_with_dropout_on(family):
    blueprint = small_card(family, dropout=0.2).blueprint
    batch = batch_for(blueprint, np.random.default_rng(0).integers(30, size=(2, 9)))
    looped, unrolled = (
        gradient(blueprint.with_options(scan_layers=scan), batch, key=jax.random.key(0))(random_weights(blueprint))
        for scan in (True, False)
    )
    for name, expected in unrolled.items():
        np.testing.assert_allclose(looped[name], expected, atol=1e-5, err_msg=name)


def test_a_deep_stack_is_a_loop_in_training_and_not_in_decoding():
    def products(layers, time, key):
        model = small_lm("transformer", n_layers=layers).model
        tokens = Tokens.whole(np.zeros((1, time), int))
        return str(jax.make_jaxpr(lambda: model(tokens, key=key).hidden)()).count("dot_general")

    assert products(20, 4, jax.random.key(0)) == products(1, 4, jax.random.key(0))
    assert products(20, 1, None) == 20 * products(1, 1, None)


@pytest.mark.parametrize("family", DECODERS + ENCODER_DECODERS)
def test_every_weight_of_ours_declares_its_kind(family):
    blueprint = dataclasses.replace(small_card(family).blueprint, lora_rank=2)
    assert all("kind" in x.get_metadata() for _, x in nnx.to_flat_state(nnx.state(blueprint.abstract)))
    assert blueprint.kinds["lm_head.kernel"] == (Role.HEAD, ("in", "vocab"))
    cast = blueprint.cast({name: jnp.zeros(()) for name in blueprint.shapes}, "bfloat16")
    narrow = {name for name, value in cast.items() if value.dtype == "bfloat16"}
    kernels = {name for name in cast if name.endswith(".kernel") and not name.startswith("router.")}
    assert narrow == kernels | set(blueprint.trainable)


def test_weights_that_declare_nothing_get_sensible_roles():
    roles = {name: kind.role for name, kind in Blueprint(Near, NearConfig(n_layers=1)).kinds.items()}
    expected = {"blocks.0.stock.kernel": "matrix", "blocks.0.stock.bias": "vector", "blocks.0.blend": "filter"}
    assert (expected | {"router.kernel": "router", "lm_head.kernel": "head"}).items() <= roles.items()


@pytest.mark.slow
@pytest.mark.parametrize("family", DECODERS + ENCODER_DECODERS)
def test_bfloat16_gradients_are_within_three_percent_weight_by_weight(family, monkeypatch):
    """On 256 x 128 tokens: all alike in frequency, and with one that fills half of the batch."""
    blueprint = small_card(family, d_model=64, d_ff=128, tie_head=True).blueprint
    if hasattr(blueprint.config, "max_positions"):
        blueprint = blueprint.with_options(max_positions=128)
    params, rng, route = (
        jax.jit(blueprint.initialise)(jax.random.key(0)),
        np.random.default_rng(0),
        TokenRouter.__call__,
    )
    # Without rotation, a key's bias moves all of a query's scores alike. Its true gradient is zero.
    names = [x for x in blueprint.trainable if not (x.endswith(".key.bias") and family != "recursive")]

    @functools.partial(jax.jit, static_argnums=0)
    def gradient_in(dtype, params, batch):
        with monkeypatch.context() as patch:
            if family == "recursive":
                # Rounding sends one token in a thousand, whose depths all but tie, to another depth. That is another
                # function, so both passes get float32's depths.
                logits = blueprint.build(params)(Tokens.whole(batch.inputs)).extras
                patch.setattr(TokenRouter, "__call__", lambda *x: route(*x) + jax.lax.stop_gradient(logits - route(*x)))
            return gradient(blueprint, batch, dtype, jax.random.key(1))(params)

    for one_token_share in (0.0, 0.5):
        ids = np.where(rng.random((256, 129)) < one_token_share, 7, rng.integers(30, size=(256, 129)))
        exact, rounded = (gradient_in(dtype, params, batch_for(blueprint, ids)) for dtype in ("float32", "bfloat16"))
        errors = {name: relative_error(rounded[name], np.asarray(exact[name])) for name in names}
        worst = max(errors, key=errors.get)
        print(f"{family}, {one_token_share}: {worst} {errors[worst]:.2%}, embedding {errors['embed.embedding']:.2%}")
        assert {name: error for name, error in errors.items() if not error < 0.03} == {}


def test_weights_that_are_drawn_outside_jit_are_those_drawn_inside():
    blueprint = small_card("mingru", n_layers=1, d_ff=9000).blueprint  # which needs both sizes of draw
    outside, inside = (draw(jax.random.key(1)) for draw in (blueprint.initialise, jax.jit(blueprint.initialise)))
    for name, expected in inside.items():
        np.testing.assert_allclose(outside[name], expected, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("d_in", [576, 512, 500])
@pytest.mark.parametrize("rows", [1, 2, 17])
def test_each_form_of_a_large_product_is_the_float64_product(rows, d_in):
    layer = Linear(d_in, 600, std=1.0, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(rows, d_in))
    assert relative_error(jax.jit(layer.__call__)(x), x @ np.asarray(layer.kernel[...], np.float64)) < 1e-5
