"""The state of training, and its steps of gradient descent."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from ..backend.pytree import PyTreeNode
from ..policies.weights import Params


class TrainState(PyTreeNode):
    """All that a trainer carries from one iteration to the next.

    Resume files store the fields by name.
    """

    params: Params
    optimiser: Any  # Adam's moments, or None for plain steps
    extras: Any = ()  # such as the critics

    @staticmethod
    def of(params: Params, extras: Any = ()) -> "TrainState":
        return TrainState(params, _ADAM.init(params), extras)

    def descend(self, gradient: Params, rate: Array | float) -> "TrainState":
        direction, optimiser = gradient, None
        if self.optimiser is not None:
            direction, optimiser = _ADAM.update(gradient, self.optimiser)
        params = optax.apply_updates(self.params, optax.tree.scale(-rate, direction))
        return self.replace(params=params, optimiser=optimiser)


_ADAM = optax.scale_by_adam(b2=0.99)


def decayed(rate: float, done: Array | float) -> Array:
    """Gives the learning rate after the share `done` of a run, by cosine decay to a twentieth."""
    return jnp.asarray(optax.cosine_decay_schedule(rate, decay_steps=1, alpha=0.05)(done))
