"""Optimisers and learning-rate schedules, equal to PyTorch's and Trainer's.

An optimiser gives a direction, and the step multiplies it by the rate. The schedule therefore lives on the host, and a
run can be lengthened without a change to its optimiser state or its compiled step.
"""

import functools
import math

import jax
import optax
from jax.typing import ArrayLike

from jaxlm.models.params import Params
from jaxlm.training.adafactor import scale_by_adafactor
from jaxlm.training.options import OptimConfig


def learning_rate(config: OptimConfig, step: int, total_steps: int) -> float:
    """The rate once `step` updates are done: that of the next one."""
    if step < config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    left = max(total_steps - step, 0) / max(total_steps - config.warmup_steps, 1)  # from 1 down to 0
    level = {
        "constant": 1.0,
        "linear": left,
        "cosine": (1 - math.cos(math.pi * left)) / 2,
        "trapezoid": min(left / config.decay_fraction, 1.0),
    }[config.schedule]
    return config.learning_rate * (config.final_fraction + (1 - config.final_fraction) * level)


def make_optimizer(config: OptimConfig, gradient_scale: ArrayLike = 1.0) -> optax.GradientTransformation:
    """`gradient_scale` multiplies the gradients, as clipping asks. Adafactor can do without a scaled copy of them."""
    decay = optax.add_decayed_weights(config.weight_decay, None if config.decay_all else _decayed)
    if config.name == "adafactor":
        return optax.chain(optax.chain(scale_by_adafactor(gradient_scale)), decay)  # checkpoints have this nesting
    direction = optax.scale_by_adam(config.beta1, config.beta2, config.eps)
    if config.name == "muon":
        axes = functools.partial(jax.tree.map, lambda _: optax.contrib.MuonDimensionNumbers())  # [in, out]
        orthogonal = optax.contrib.scale_by_muon(beta=config.muon_momentum, weight_dimension_numbers=axes)
        muon = optax.chain(orthogonal, optax.scale(config.muon_scale))
        direction = optax.partition({"muon": muon, "adam": direction}, _muon_labels)
    init, update = optax.chain(direction, decay)
    return optax.GradientTransformation(
        init, lambda grads, state, params=None: update(optax.tree.scale(gradient_scale, grads), state, params)
    )


def _decayed(params: Params) -> dict[str, bool]:
    return {name: value.ndim > 1 and "bias" not in name for name, value in params.items()}


def _muon_labels(params: Params) -> dict[str, str]:
    def is_hidden_matrix(name: str) -> bool:
        return name.endswith(".kernel") and not name.startswith(("lm_head.", "router."))

    return {name: "muon" if is_hidden_matrix(name) else "adam" for name in params}
