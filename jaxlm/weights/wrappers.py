"""Takes off what training wrappers add to the names of a model's tensors."""

import collections
import re
from collections.abc import Collection, Mapping

from jaxlm.errors import require
from jaxlm.weights.tensors import Tensor

# DistributedDataParallel, torch.compile, FSDP and activation checkpointing, at any depth.
_WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def without_wrappers(name: str) -> str:
    return _WRAPPER.sub("", name)


def unwrapped(tensors: Mapping[str, Tensor], expected: Collection[str], optional: str, where: str) -> dict[str, Tensor]:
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
