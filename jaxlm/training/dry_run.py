"""What a run would do, shown without training."""

import contextlib
import itertools

import jax

from jaxlm.data.batch import Batch
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.training import mesh as devices
from jaxlm.training.plan import Plan
from jaxlm.training.run import summary
from jaxlm.training.step import Stepper

ROWS_SHOWN = 4


def preview(plan: Plan) -> str:
    mesh, tokenizer = devices.Mesh(plan.config.parallel), plan.card.tokenizer
    memory = Stepper(plan.card.blueprint, plan.config.optim, mesh, "float32").memory()
    parts = ", ".join(f"{name} {size / 1e6:,.1f}" for name, size in memory.items())
    lines = [
        *summary(plan, mesh),
        f"Memory on each device, before activations: {sum(memory.values()) / 1e6:,.1f} MB ({parts})",
        "The first batch. Text in «» is predicted and counts towards the loss; the rest is only read.",
    ]
    with contextlib.closing(plan.data.batches()) as batches:
        batch = next(batches)
    for i in range(min(ROWS_SHOWN, batch.inputs.shape[1])):
        row = jax.tree.map(lambda x, i=i: x[0, i], batch)
        for segment in range(1, row.segments.max() + 1):
            text = _marked(
                jax.tree.map(lambda x, at=row.segments == segment: x[at], row._replace(source=None)), tokenizer
            )
            source = row.source and tokenizer.decode(row.source[0][row.source[1] == segment], keep_special=True)
            lines.append(f"  row {i + 1}: {f'{source!r} -> ' if source else ''}{text!r}")
    return "\n".join(lines)


def _marked(piece: Batch, tokenizer: Tokenizer) -> str:
    """One document's text, with its targets in «»."""
    tokens = zip([*piece.inputs, piece.targets[-1]], [False, *(piece.weights > 0)])
    runs = ((is_target, [token for token, _ in run]) for is_target, run in itertools.groupby(tokens, lambda x: x[1]))
    return "".join(
        ("«{}»" if is_target else "{}").format(tokenizer.decode(ids, keep_special=True)) for is_target, ids in runs
    )
