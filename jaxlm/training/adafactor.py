"""Adafactor (Shazeer and Stern, 2018) as transformers' Trainer builds it, with no temporary as large as a matrix.

optax's transformations give the same result. But XLA then keeps the square of every gradient at once, which is as much
memory again as the weights.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

DECAY_POWER = -0.8
EPSILON = 1e-30


def scale_by_adafactor(gradient_scale: ArrayLike) -> optax.GradientTransformation:
    """For a flat dict of vectors and matrices. `gradient_scale` multiplies the gradients. The state is optax's."""

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        fresh = (state.count + 1.0) ** DECAY_POWER

        def averaged(old: Array, squares: Array) -> Array:
            return (1 - fresh) * old + fresh * (squares * gradient_scale**2 + EPSILON)

        directions, rows, columns, whole = {}, dict(state.v_row), dict(state.v_col), dict(state.v)
        for name, grad in grads.items():
            if grad.ndim < 2:
                whole[name] = averaged(whole[name], grad * grad)
                factor = gradient_scale * lax.rsqrt(whole[name])
                directions[name] = grad * factor / _at_least_one(jnp.square(grad * factor).mean())
                continue
            short, long = np.argsort(grad.shape).tolist()  # optax calls the short axis the rows
            # Behind barriers, equal products look different. Each then fuses with its own sum and is never stored.
            first = lax.optimization_barrier(grad)
            second = lax.optimization_barrier(first)
            rows[name] = averaged(rows[name], (first * first).mean(long))
            columns[name] = averaged(columns[name], (second * second).mean(short))
            by_row = lax.rsqrt(rows[name] / rows[name].mean())
            by_column = jnp.expand_dims(gradient_scale * lax.rsqrt(columns[name]), short)
            mean_square = ((grad * first * jnp.square(by_column)).mean(long) * jnp.square(by_row)).mean()
            directions[name] = grad * jnp.expand_dims(by_row / _at_least_one(mean_square), long) * by_column
        return directions, state._replace(count=state.count + 1, v_row=rows, v_col=columns, v=whole)

    return optax.GradientTransformation(optax.scale_by_factored_rms(min_dim_size_to_factor=1).init, update)


def _at_least_one(mean_square: Array) -> Array:
    """What to divide an update by, to hold its root mean square to 1."""
    return jnp.maximum(jnp.sqrt(mean_square), 1)
