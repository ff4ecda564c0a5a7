"""How a foreign checkpoint names its options and tensors, and the translation both ways."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxlm.errors import UserError, require
from jaxlm.models import Model
from jaxlm.models.params import Blueprint
from jaxlm.util import schema
from jaxlm.weights.tensors import Tensor

ACTIVATIONS = {  # transformers' names for ours; the first is the one exported
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu_squared",
    "silu": "silu",
    "swish": "silu",
}
_ALWAYS_REQUIRED = {"is_causal": True}  # transformers reads it from any model's config
Json = dict[str, Any]


class Form(NamedTuple):
    """How PyTorch arranges a kind of weight. Both directions give views."""

    to_theirs: Callable[[np.ndarray], np.ndarray]
    to_ours: Callable[[np.ndarray], np.ndarray]


SAME = Form(lambda x: x, lambda x: x)
_FORMS = {
    "kernel": Form(np.transpose, np.transpose),
    # [taps, width] with the latest first, and [width, 1, taps] with the latest last.
    "taps": Form(lambda x: x[::-1].T[:, None], lambda x: x[:, 0].T[::-1]),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """In a name table, {} stands for a block's number."""

    family: type[Model]
    architecture: str = ""  # the transformers class that opens an export
    options: Mapping[str, tuple[str, Any]]  # our option -> (their key, its value when absent)
    # Keys whose other values we do not implement.
    required: Json = dataclasses.field(default_factory=dict)
    aliases: Json = dataclasses.field(default_factory=dict)  # a key -> the key that it overrides
    fixed: Json = dataclasses.field(default_factory=dict)  # our options that it has no key for
    allows: Callable[[Any], bool] = lambda ours: True  # any other limit on what it can describe
    replaced: tuple[str, ...] = ()  # keys of an imported config that an export spells another way
    # Matches the keys beyond `options` that need no warning. transformers ignores unknown ones.
    other_keys: str = ".*"
    # For options that do not map one to one: from their config, and from ours.
    read_options: Callable[[Json], Json] = lambda theirs: {}
    write_options: Callable[[Any], Json] = lambda ours: {}
    names: Callable[[Any], Mapping[str, str]]  # our config -> {our layer or tensor: theirs}
    prefix: str = ""  # some files put it before their names, and some do not
    # From another spelling of a tensor's name to that of `names`, or to "" if it is left out.
    respelt: Callable[[str], str] = lambda name: name
    in_files: Mapping[str, str] = dataclasses.field(default_factory=dict)  # if not as in `names`
    copies: tuple[str, ...] = ()  # other names of the embedding: the encoder's and the decoder's
    unties_copies: bool = False  # with an untied head, transformers needs those in the file too
    ignored: str = "(?!)"  # matches buffers that hold no weights
    computed: Callable[[Any], Json] = lambda ours: {}  # our tensors that a file may leave out
    stores_kernels_as_we_do: str = "(?!)"  # matches their matrices that are [in, out]

    def blueprint(self, theirs: Json, where: str, **known: Any) -> Blueprint:
        """The model that a foreign config describes."""
        theirs = theirs | {key: theirs[x] for x, key in self.aliases.items() if x in theirs}
        for key, value in {**_ALWAYS_REQUIRED, **self.required}.items():
            found = theirs.get(key, value)
            require(found == value, f"{where}: {key}={found!r} is not supported, only {value!r}.")
        options = {ours: theirs.get(key, default) for ours, (key, default) in self.options.items()}
        try:
            options |= {**self.fixed, **self.read_options(theirs), **known}
            if "activation" in options:
                key = self.options.get("activation", ("feed_forward_proj",))[0]
                require(options["activation"] in ACTIVATIONS, f"{key}={theirs.get(key)!r} is not supported.")
                options["activation"] = ACTIVATIONS[options["activation"]]
            return Blueprint(self.family, schema.build(self.family.Config, options))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None

    def can_hold(self, blueprint: Blueprint) -> bool:
        config = blueprint.config
        if blueprint.family is not self.family:
            return False
        is_fixed = all(getattr(config, name) == value for name, value in self.fixed.items())
        return is_fixed and self.allows(config)

    def foreign_config(self, config: Any) -> Json:
        values = {ours: getattr(config, ours) for ours in self.options}
        values |= {x: config.rate(value) for x, value in values.items() if x.endswith("_dropout")}
        values["d_ff"] = config.mlp_width
        if "activation" in values:
            values["activation"] = foreign_activation(config.activation)
        theirs = {self.options[ours][0]: value for ours, value in values.items()}
        return {"architectures": [self.architecture], **theirs, **self.write_options(config)}

    def table(self, blueprint: Blueprint) -> dict[str, tuple[str, Form]]:
        """Each of our tensors' foreign name, and its form there."""
        names, table = self.names(blueprint.config), {}
        for ours in blueprint.shapes:
            pattern, numbers = re.sub(r"\d+", "{}", ours), re.findall(r"\d+", ours)
            layer, _, leaf = pattern.rpartition(".")
            ending = "bias" if leaf == "bias" else "weight"
            theirs = names.get(ours) or names.get(pattern) or f"{names[layer]}.{ending}"
            theirs = theirs.format(*numbers)
            is_as_ours = re.match(self.stores_kernels_as_we_do, theirs)
            table[ours] = theirs, SAME if is_as_ours else _FORMS.get(leaf, SAME)
        return table

    def match(self, blueprint: Blueprint, tensors: Mapping[str, Tensor], where: str) -> dict[str, Tensor]:
        """A file's tensors under our names. Every one must be accounted for."""
        unused = {name.removeprefix(self.prefix): name for name in tensors}
        computed, shapes = self.computed(blueprint.config), blueprint.shapes
        matched, missing = {}, []
        for ours, (theirs, form) in self.table(blueprint).items():
            copies = self.embedding_copies(blueprint) if ours == "embed.embedding" else []
            keys = [name.removeprefix(self.prefix) for name in (theirs, *copies)]
            found = [unused.pop(key) for key in keys if key in unused]
            if found:
                matched[ours] = _as_ours(tensors, found, shapes[ours].shape, form, where)
            elif ours in computed:
                matched[ours] = Tensor(shapes[ours].shape, computed[ours].copy)
            else:
                missing.append(theirs)
        unexpected = [name for key, name in unused.items() if not re.fullmatch(self.ignored, key)]
        instead = f" It has {_some(unexpected)} instead." if unexpected else ""
        require(not missing, f"{where} lacks {_some(missing)}.{instead}")
        require(not unexpected, f"{where} has {_some(unexpected)} that its config does not account for.")
        return matched

    def own_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A file's tensors as `names` spells them, without those of other parts, such as vision."""
        return {own: tensor for name, tensor in tensors.items() if (own := self.respelt(name))}

    def token_tables(self, config: Any) -> list[str]:
        """The names of the embedding, of its copies and of the head."""
        names = self.names(config)
        copies = [self.prefix + name for name in self.copies]
        return [f"{names['embed']}.weight", *copies, f"{names['lm_head']}.weight"]

    def embedding_copies(self, blueprint: Blueprint) -> list[str]:
        copies = self.copies[:1] if "decoder_embed.embedding" in blueprint.shapes else self.copies
        head = f"{self.names(blueprint.config)['lm_head']}.weight"
        return [*copies, head] if blueprint.config.tie_head else list(copies)

    def export(self, blueprint: Blueprint, params: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
        for ours, (theirs, form) in self.table(blueprint).items():
            value = np.asarray(params[ours])
            if ours == "logits_bias":
                value = value[None]
            yield self.in_files.get(theirs, theirs), form.to_theirs(value)
        if self.unties_copies and not blueprint.config.tie_head:
            for name in self.embedding_copies(blueprint):
                yield self.prefix + name, np.asarray(params["embed.embedding"])


def within(ours: str, theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    """A name table for the inside of one layer, placed under that layer's two names."""
    return {f"{ours}.{x}": f"{theirs}.{y}" for x, y in names.items()}


def foreign_activation(ours: str) -> str:
    return next(theirs for theirs, name in ACTIVATIONS.items() if name == ours)


def _as_ours(tensors: Mapping[str, Tensor], names: list[str], shape: tuple, form: Form, where: str) -> Tensor:
    """The tensor that a file holds under one or more names."""
    expected = form.to_theirs(np.broadcast_to(0, shape)).shape
    copies = [tensors[name] for name in names]
    for name, tensor in zip(names, copies):
        fits = tensor.shape == expected or (len(shape) <= 1 and tensor.shape == (1, *shape))
        require(fits, f"{where}: {name} has shape {list(tensor.shape)}, but the config implies {list(expected)}.")

    def read() -> np.ndarray:
        value = copies[0].read()
        is_float = value.dtype.kind not in "iub"
        require(is_float, f"{where}: {names[0]} is {value.dtype}. Quantised weights are not supported.")
        for name, copy in zip(names[1:], copies[1:]):
            is_tied = np.array_equal(value, copy.read())
            require(is_tied, f"{where}: {name} differs from {names[0]}, but they must be tied.")
        return form.to_ours(value).reshape(shape)

    return Tensor(shape, read)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    noun = "tensors" if len(names) > 1 else "tensor"
    return f"the {noun} {', '.join(names[:5])}{more}"
