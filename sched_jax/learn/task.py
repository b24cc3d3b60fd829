"""The interfaces between a task, a trainer and a training run."""

from typing import Any, Protocol

import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from ..backend.pytree import PyTreeNode
from ..policies.weights import Params


class PairedTask(Protocol):
    def paired_losses(self, pairs: Params, key: PRNGKeyArray) -> Float[Array, "pairs 2"]:
        """Runs one episode for each of the stacked parameters, and gives their losses.

        Both members of a pair get the same jobs and noise (common random numbers).
        """


class TrainState(PyTreeNode):
    """All that a trainer carries from one iteration to the next.

    Resume files store the fields by name.
    """

    params: Params
    optimiser: Any
    extras: Any = ()  # such as the critics

    @staticmethod
    def of(params: Params, extras: Any = ()) -> "TrainState":
        return TrainState(params, _ADAM.init(params), extras)

    def descend(self, gradient: Params, rate: Array | float) -> "TrainState":
        direction, optimiser = _ADAM.update(gradient, self.optimiser)
        params = optax.apply_updates(self.params, optax.tree.scale(-rate, direction))
        return self.replace(params=params, optimiser=optimiser)


_ADAM = optax.scale_by_adam(b2=0.99)


class Trainer(Protocol):
    @property
    def episodes(self) -> int:
        """The number of episodes that one iteration simulates."""

    def start(self, params: Params, key: PRNGKeyArray) -> TrainState: ...

    def iterate(self, state: TrainState, key: PRNGKeyArray, done: float) -> TrainState:
        """Runs one iteration. `done` is the share of the run that lies behind."""


def decayed(rate: float, done: Array | float) -> Array:
    """Gives the learning rate after the share `done` of a run, by cosine decay to a twentieth."""
    return jnp.asarray(optax.cosine_decay_schedule(rate, decay_steps=1, alpha=0.05)(done))
