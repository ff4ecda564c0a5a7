"""How a foreign checkpoint names its options and tensors, and the translation both ways."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxlm.errors import UserError, require
from jaxlm.models import Model
from jaxlm.models.params import Blueprint, Params
from jaxlm.util import schema
from jaxlm.util.console import log
from jaxlm.weights.tensors import Tensors

ACTIVATIONS = {  # transformers' names for ours; the first is the one exported
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu_squared",
    "silu": "silu",
    "swish": "silu",
}
PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"}
_ALWAYS_REQUIRED = {"is_causal": True}  # transformers reads it from any model's config
# Any of transformers' configs may have these keys, which override its own for the same option.
_COMMON_KEYS = {
    "hidden_size": "d_model",
    "num_attention_heads": "n_heads",
    "num_hidden_layers": "n_layers",
    "max_position_embeddings": "max_positions",
    "head_dim": "d_head",
}
# Our options that may be None, and the properties that an export gives in their place.
_RESOLVED = {
    "d_ff": "mlp_width",
    "d_head": "head_dim",
    "n_kv_heads": "kv_heads",
    "decoder_layers": "decoder_depth",
    "decoder_heads": "decoder_n_heads",
    "decoder_d_ff": "decoder_mlp_width",
}
# Configs from before generation_config.json hold the generation options themselves.
GENERATION_KEY = re.compile(
    r"(max|min)_(length|new_tokens)|do_sample|early_stopping|num_beams|num_beam_groups"
    r"|temperature|top_[kp]|typical_p|(exponential_decay_)?length_penalty"
    r"|(encoder_)?(repetition_penalty|no_repeat_ngram_size)"
    r"|num_return_sequences|bad_words_ids|(begin_)?suppress_tokens|\w+_token_id"
)
Json = dict[str, Any]
Options = dict[str, tuple[str, Any]]  # our option -> (their key, its value when absent)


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
    options: Options
    # Keys whose other values we do not implement.
    required: Json = dataclasses.field(default_factory=dict)
    own_aliases: Json = dataclasses.field(default_factory=dict)  # more than `_COMMON_KEYS`
    fixed: Json = dataclasses.field(default_factory=dict)  # our options that it has no key for
    allows: Callable[[Any], bool] = lambda ours: True  # any other limit on what it can describe
    replaced: tuple[str, ...] = ()  # keys of an imported config that an export spells another way
    # Matches the keys beyond `options` that need no warning. transformers ignores unknown ones.
    other_keys: str = ".*"
    # For options that do not map one to one: from their config with its defaults, and from ours.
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

    @property
    def aliases(self) -> dict[str, str]:
        """A key -> the key that it overrides."""
        options = _COMMON_KEYS | self.own_aliases if self.architecture else {}
        return {alias: self.options[ours][0] for alias, ours in options.items() if ours in self.options}

    def blueprint(self, theirs: Json, where: str) -> Blueprint:
        """The model that a foreign config describes."""
        self._warn_of_unused_keys(theirs, where)
        overrides = {key: theirs[alias] for alias, key in self.aliases.items() if alias in theirs}
        theirs = dict(self.options.values()) | theirs | overrides
        try:
            for key, value in (_ALWAYS_REQUIRED | self.required).items():
                found = theirs.get(key, value)
                require(found == value, f"{key}={found!r} is not supported, only {value!r}.")
            options = {ours: theirs[key] for ours, (key, _) in self.options.items()}
            options |= self.fixed | self.read_options(theirs)
            if "activation" in options:
                key = self.options.get("activation", ("feed_forward_proj",))[0]
                require(options["activation"] in ACTIVATIONS, f"{key}={theirs.get(key)!r} is not supported.")
                options["activation"] = ACTIVATIONS[options["activation"]]
            return Blueprint(self.family, schema.build(self.family.Config, options))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None

    def _warn_of_unused_keys(self, theirs: Json, where: str) -> None:
        known = {key for key, _ in self.options.values()} | set(filter(GENERATION_KEY.fullmatch, theirs))
        if unknown := [key for key in theirs if key not in known and not re.fullmatch(self.other_keys, key)]:
            settings = ", ".join(f"{key}={theirs[key]!r}" for key in unknown)
            log.warning(f"{where}: jaxlm does not apply {settings}. If the model's own code does, results will differ.")
        if self.architecture and "AutoModel" in str(theirs.get("auto_map")):
            log.warning(f"{where}: the code in its auto_map is not run. It is opened as a plain {self.architecture}.")

    def can_hold(self, blueprint: Blueprint) -> bool:
        config = blueprint.config
        if blueprint.family is not self.family:
            return False
        is_fixed = all(getattr(config, name) == value for name, value in self.fixed.items())
        return is_fixed and self.allows(config)

    def foreign_config(self, config: Any) -> Json:
        values = {ours: getattr(config, _RESOLVED.get(ours, ours)) for ours in self.options}
        values |= {x: config.rate(value) for x, value in values.items() if x.endswith("_dropout")}
        if "activation" in values:
            values["activation"] = foreign_activation(config.activation)
        theirs = {self.options[ours][0]: value for ours, value in values.items()}
        return {"architectures": [self.architecture], **theirs, **self.write_options(config)}

    def table(self, blueprint: Blueprint) -> dict[str, tuple[str, Form]]:
        """Each of our tensors' foreign name, and its form there."""
        if self is OWN:
            return {ours: (ours, SAME) for ours in blueprint.shapes}
        names, table = self.names(blueprint.config), {}
        for ours in blueprint.shapes:
            pattern, numbers = re.sub(r"\d+", "{}", ours), re.findall(r"\d+", ours)
            layer, _, leaf = pattern.rpartition(".")
            ending = "bias" if leaf == "bias" else "weight"
            theirs = (names.get(pattern) or f"{names[layer]}.{ending}").format(*numbers)
            is_as_ours = re.match(self.stores_kernels_as_we_do, theirs)
            table[ours] = theirs, SAME if is_as_ours else _FORMS.get(leaf, SAME)
        return table

    def own_tensors(self, tensors: Tensors) -> Tensors:
        """A file's tensors as `names` spells them, without those of other parts, such as vision."""
        return {own: tensor for name, tensor in tensors.items() if (own := self.respelt(name))}

    def token_tables(self, config: Any) -> list[str]:
        """The names of the embedding, of its copies and of the head."""
        names = self.names(config)
        return [f"{names['embed']}.weight", *self.copies, f"{names['lm_head']}.weight"]

    def export(self, blueprint: Blueprint, params: Params) -> dict[str, np.ndarray]:
        tensors = {}
        for ours, (theirs, form) in self.table(blueprint).items():
            value = form.to_theirs(np.asarray(params[ours]))
            tensors[self.in_files.get(theirs, theirs)] = value[None] if ours == "logits_bias" else value
        if self.unties_copies and not blueprint.config.tie_head:
            return dict.fromkeys(self.copies, np.asarray(params["embed.embedding"])) | tensors
        return tensors


OWN = Layout(family=Model, options={}, names=lambda config: {})  # our own names and orientation


def within(ours: str, theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    """A name table for the inside of one layer, placed under that layer's two names."""
    return {f"{ours}.{x}": f"{theirs}.{y}" for x, y in names.items()}


def with_defaults(options: Options, **defaults: Any) -> Options:
    """The same keys, with other values where they are absent."""
    return {ours: (key, defaults.get(ours, usual)) for ours, (key, usual) in options.items()}


def foreign_activation(ours: str) -> str:
    return next(theirs for theirs, name in ACTIVATIONS.items() if name == ours)
