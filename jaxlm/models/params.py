"""A model as two halves: its structure, and a flat dict of weights by name.

Optimisers, sharding rules, checkpoints and weight files all work on the dict, with names such as
`blocks.0.mlp.up.kernel`. So none of them depends on NNX's internals.
"""

import collections
import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
from flax import nnx

from jaxlm.errors import UserError
from jaxlm.models.base import Model, ModelConfig
from jaxlm.models.layers import Adapter, Embed, Linear, Role, lora
from jaxlm.models.layers.roles import Kind, kind_of
from jaxlm.models.layers.stack import MOST_UNROLLED, Stacked, period_of
from jaxlm.ops.quantized import Quantized
from jaxlm.ops.shards import Shard
from jaxlm.util.markers import KERNEL, marked

Params = dict[str, Any]
LAYER = "layer"  # the first axis of each of `Blueprint.stacks`
TEACHER = "teacher."
PACKED = "packed"  # the inputs of a quantised matrix, which its scales do not follow one to one
# The weights that have a row or a column for each token, and what LoRA adds to some of those.
TOKEN_TABLES = {
    "embed.embedding": "embed.adapter.rows",
    "decoder_embed.embedding": "decoder_embed.adapter.rows",
    "lm_head.kernel": "head_adapter.rows",
}

