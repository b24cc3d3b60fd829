"""What the trainers for continuous actions need of a task, and the steps that they learn from."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray

from ....backend.pytree import PyTreeNode
from ....learn.nets.diffusion import DenoiseFn
from ....learn.task import PairedTask
from ....policies.weights import Params

Action = Float[Array, "agents width"]


class Experience(PyTreeNode):
    """Recorded steps of episodes, in order. In a cluster, the agents are the jobs."""

    state: Any
    action: Float[Array, "*steps agents width"]
    present: Bool[Array, "*steps agents"]
    reward: Float[Array, "*steps"]
    goes_on: Bool[Array, "*steps"]  # the episode has another step
    usable: Bool[Array, "*steps"]  # the action was taken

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
