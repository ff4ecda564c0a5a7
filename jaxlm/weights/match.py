"""Finds each of a model's weights among a checkpoint's tensors, however a trainer saved them.

Wrappers add to the tensors' names. A file may hold any of the token tables (the encoder's, the
decoder's and the head), and its config may be wrong about ties. As in transformers, values decide.
"""

import collections
import re
from collections.abc import Collection

import numpy as np

from jaxlm.errors import require
from jaxlm.models.params import Blueprint
from jaxlm.util import notices
from jaxlm.util.console import log
from jaxlm.weights.adapter import PeftAdapter
from jaxlm.weights.layout import Form, Json, Layout
from jaxlm.weights.tensors import Tensor, Tensors, without_wrappers


def imported(
    layout: Layout, config: Json, tensors: Tensors, where: str, adapter: PeftAdapter | None = None
) -> tuple[Blueprint, Tensors]:
    """The model that a foreign checkpoint holds, and its tensors under our names."""
    blueprint = layout.blueprint(config, where)
    tables, is_tied = layout.token_tables(blueprint.config), blueprint.config.tie_head
    names = [name for name, _ in layout.table(blueprint).values()]
    tensors = _unwrapped(layout.own_tensors(tensors), [*names, *tables], layout.prefix, where)
    _spread(tensors, tables if is_tied else tables[:-1])
    if adapter is not None:
        log.info(f"Merging the LoRA adapter in {where}.")
        tensors = adapter.applied(layout, tensors, tables)
    if tables[0] in tensors:
        blueprint = blueprint.with_options(**_gather(tensors, tables, is_tied, where))
        if adapter is not None:  # its tables are larger if tokens were added
            size = tensors[tables[0]].shape[0]
            blueprint = blueprint.with_options(vocab_size=size)
            if (bias := layout.names(blueprint.config).get("logits_bias", "")) in tensors:
                tensors[bias] = _resized_bias(tensors[bias], size)
    return blueprint, renamed(layout, blueprint, tensors, where)


def renamed(layout: Layout, blueprint: Blueprint, tensors: Tensors, where: str) -> Tensors:
    """A file's tensors under our names. Every one must be accounted for."""
    unused = {name.removeprefix(layout.prefix): name for name in tensors}
    computed, shapes = layout.computed(blueprint.config), blueprint.shapes
    matched, missing = {}, []
    for ours, (theirs, form) in layout.table(blueprint).items():
        if name := unused.pop(theirs.removeprefix(layout.prefix), None):
            matched[ours] = _as_ours(tensors[name], shapes[ours].shape, form, f"{where}: {name}")
        elif ours in computed:
            matched[ours] = Tensor(shapes[ours].shape, computed[ours].copy)
        else:
            missing.append(theirs)
    unexpected = [name for key, name in unused.items() if not re.fullmatch(layout.ignored, key)]
    instead = f" It has {_some(unexpected)} instead." if unexpected else ""
    require(not missing, f"{where} lacks {_some(missing)}.{instead}")
    require(not unexpected, f"{where} has {_some(unexpected)} that its config does not account for.")
    return matched


def _as_ours(tensor: Tensor, shape: tuple[int, ...], form: Form, what: str) -> Tensor:
    expected = form.to_theirs(np.broadcast_to(0, shape)).shape
    fits = tensor.shape == expected or (len(shape) <= 1 and tensor.shape == (1, *shape))
    require(fits, f"{what} has shape {list(tensor.shape)}, but the config implies {list(expected)}.")
    return Tensor(shape, lambda: form.to_ours(tensor.read()).reshape(shape))


def _unwrapped(tensors: Tensors, expected: list[str], optional: str, where: str) -> Tensors:
    """The tensors, spelt as in `expected` if they are in it. The prefix `optional` may be absent."""
    spellings = {name.removeprefix(optional): name for name in expected}
    spellings |= {name: name for name in expected}
    outer = _outer_prefix([without_wrappers(name) for name in tensors], spellings)
    in_file: dict[str, str] = {}
    for name in tensors:
        inner = without_wrappers(name).removeprefix(outer)
        inner = spellings.get(inner, inner)
        require(inner not in in_file, f"{where} has both {in_file.get(inner)} and {name}. Remove one of them.")
        in_file[inner] = name
    return {inner: tensors[name] for inner, name in in_file.items()}


def _outer_prefix(names: list[str], expected: Collection[str]) -> str:
    """The prefix that explains the most names: where a module like Lightning's keeps the model."""
    explained = collections.Counter({"": 0})
    for name in names:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        explained.update(name[:start] for start in starts if name[start:] in expected)
    return min(explained, key=lambda prefix: (-explained[prefix], len(prefix)))


def _spread(tensors: Tensors, tied: list[str]) -> None:
    """Puts one object under all these names, but for those that have other values in the file."""
    first = next((tensors[name] for name in tied if name in tensors), None)
    if first is not None:
        tensors |= {x: first for x in tied if x not in tensors or _equal(tensors[x], first)}


def _gather(tensors: Tensors, tables: list[str], is_tied: bool, where: str) -> Json:
    """Undoes `_spread`, to leave each table once. Returns the options that say what is tied."""
    embedding, *sides, head = tables
    if sides:
        encoder, decoder = (tensors.pop(name) for name in sides)
        if not any(_equal(tensors[embedding], table) for table in (encoder, decoder)):
            log.warning(f"{where}: {embedding} has no effect, as in transformers: each side has its own table.")
        tensors[embedding] = encoder
        if not _equal(encoder, decoder):
            tensors[sides[1]] = decoder
            return {"share_embedding": False, "tie_head": False}
    if is_tied and _equal(tensors[head], tensors[embedding]):
        del tensors[head]
        return {}
    return {"tie_head": False}


def _equal(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    return first.shape == second.shape and np.array_equal(first.read(), second.read())


def _resized_bias(bias: Tensor, size: int) -> Tensor:
    """As transformers resizes it: new tokens get 0."""
    return Tensor((size,), lambda: np.pad(bias.read().ravel(), (0, size))[:size])


def _some(names: list[str]) -> str:
    return f"the {'tensors' if len(names) > 1 else 'tensor'} {notices.some(names)}"