_cached = functools.lru_cache(maxsize=64)  # by value: blueprints are copied all the time


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """All that defines a model but its weights' values. It can be a static argument of jit."""

    family: type[Model]
    config: ModelConfig
    lora_rank: int = 0
    lora_scale: float = 1.0
    lora_layers: tuple[str, ...] | None = None  # None means all the `adaptable_layers`
    lora_rows: tuple[int, ...] = ()  # the tokens whose rows of the `TOKEN_TABLES` are trained
    quantized: str = ""  # "int8" or "nf4", for frozen matrices
    frozen_names: frozenset[str] = frozenset()  # weights that do not train, in a model without LoRA
    on_cpu: bool = False  # there, a loop over frozen weights is slower, and must be asked for
    stacks_adapters: bool = False  # they join the `stacks`, which suits an element-wise optimiser
    teacher: "Blueprint | None" = None  # a second, frozen model. Its weights' names begin with TEACHER.

    @property
    @_cached
    def abstract(self) -> Model:
        """The model with shapes in place of weights."""
        return nnx.eval_shape(lambda: self._construct(jax.random.key(0)))

    @property
    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: variable.get_value() for name, variable in self._variables.items()}

    @property
    @_cached
    def kinds(self) -> Mapping[str, Kind]:
        """The role and axes of each weight, and of each of the `stacks`."""
        kinds = {name: self._kind(name) for name in self._variables}
        for name in self._quantized.keys() & self._linear_kernels:
            kinds[name] = Kind(Role.MATRIX, (PACKED, "out"))
        for stack, names in self.stacks.items():
            role, axes = kinds[names[0]]
            kinds[stack] = Kind(role, (LAYER, *axes))
        return kinds

    @property
    def size(self) -> int:
        """The number of parameters, as PyTorch counts them: `Fixed` tables are left out."""
        return sum(self._variables[name].size for name in self._parameters)

    @property
    def trainable(self) -> list[str]:
        """The names of the weights that training changes: with LoRA, only the adapters."""
        if not self.lora_rank:
            return [x for x in self._parameters if x not in self.frozen_names]
        return [x for x in self._parameters if self._kind(x).role is Role.ADAPTER]

    @property
    def frozen(self) -> list[str]:
        """The names of all the other weights, `Fixed` tables included."""
        trainable = set(self.trainable)
        return [name for name in self._variables if name not in trainable]

    @property
    def is_partly_frozen(self) -> bool:
        """Whether training leaves alone a weight that it could train."""
        return bool(self.lora_rank or self.frozen_names)

    @property
    def student(self) -> Self:
        """Without its teacher."""
        return dataclasses.replace(self, teacher=None)

    @property
    @_cached
    def stacks(self) -> Mapping[str, tuple[str, ...]]:
        """The weights that training holds as one array [layers, ...], by that array's name.

        For example, `blocks.0-29.mlp.up.kernel` holds that frozen kernel of 30 blocks. They can then
        be compiled as one loop, which would otherwise stack a copy of them in every step. Adapters
        are small, but taking hundreds of them apart again would be most of the time to compile.
        """
        stacks: dict[str, tuple[str, ...]] = {}
        held = list(self._variables) if self.stacks_adapters else self.frozen
        paths = list(self.family.block_lists) if self.is_partly_frozen else []
        if self.teacher is not None:
            paths += [TEACHER + path for path in self.teacher.family.block_lists]
        for path in paths:
            for numbers in self._looped_blocks(path):
                first = f"{path}.{numbers[0]}."
                weights = [name.removeprefix(first) for name in held if name.startswith(first)]
                for weight in weights:
                    names = tuple(f"{path}.{number}.{weight}" for number in numbers)
                    if set(names) <= set(held):
                        stacks[f"{path}.{numbers[0]}-{numbers[-1]}.{weight}"] = names
        return stacks

    @property
    def hidden_kernels(self) -> set[str]:
        """The names of the kernels of the `Linear` layers inside the model, stacks included."""
        kernels = self._linear_kernels
        return kernels | {stack for stack, names in self.stacks.items() if names[0] in kernels}

    @property
    def adaptable_layers(self) -> list[str]:
        return list(_adaptable_layers(self.student.abstract))

    @property
    def stock_layers(self) -> set[str]:
        """Those of the `adaptable_layers` that are Flax's own."""
        return set(self.adaptable_layers) - _linear_layers(self.abstract).keys()

    @_cached
    def held_shapes(self, dtype: str) -> Mapping[str, Any]:
        """The `shapes` of a frozen model, whose large weights are held in `dtype`, or quantised."""
        shapes = self.shapes
        for name, x in shapes.items():
            if name in self._quantized:
                shapes[name] = jax.eval_shape(functools.partial(self.held, name, dtype=dtype), x)
            elif name in self._held_cast:
                shapes[name] = x.update(dtype=dtype)
        return shapes

    def held(self, name: str, value: Any, dtype: str) -> Any:
        """A weight in float32, as a frozen model holds it."""
        if kind := self._quantized.get(name):
            return Quantized.of(value, kind, dtype, is_table=name == "embed.embedding")
        return value.astype(dtype, copy=False) if name in self._held_cast else value

    def frozen_shapes(self, dtype: str) -> Params:
        """The frozen weights as training holds them: as in `held_shapes`, and in `stacks`."""
        held = self.held_shapes(dtype)
        return self._in_stacks({name: held[name] for name in self.frozen})

    @property
    def trainable_shapes(self) -> Params:
        """The other weights, as training holds them."""
        shapes = self.shapes
        return self._in_stacks({name: shapes[name] for name in self.trainable})

    def by_layer(self, params: Mapping[str, Any]) -> Params:
        """The weights with any `stacks` taken apart. NumPy's arrays are not copied."""
        params = dict(params)
        for stack in sorted(self.stacks.keys() & params.keys()):  # hosts must slice in one order
            layers = params.pop(stack)
            for i, name in enumerate(self.stacks[stack]):
                params[name] = jax.tree.map(functools.partial(_layer, i), layers)
        return params

    def without_adapters(self) -> Self:
        """The model that an export holds, which is not quantised either."""
        return type(self)(self.family, self.config)

    def without_teachers(self, params: Mapping[str, Any]) -> Params:
        """The student's own weights."""
        return {name: x for name, x in params.items() if not (self.teacher and name.startswith(TEACHER))}

    def with_options(self, **options: Any) -> Self:
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **options))

    def with_default_kernels(self) -> Self:
        return self.with_options(**dict.fromkeys(marked(type(self.config), KERNEL), "auto"))

    def initialise(self, key: jax.Array) -> Params:
        """Fresh weights, but for a teacher's."""
        return params_of(self.student._construct(key))

    def initialise_adapters(self, key: jax.Array) -> Params:
        """Fresh adapters alone."""
        model = nnx.clone(self.student.abstract)
        self._attach_adapters(model, nnx.Rngs(key))  # all other weights stay shapes
        return {name: x for name, x in params_of(model).items() if isinstance(x, jax.Array)}

    def build(self, params: Mapping[str, Any]) -> Model:
        """The model that has these weights, which may be by layer or in `stacks`."""
        weights = dict(params)
        for stack in self.stacks.keys() & weights.keys():
            layers = weights[stack]
            if isinstance(layers, Shard):  # it is gathered only once a layer is sliced from it
                layers = dataclasses.replace(layers, axis=layers.axis - 1)
            for i, name in enumerate(self.stacks[stack]):
                weights[name] = Stacked(layers, i, self._variables[name].shape)
        graph, state = nnx.split(self.abstract)
        state = nnx.map_state(lambda path, variable: variable.replace(weights[_name(path)]), state)
        return nnx.merge(graph, state)

    def cast(self, params: Params, dtype: Any) -> Params:
        """The weights as a pass that computes in `dtype` reads them."""
        kinds = self.kinds
        return {name: x.astype(dtype) if kinds[name].role.is_cast else x for name, x in params.items()}

    def merge_adapters(self, params: Params) -> tuple[Self, Params]:
        """The same model without LoRA: each adapter is added to its weight, on the host."""
        stacks = {name: jax.device_get(params[name]) for name in self.stacks if name in params}
        params, plain = self.by_layer(params | stacks), self.without_adapters()
        return plain, {name: self.take_merged(params, name) for name in plain.shapes}

    def take_merged(self, params: Params, name: str) -> Any:
        """Removes a weight from `params`, and returns it with any adapter there added to it."""
        value, adapter = params.pop(name), name.removesuffix(".kernel") + ".adapter"
        if f"{adapter}.down" in params:
            down, up = (np.asarray(params[f"{adapter}.{part}"]) for part in ("down", "up"))
            change = np.float32(self.lora_scale) * down @ up
            return np.asarray(value, np.float32) + change.reshape(value.shape)
        if TOKEN_TABLES.get(name) in params:
            value, rows = np.array(value, np.float32), np.asarray(params[TOKEN_TABLES[name]])
            by_token = value.T if name == "lm_head.kernel" else value
            by_token[list(self.lora_rows[: len(rows)])] += np.float32(lora.ROW_SCALE) * rows
        return value

    def params_from(self, model: Model) -> Params:
        """The weights of a model that `build` made, and that a user may since have changed."""
        then, now = _outline(self.abstract), _outline(model)
        if name := next((x for x in then | now if then.get(x) != now.get(x)), None):
            raise UserError(
                f"model.{name} was {then.get(name, 'absent')} and is now {now.get(name, 'absent')}. "
                "Only the values of weights can be changed in place. "
                "For other layers or sizes, register a family of your own."
            )
        return params_of(model)

    @property
    @_cached
    def _variables(self) -> Mapping[str, Any]:
        return _variables_of(self.abstract)

    @property
    def _parameters(self) -> list[str]:
        return [name for name, x in self.student._variables.items() if isinstance(x, nnx.Param)]

    def _kind(self, name: str) -> Kind:
        own_name = name.removeprefix(TEACHER) if self.teacher else name
        return kind_of(own_name, self._variables[name])

    @property
    @_cached
    def _held_cast(self) -> set[str]:
        """Beside a teacher, a model without LoRA is being trained, and so stays in float32."""
        names = set(self._variables)
        if self.teacher is not None and not self.lora_rank:
            names -= self.student._variables.keys()
        return {name for name in names if self._kind(name).role.may_be_held_cast}

    @property
    @_cached
    def _linear_kernels(self) -> set[str]:
        kernels = {f"{name}.kernel" for name in _linear_layers(self.abstract)}
        named = kernels & self._variables.keys()  # a kernel that two layers share has one name
        return {name for name in named if self._kind(name).role is Role.MATRIX}

    @property
    @_cached
    def _quantized(self) -> Mapping[str, str]:
        """The weights that are held so, each with its kind of quantisation."""
        if not self.quantized:
            return {}
        kinds = dict.fromkeys(self._linear_kernels & self._held_cast, self.quantized)
        # Decoding reads the whole head for each token. Training leaves it as it is.
        model = self.abstract
        is_plain = type(model).head is Model.head and type(model.embed) is Embed
        is_plain &= model.lm_head is None or type(model.lm_head) is Linear
        if is_plain and not (self.lora_rank or self.teacher):
            kinds |= {"embed.embedding": "int8", "lm_head.kernel": "int8"}
        return kinds

    def _in_stacks(self, shapes: Params) -> Params:
        for stack, names in self.stacks.items():
            if names[0] in shapes:
                layers = [shapes.pop(name) for name in names]
                shapes[stack] = jax.tree.map(lambda *x: x[0].update(shape=(len(x), *x[0].shape)), *layers)
        return shapes

    def _looped_blocks(self, path: str) -> list[range]:
        """For each place in the pattern that a list of blocks repeats, its blocks' numbers."""
        blocks = list(operator.attrgetter(path)(self.abstract))
        scan = self.config.scan_layers
        if scan is None:
            scan = len(blocks) > MOST_UNROLLED and not self.on_cpu
        period = period_of(blocks) if scan else None
        if period is None:
            return []
        looped = len(blocks) // period * period
        return [range(i, looped, period) for i in range(period)]

    def _construct(self, key: jax.Array) -> Model:
        rngs = nnx.Rngs(key)
        config = self.config
        if self.lora_rank and config.scan_layers is None:
            # Frozen weights loop if they come in `stacks`. A loop over others would copy them.
            config = dataclasses.replace(config, scan_layers=False)
        model = self.family(config, rngs=rngs)
        _require_plain_weights(model)
        self._attach_adapters(model, rngs)
        if self.teacher is not None:
            model.teacher = nnx.data(self.teacher._construct(key))
        return model

    def _attach_adapters(self, model: Model, rngs: nnx.Rngs) -> None:
        if self.lora_rank:
            for name, layer in _adaptable_layers(model).items():
                if self.lora_layers is None or name in self.lora_layers:
                    d_in, d_out = lora.matrix_shape(layer.kernel.shape)
                    adapter = Adapter(d_in, d_out, self.lora_rank, self.lora_scale, rngs=rngs)
                    lora.attach(layer, adapter)
        if self.lora_rows:
            for table in (model.embed, getattr(model, "decoder_embed", None)):
                if table is not None:
                    lora.attach(table, lora.RowAdapter(self.lora_rows, table.embedding.shape[1]))
            if model.lm_head is not None:
                model.head_adapter = lora.RowAdapter(self.lora_rows, model.lm_head.kernel.shape[0])


