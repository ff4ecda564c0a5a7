"""Which of a checkpoint's token tables are the same: the encoder's, the decoder's and the head.

A file may hold any of them, and its config may be wrong. As in transformers, the values decide.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlm.util.console import log
from jaxlm.weights.layout import Json, Layout
from jaxlm.weights.tensors import Tensor


def spread(layout: Layout, config: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors with every table under its own name. Tied tables are the same object."""
    embedding, *sides, head = layout.token_tables(config)
    tied = [embedding, *sides, head] if config.tie_head else [embedding, *sides]
    tensors = dict(tensors)
    first = next((tensors[name] for name in tied if name in tensors), None)
    if first is not None:
        tensors |= {x: first for x in tied if x not in tensors or _equal(tensors[x], first)}
    return tensors


def gathered(layout: Layout, config: Any, tensors: Mapping[str, Tensor], where: str) -> tuple[Json, dict[str, Tensor]]:
    """Undoes `spread`: the options that say what is tied, and the tensors with each table once."""
    embedding, *sides, head = layout.token_tables(config)
    tensors = dict(tensors)
    options: Json = {}
    if embedding not in tensors:
        return options, tensors
    if sides:
        encoder, decoder = (tensors.pop(name) for name in sides)
        if not any(_equal(tensors[embedding], table) for table in (encoder, decoder)):
            log.warning(f"{where}: {embedding} has no effect, as in transformers: each side has its own table.")
        tensors[embedding] = encoder
        if not _equal(encoder, decoder):
            tensors[sides[1]] = decoder
            return {"share_embedding": False, "tie_head": False}, tensors
    if config.tie_head and _equal(tensors[head], tensors[embedding]):
        del tensors[head]
    else:
        options["tie_head"] = False
    return options, tensors


def _equal(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    return first.shape == second.shape and np.array_equal(first.read(), second.read())
