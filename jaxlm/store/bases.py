"""How a LoRA run and its adapter know their base: by its weights and options, not its place."""

import dataclasses
import os
from pathlib import Path

from jaxlm.models.params import Blueprint
from jaxlm.store.record import Reference
from jaxlm.store.workdir import Workdir
from jaxlm.util.buckets import is_url
from jaxlm.util.files import digest
from jaxlm.util.markers import ADJUSTABLE, KERNEL, marked
from jaxlm.weights.card import Base
from jaxlm.weights.load import Stored

# The weights settle these, and a config may spell them in several ways.
_SIZES = {"vocab_size", "max_positions", "d_ff", "d_head", "n_kv_heads"}
_ROTARY = ("rope_factor", "rope_original_positions", "yarn")  # stretching changes these


def reference_to(name: str, stored: Stored, blueprint: Blueprint) -> Reference:
    """`stored` must have been read, which gives it its checksum. `blueprint` is the run's."""
    own, run = stored.card.blueprint.config, blueprint.config
    stretched = [x for x in _ROTARY if getattr(own, x, None) != getattr(run, x, None)]
    return Reference(
        name=name,
        path=str(stored.path),
        is_on_hub=not (is_url(name) or Path(name).expanduser().exists()),
        has_adapter=stored.has_adapter,
        vocab_size=stored.card.blueprint.config.vocab_size,
        checksum=stored.checksum,
        unstretched={key: getattr(own, key) for key in stretched},
    )


def base_of(reference: Reference, blueprint: Blueprint) -> Base:
    """`blueprint` is that of the run, whose vocabulary may have grown."""
    options = dataclasses.asdict(blueprint.config) | {"vocab_size": reference.vocab_size}
    return Base(reference.checksum, options | reference.unstretched)


def changed_option(base: Base, found: Blueprint) -> str | None:
    """The first that makes `found` another model than the base, even with the same weights."""
    cls = type(found.config)
    free = {*_SIZES, *marked(cls, ADJUSTABLE), *marked(cls, KERNEL)}
    for key, now in dataclasses.asdict(found.config).items():
        then = base.options.get(key, now)
        if key not in free and digest(then) != digest(now):  # as JSON, where a tuple is a list
            return f"{key} was {then!r} and is now {now!r}"
    return None


def name_for_peft(base: Reference, workdir: Workdir) -> str | None:
    """What an adapter names as its base, fit to be published. None if PEFT could not open that."""
    path, adapter = Path(base.path).resolve(), workdir.adapter.resolve()
    is_checkpoint = path.parent.name == "checkpoints" and Workdir.of_model(path)
    if base.has_adapter or path.is_file() or is_checkpoint or base.unstretched:
        return None
    if base.is_on_hub:
        return base.name
    if workdir.mirror is not None or is_url(base.name):
        return path.name  # no path leads between a bucket and a disk, and a bucket's name is private
    shared = next((folder for folder in path.parents if adapter.is_relative_to(folder)), None)
    if shared is None or shared in Path.home().resolve().parents:
        return path.name  # the way from one to the other would spell out the whole path
    return Path(os.path.relpath(path, adapter)).as_posix()
