"""The interfaces between a task, a trainer and a training run."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray

from ..nets.diffusion import DenoiseFn
from ..nets.weights import Params

Action = Float[Array, "agents width"]


class Experience(struct.PyTreeNode):
    """Recorded steps of episodes, in order. In a cluster, the agents are the jobs."""

    state: Any
    action: Float[Array, "*steps agents width"]
    present: Bool[Array, "*steps agents"]
    reward: Float[Array, "*steps"]
    goes_on: Bool[Array, "*steps"]  # the episode has another step
    usable: Bool[Array, "*steps"]  # the action was taken, and is recorded whole

    def batch(self, key: PRNGKeyArray, size: int, *beside: Array) -> Any:
        """Draws usable steps at random, with the matching entries of the other arrays."""
        return self.at(self.pick(key, size), *beside)

    def pick(self, key: PRNGKeyArray, size: int) -> tuple[Array, ...]:
        usable = self.usable.ravel()
        flat = jax.random.choice(key, len(usable), (size,), p=usable / usable.sum())
        return jnp.unravel_index(flat, self.usable.shape)

    def at(self, index: tuple[Array, ...], *beside: Array) -> Any:
        return jax.tree.map(lambda array: array[index], (self, *beside))

    def mean(self, by_agent: Float[Array, "*steps agents"]) -> Float[Array, ""]:
        return jnp.where(self.present, by_agent, 0).sum() / jnp.maximum(self.present.sum(), 1)


class PairedTask(Protocol):
    def paired_losses(self, pairs: Params, key: PRNGKeyArray) -> Float[Array, "pairs 2"]:
        """Runs one episode for each of the stacked parameters, and gives their losses.

        Both members of a pair get the same jobs and noise (common random numbers).
        """


class Task(PairedTask, Protocol):
    def collect(self, params: Params, key: PRNGKeyArray, episodes: int) -> Experience:
        """Records episodes in which `explore` acts. The leading axes are episodes and steps."""

    def explore(self, params: Params, state: Any, key: PRNGKeyArray) -> Action:
        """Draws an action, differentiably in the parameters."""

    def denoiser(self, params: Params, state: Any) -> DenoiseFn: ...

    def gaussian(self, params: Params, state: Any) -> tuple[Action, Float[Array, " width"]]:
        """Gives the mean of the action and the logarithm of its standard deviation."""

    def new_critic(self, key: PRNGKeyArray) -> Params: ...

    def value(self, critic: Params, state: Any, action: Action) -> Float[Array, ""]: ...


class TrainState(struct.PyTreeNode):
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
