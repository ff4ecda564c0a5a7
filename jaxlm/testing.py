"""Tests that a family or a mixer keeps the rules that training and decoding rely on."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.data.text.tokenizer import EOS, PAD, Tokenizer
from jaxlm.data.text.vocabulary import from_merges
from jaxlm.errors import require, suggest
from jaxlm.models import FAMILIES, Tokens
from jaxlm.models.base import State
from jaxlm.models.mixers import MIXERS
from jaxlm.models.params import Blueprint, Params
from jaxlm.objectives.base import batch_of, forward
from jaxlm.store.open_model import open_model
from jaxlm.util import schema
from jaxlm.weights.card import Card
from jaxlm.weights.export import export

SIZES = {"vocab_size": 32, "d_model": 32, "n_layers": 2, "d_ff": 48, "max_positions": 32}
SIZES |= {"start_id": 30, "pad_id": 30}
TOLERANCE = 1e-4  # of the largest logit
_LENGTH = 12  # of each row's text
_WIDTH = 16  # of a row with its padding
_CHUNK = 5  # of one that goes on from a state
_NOISE = 0.1  # added to the initial weights, so that none that starts at zero hides a fault
# For each call and each of the two rows: the padding before its tokens, and their number.
_CALLS = [[(0, count), (0, count)] for count in (_CHUNK, 1, 1, _CHUNK)]
_PADDED_CALLS = [[(0, 2), (2, 3)], [(0, 0), (1, 4)], [(0, 5), (4, 1)], [(1, 4), (0, 4)]]
Document = tuple[int, int]  # which row's text, and how many of its tokens


def check_family(name: str, **options: Any) -> None:
    """Checks a small model with random weights. An AssertionError names the first rule broken.

    `name` is a family, or a mixer, which then fills a hybrid. `options` are `model` keys.
    """
    trial = _Trial(_small_blueprint(name, options), name)
    with jax.default_matmul_precision("float32"):
        trial.check_gradients()
        trial.check_rows()
        if trial.blueprint.abstract.is_causal:
            trial.check_causality()
            trial.check_packing()
            trial.check_state(_CALLS, "cache: a text that is read in several calls must give what it gives in one")
            trial.check_state(_PADDED_CALLS, "padding: before or after a row's tokens, it must leave the state alone")
            trial.check_state_in_bfloat16()
        trial.check_export()


def _small_blueprint(name: str, options: dict[str, Any]) -> Blueprint:
    if name.partition(":")[0] in MIXERS and name not in FAMILIES:
        name, options = "hybrid", {"mixers": (name,), "window": 5} | options
    require(name in FAMILIES, f"No family or mixer is registered as {name!r}. {suggest(name, [*FAMILIES, *MIXERS])}")
    family = FAMILIES[name]
    sizes = {key: value for key, value in SIZES.items() if key in schema.options_of(family.Config)}
    return Blueprint(family, schema.build(family.Config, sizes | options, "model."))


class _Trial:
    """Two texts, read in many ways. Most calls share one shape, and so one compilation."""

    def __init__(self, blueprint: Blueprint, name: str) -> None:
        self.blueprint, self._name = blueprint, name
        random = np.random.default_rng(0)
        texts = random.integers(blueprint.config.vocab_size, size=(2, 2, _LENGTH), dtype=np.int32)
        self._texts, self._sources = texts
        self._params = jax.device_get(blueprint.initialise(jax.random.key(0)))
        for weight in blueprint.trainable:
            value = self._params[weight]
            self._params[weight] = value + np.float32(random.normal(0, _NOISE, value.shape))
        self._call = jax.jit(self._logits_and_state)
        self._both = [[(0, _LENGTH)], [(1, _LENGTH)]]

    def check_gradients(self) -> None:
        def loss(trained: Params, params: Params, tokens: Tokens, source: Tokens, dtype: str) -> jax.Array:
            params = self.blueprint.cast(params | trained, dtype)
            logits, _ = self._logits_and_state(params, tokens, source, None, jax.random.key(0))
            return jnp.where(tokens.segments > 0, jax.nn.logsumexp(logits, -1), 0).sum()

        rows: list[list[Document]] = [[(0, 4), (1, 9)], []]
        trained = {name: self._params[name] for name in self.blueprint.trainable}
        arguments = trained, self._params, _packed(self._texts, rows), _packed(self._sources, rows)
        gradient = jax.jit(jax.grad(loss), static_argnums=4)
        gradient.trace(*arguments, "bfloat16")  # as on an accelerator
        for name, grad in gradient(*arguments, "float32").items():
            self._require(np.isfinite(grad).all(), f"gradients: that of {name} must be finite, with padding too")

    def check_state_in_bfloat16(self) -> None:
        def before_and_after(params: Params, tokens: Tokens, source: Tokens) -> tuple[State, State]:
            params = self.blueprint.cast(params, "bfloat16")
            state = self.blueprint.build(params).initial_state(2, _WIDTH)
            return state, self._logits_and_state(params, tokens, source, state)[1]

        rows = _packed(self._texts, self._both), _packed(self._sources, self._both)
        before, after = jax.eval_shape(before_and_after, self._params, *rows)
        self._require(_form(before) == _form(after), "state: it must keep its dtypes when the weights are bfloat16")

    def check_rows(self) -> None:
        alone = self._read([[(0, _LENGTH)], []])
        self._require(np.isfinite(alone).all(), "outputs: they must be finite, at padding too")
        rule = "rows: one must not affect another"
        self._same(alone[0, :_LENGTH], self._read(self._both)[0, :_LENGTH], rule)

    def check_causality(self) -> None:
        whole = self._read(self._both)
        for kept in (1, 7, _LENGTH - 1):
            changed = np.concatenate([self._texts[:, :kept], self._texts[::-1, kept:]], 1)
            rule = "causality: a token must not affect earlier ones"
            self._same(self._read(self._both, changed)[:, :kept], whole[:, :kept], rule)

    def check_packing(self) -> None:
        alone, packed = self._read([[(0, 4)], [(1, 9)]]), self._read([[(0, 4), (1, 9)], []])
        rule = "packing: a document must give what it gives alone. Restart where `context.positions` is 0"
        self._same(packed[0, :13], np.concatenate([alone[0, :4], alone[1, :9]]), rule)

    def check_state(self, calls: Sequence[Sequence[tuple[int, int]]], rule: str) -> None:
        whole, source = self._read(self._both), _packed(self._sources, self._both)
        state = self.blueprint.build(self._params).initial_state(2, len(calls) * _CHUNK)
        done = [0, 0]
        for shape in map(np.shape, jax.tree.leaves(state)):
            self._require(shape[:1] == (2,), f"state: every array must have the batch first, and one is {shape}")
        for layout in calls:
            is_decoding = all(place == (0, 1) for place in layout)
            ids, segments, positions = np.zeros((3, 2, 1 if is_decoding else _CHUNK), np.int32)
            for row, (before, count) in enumerate(layout):
                at = row, slice(before, before + count)
                places = np.arange(done[row], done[row] + count)
                ids[at], segments[at], positions[at] = self._texts[row, places], 1, places
                done[row] += count
            tokens = Tokens._make((ids, segments, positions))
            logits, after = self._call(self._params, tokens, source, state)
            self._require(_form(after) == _form(state), "state: it must keep its structure, shapes and dtypes")
            state, real = after, segments > 0
            self._same(np.asarray(logits)[real], whole[np.nonzero(real)[0], positions[real]], rule)

    def check_export(self) -> None:
        letters = {chr(ord("a") + i): i for i in range(self.blueprint.config.vocab_size - 2)}
        tokenizer = Tokenizer.from_backend(from_merges(letters, []), [PAD, EOS])
        with tempfile.TemporaryDirectory() as folder:
            export(Card(self.blueprint, tokenizer), self._params, Path(folder) / "model")
            stored = open_model(Path(folder) / "model")
            params = stored.read()
        rule = "export: the model must open again as it was saved"
        self._require(stored.card.blueprint.shapes == self.blueprint.shapes, rule)
        reopened = self._read(self._both, params=jax.device_get(params))
        self._same(reopened, self._read(self._both), rule)

    def _read(
        self, rows: Sequence[Sequence[Document]], texts: np.ndarray | None = None, params: Params | None = None
    ) -> np.ndarray:
        tokens = _packed(self._texts if texts is None else texts, rows)
        logits, _ = self._call(params or self._params, tokens, _packed(self._sources, rows), None)
        return np.asarray(logits)

    def _logits_and_state(
        self, params: Params, tokens: Tokens, source: Tokens, state: State, key: jax.Array | None = None
    ) -> tuple[jax.Array, State]:
        model = self.blueprint.build(params)
        batch = batch_of(tokens, source if model.is_encoder_decoder else None)
        output = forward(model, batch, state, key)
        return model.head()(output.hidden), output.state

    def _same(self, got: np.ndarray, expected: np.ndarray, rule: str) -> None:
        error = np.abs(got - expected).max() / max(np.abs(expected).max(), 1)
        self._require(error <= TOLERANCE, f"{rule}. The logits are off by {error:.2g} of the largest")

    def _require(self, holds: object, rule: str) -> None:
        if not holds:
            raise AssertionError(f"{self._name} breaks the rule of {rule}.")


def _packed(texts: np.ndarray, rows: Sequence[Sequence[Document]]) -> Tokens:
    ids, segments, positions = np.zeros((3, len(rows), _WIDTH), np.int32)
    for row, documents in enumerate(rows):
        start = 0
        for segment, (text, length) in enumerate(documents, 1):
            at = row, slice(start, start + length)
            ids[at], segments[at], positions[at] = texts[text, :length], segment, np.arange(length)
            start += length
    return Tokens._make((ids, segments, positions))


def _form(state: State) -> Any:
    arrays, structure = jax.tree.flatten(state)
    return structure, [(np.shape(x), jnp.result_type(x)) for x in arrays]
