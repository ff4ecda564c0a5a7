"""A model as two halves: its structure, and a flat dict of weights with names such as `blocks.0.mlp.up.kernel`.

Optimisers, sharding rules, checkpoints and weight files all work on the dict, so none depends on NNX's internals.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
from flax import nnx

from jaxlm.models.base import Model, ModelConfig
from jaxlm.models.layers import Adapter, Linear, Role
from jaxlm.models.layers.roles import Kind, kind_of

Params = dict[str, Any]


class UnfitModel(ValueError):
    """A user's model holds something that can be neither trained nor stored."""


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """All that defines a model but the values of its weights. It is hashable, so it can be a static argument of jit."""

    family: type[Model]
    config: ModelConfig
    lora_rank: int = 0
    lora_scale: float = 1.0
    lora_layers: tuple[str, ...] | None = None  # None means all the `adaptable_layers`

    @property
    def abstract(self) -> Model:
        """The model with shapes in place of weights."""
        return _abstract(self)

    @property
    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return dict(_shapes(self))

    @property
    def kinds(self) -> dict[str, Kind]:
        """Each weight's role and axes."""
        return dict(_kinds(self))

    @property
    def size(self) -> int:
        """The number of parameters, as PyTorch counts them: fixed tables are left out."""
        return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(self.abstract, nnx.Param)))

    @property
    def trainable(self) -> list[str]:
        """The names of the weights that training changes: with LoRA, only the adapters."""
        names = [_name(path) for path, _ in nnx.to_flat_state(nnx.state(self.abstract, nnx.Param))]
        return [name for name in names if not self.lora_rank or _kinds(self)[name].role is Role.ADAPTER]

    @property
    def hidden_kernels(self) -> set[str]:
        """The names of the kernels of the `Linear` layers inside the model."""
        matrices = {name for name, kind in _kinds(self).items() if kind.role is Role.MATRIX}
        return matrices & {f"{name}.kernel" for name, _ in _linear_layers(self.abstract)}

    @property
    def adaptable_layers(self) -> list[str]:
        return [name for name, _ in _adaptable_layers(self.abstract)]

    @property
    def stock_layers(self) -> list[str]:
        """Flax's own `Linear` layers inside the model, which have no place for an adapter."""
        layers = (_name(path) for path, layer in nnx.iter_modules(self.abstract) if isinstance(layer, nnx.Linear))
        return [name for name in layers if _kinds(self)[f"{name}.kernel"].role.takes_adapter]

    def held_shapes(self, dtype: str) -> dict[str, jax.ShapeDtypeStruct]:
        """The weights of a model that is frozen but for any adapters, with its large ones held in `dtype`."""
        kinds = _kinds(self)
        return {
            name: x.update(dtype=dtype) if kinds[name].role.may_be_held_cast else x for name, x in self.shapes.items()
        }

    def without_adapters(self) -> Self:
        return dataclasses.replace(self, lora_rank=0, lora_scale=1.0, lora_layers=None)

    def with_options(self, **options: Any) -> Self:
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **options))

    def with_default_kernels(self) -> Self:
        return self.with_options(**dict.fromkeys(self.config.KERNELS, "auto"))

    def initialise(self, key: jax.Array) -> Params:
        """Fresh weights."""
        return params_of(self._construct(key))

    def initialise_adapters(self, key: jax.Array) -> Params:
        """Fresh adapters alone."""
        rngs = nnx.Rngs(key)
        params: Params = {}
        for name, layer in _linear_layers(self.abstract):
            if layer.adapter is not None:
                d_in, d_out = layer.kernel.shape
                adapter = Adapter(d_in, d_out, self.lora_rank, self.lora_scale, rngs=rngs)
                params |= {f"{name}.adapter.down": adapter.down[...], f"{name}.adapter.up": adapter.up[...]}
        return params

    def build(self, params: Mapping[str, Any]) -> Model:
        """The model that has these weights."""
        graph, state = nnx.split(self.abstract)
        return nnx.merge(graph, nnx.map_state(lambda path, param: param.replace(params[_name(path)]), state))

    def cast(self, params: Params, dtype: Any) -> Params:
        """The weights as a pass that computes in `dtype` reads them."""
        kinds = _kinds(self)
        return {name: value.astype(dtype) if kinds[name].role.is_cast else value for name, value in params.items()}

    def merge_adapters(self, params: Params) -> tuple[Self, Params]:
        """The same model without LoRA: each adapter is added to its kernel, on the host."""
        merged = dict(params)
        for name, layer in _linear_layers(self.abstract):
            if layer.adapter is not None:
                down = np.asarray(merged.pop(f"{name}.adapter.down"))
                up = np.asarray(merged.pop(f"{name}.adapter.up"))
                kernel = np.asarray(params[f"{name}.kernel"], np.float32)
                merged[f"{name}.kernel"] = kernel + np.float32(self.lora_scale) * down @ up
        return self.without_adapters(), merged

    def _construct(self, key: jax.Array) -> Model:
        rngs = nnx.Rngs(key)
        config = self.config
        if self.lora_rank and config.scan_layers is None:  # a loop would hold a second copy of the frozen weights
            config = dataclasses.replace(config, scan_layers=False)
        model = self.family(config, rngs=rngs)
        _require_plain_weights(model)
        if self.lora_rank:
            for name, layer in _adaptable_layers(model):
                if self.lora_layers is None or name in self.lora_layers:
                    d_in, d_out = layer.kernel.shape
                    layer.adapter = Adapter(d_in, d_out, self.lora_rank, self.lora_scale, rngs=rngs)
        return model