def _layer(number: int, layers: Any) -> Any:
    if isinstance(layers, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(layers.shape[1:], layers.dtype)
    return layers[number]


def params_of(model: Model) -> Params:
    return {name: variable.get_value() for name, variable in _variables_of(model).items()}


def _variables_of(model: Model) -> dict[str, Any]:
    return {_name(path): variable for path, variable in nnx.to_flat_state(nnx.state(model))}


def _outline(model: Model) -> dict[str, str]:
    """By name: each layer's class and plain settings, and each weight's shape."""
    outline = {}
    for path, layer in nnx.iter_modules(model):
        outline[_name(path)] = f"a {type(layer).__module__}.{type(layer).__name__}"
        for key, value in vars(layer).items():
            if isinstance(value, nnx.Variable | jax.Array | np.ndarray):
                outline[_name((*path, key))] = f"of shape {list(value.shape)}"
            elif isinstance(value, int | float | str | ModelConfig) and key != "deterministic":
                outline[_name((*path, key))] = repr(value)
    return outline


def _require_plain_weights(model: Model) -> None:
    for name, value in _variables_of(model).items():
        if isinstance(value, nnx.RngState):
            raise UserError(
                f"{name} is random state, which would draw the same numbers in every step. "
                "Make that layer without `rngs`, and call it with "
                "`rngs=context.key, deterministic=context.key is None`."
            )
        if not isinstance(value, nnx.Variable):
            cure = "Wrap it in `nnx.Param`, or `models.base.Fixed` to freeze it."
            raise UserError(f"{name} is a bare array. {cure}")
        if np.iscomplexobj(value.get_value()):
            cure = "Keep its parts as real weights."
            raise UserError(f"{name} is complex, which exports cannot hold. {cure}")


def _linear_layers(model: Model, cls: Any = Linear) -> dict[str, Any]:
    return {_name(path): x for path, x in nnx.iter_modules(model) if isinstance(x, cls)}


def _adaptable_layers(model: Model) -> dict[str, Any]:
    """Layers that share a kernel are left out, as it could not hold both their adapters."""
    layers = _linear_layers(model, lora.PROJECTIONS)
    uses = collections.Counter(id(layer.kernel) for layer in layers.values())
    return {
        name: layer
        for name, layer in layers.items()
        if kind_of(f"{name}.kernel", layer.kernel).role.takes_adapter and uses[id(layer.kernel)] == 1
    }


def _name(path: tuple) -> str:
    return ".".join(map(str, path))
