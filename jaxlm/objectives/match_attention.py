"""The first stage of `jaxlm hybridize`: each recurrence learns the output of the attention that it replaces."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxlm.data.batch import Batch
from jaxlm.errors import require
from jaxlm.models.base import State, Tokens
from jaxlm.models.hybridized import HYBRID_OF
from jaxlm.models.layers import Attention, Context
from jaxlm.models.params import Params
from jaxlm.objectives.base import Loss


@dataclasses.dataclass(frozen=True)
class MatchAttention:
    """The squared error of a row, as a share of the output's own square, averaged over the replaced blocks.

    Each recurrence reads the teacher's own input, so no gradient passes between blocks.
    """

    def counts(self, batch: Batch) -> dict[str, Array]:
        return {"targets": _counted(batch).sum()}

    def __call__(self, model: Any, batch: Batch, *, frozen: Params, state: State, key: Array | None) -> Loss:
        teacher, counted = model.teacher, _counted(batch)
        is_hybrid = isinstance(model, HYBRID_OF.get(type(teacher), ()))
        is_hybrid &= model.config.n_layers == teacher.config.n_layers
        require(is_hybrid and model.config.recurrent_blocks, "match_attention needs a hybrid of its teacher.")

        def row_sums(x: Array) -> Array:
            return (jnp.square(x).sum(-1) * counted).sum(1)

        context = Context(batch.segments, batch.positions)
        x = teacher.embedded(Tokens(batch.inputs, batch.segments, batch.positions), None)
        errors = []  # [rows] for each replaced block
        for number, block in enumerate(teacher.blocks):
            wanted = attended(block, x, context)
            if number in model.config.recurrent_blocks:
                error = recurred(model.blocks[number], x, context) - wanted
                errors.append(row_sums(error) / jnp.maximum(row_sums(wanted), 1e-12))
            x = with_mlp(block, x + wanted)
        total = (jnp.stack(errors).mean(0) * counted.sum(1)).sum()
        return Loss({"targets": total}, {"loss": (total, counted.sum())})


def attended(block: Any, x: Array, context: Context) -> Array:
    """What attention adds to x in a block of Llama's, or of GPT-2's, which is its own attention layer."""
    attention = block if isinstance(block, Attention) else block.attention
    return Attention.__call__(attention, block.attention_norm(x), None, context)[0].astype(jnp.float32)


def recurred(block: Any, x: Array, context: Context) -> Array:
    return block.recurrence(block.recurrence_norm(x), None, context)[0].astype(jnp.float32)


def with_mlp(block: Any, x: Array) -> Array:
    return x + block.mlp(block.mlp_norm(x))


def _counted(batch: Batch) -> Array:
    """A document's first token is left out: its activations are huge, and would be all of the loss."""
    return ((batch.segments > 0) & (batch.positions > 0)).astype(jnp.float32)