def params_of(model: Model) -> Params:
    return {_name(path): param.get_value() for path, param in nnx.to_flat_state(nnx.state(model))}


def is_adapter(name: str) -> bool:
    """Kept for released programs. `Blueprint.kinds` has a weight's role."""
    return ".adapter." in name


def _require_plain_weights(model: Model) -> None:
    for path, value in nnx.to_flat_state(nnx.state(model)):
        if isinstance(value, nnx.RngState):
            raise UnfitModel(
                f"{_name(path)} is random state, which would draw the same numbers in every step. Make that layer "
                "without `rngs`, and call it with `rngs=context.key, deterministic=context.key is None`."
            )
        if not isinstance(value, nnx.Variable):
            raise UnfitModel(
                f"{_name(path)} is a bare array. Wrap it in `nnx.Param`, or `models.base.Fixed` to freeze it."
            )
        if np.iscomplexobj(value.get_value()):
            raise UnfitModel(f"{_name(path)} is complex, which exports cannot hold. Keep its parts as real weights.")


def _linear_layers(model: Model) -> list[tuple[str, Linear]]:
    return [(_name(path), layer) for path, layer in nnx.iter_modules(model) if isinstance(layer, Linear)]


def _adaptable_layers(model: Model) -> list[tuple[str, Linear]]:
    return [(name, x) for name, x in _linear_layers(model) if kind_of(f"{name}.kernel", x.kernel).role.takes_adapter]


def _name(path: tuple) -> str:
    return ".".join(map(str, path))


@functools.lru_cache(maxsize=64)
def _abstract(blueprint: Blueprint) -> Model:
    return nnx.eval_shape(lambda: blueprint._construct(jax.random.key(0)))


@functools.lru_cache(maxsize=64)
def _kinds(blueprint: Blueprint) -> dict[str, Kind]:
    variables = {_name(path): variable for path, variable in nnx.to_flat_state(nnx.state(blueprint.abstract))}
    return {name: kind_of(name, variable) for name, variable in variables.items()}


@functools.lru_cache(maxsize=64)
def _shapes(blueprint: Blueprint) -> Params:
    return params_of(blueprint.abstract)
