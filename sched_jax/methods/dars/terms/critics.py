"""An actor that climbs the lesser of two critics.

With a Gaussian actor and an entropy bonus this is SAC (Haarnoja et al., 2018). With a diffusion
actor, differentiated through its whole reverse process, it is the method of D2SAC and GDMOPT.
Simulating costs less than learning, so each iteration learns from new episodes and none are kept.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import PRNGKeyArray

from ....backend.compiler import guarded_jit
from ....learn.task import TrainState, decayed
from ....policies.weights import Params
from .experience import Experience, Task

_DISCOUNT = 0.95
_RETURN_STEPS = 3
_CRITIC_RATE = 1e-3
_TARGET_RATE = 0.02
_WARM_UP = 0.1  # the share of a run in which only the critics learn


@dataclass(frozen=True)
class ActorCritic:
    task: Task
    rate: float = 1e-5
    temperature: float = 0.0  # of the entropy bonus, which needs a Gaussian actor
    episodes: int = 16
    updates: int = 16
    batch: int = 64

    def start(self, params: Params, key: PRNGKeyArray) -> TrainState:
        twins = jax.vmap(self.task.new_critic)(jax.random.split(key))
        return TrainState.of(params, TrainState.of(twins, extras=twins))

    def iterate(self, actor: TrainState, key: PRNGKeyArray, done: float) -> TrainState:
        episode_key, key = jax.random.split(key)
        experience = self.task.collect(actor.params, episode_key, self.episodes)
        rate = decayed(self.rate, done) * (done >= _WARM_UP)
        updated: TrainState = self._learn(actor, experience, key, rate)
        return updated

    def _values(self, twins: Params, state: Any, action: Array) -> Array:
        return jax.vmap(lambda critic: self.task.value(critic, state, action))(twins)

    def _state_values(
        self, params: Params, twins: Params, batch: Experience, key: PRNGKeyArray
    ) -> Array:
        """Estimates each state's value from one action that the actor draws there."""

        def of_state(state: Any, key: PRNGKeyArray) -> Array:
            value = self._values(twins, state, self.task.explore(params, state, key)).min()
            if self.temperature:
                value += self.temperature * self.task.gaussian(params, state)[1].mean()
            return value

        return jax.vmap(of_state)(batch.state, jax.random.split(key, self.batch))

    @partial(guarded_jit, static_argnums=0)
    def _learn(
        self, actor: TrainState, experience: Experience, key: PRNGKeyArray, rate: Array
    ) -> TrainState:
        last = experience.reward.shape[1] - 1

        def targets(actor: TrainState, episode: Array, step: Array, key: PRNGKeyArray) -> Array:
            total, factor = jnp.zeros(self.batch), jnp.ones(self.batch)
            for _ in range(_RETURN_STEPS):
                total += factor * experience.reward[episode, step]
                factor *= _DISCOUNT * experience.goes_on[episode, step]
                step = jnp.minimum(step + 1, last)
            (later,) = experience.at((episode, step))
            return total + factor * self._state_values(
                actor.params, actor.extras.extras, later, key
            )

        def critic_loss(twins: Params, batch: Experience, target: Array) -> Array:
            values = jax.vmap(partial(self._values, twins))(batch.state, batch.action)
            return jnp.mean((values - target[:, None]) ** 2)

        def update(actor: TrainState, key: PRNGKeyArray) -> tuple[TrainState, None]:
            pick_key, target_key, actor_key = jax.random.split(key, 3)
            episode, step = experience.pick(pick_key, self.batch)
            (batch,), critics = experience.at((episode, step)), actor.extras
            target = targets(actor, episode, step, target_key)
            gradient = jax.grad(critic_loss)(critics.params, batch, target)
            critics = critics.descend(gradient, _CRITIC_RATE)
            slow = optax.incremental_update(critics.params, critics.extras, _TARGET_RATE)

            def actor_loss(params: Params) -> Array:
                return -self._state_values(params, critics.params, batch, actor_key).mean()

            actor = actor.descend(jax.grad(actor_loss)(actor.params), rate)
            return actor.replace(extras=critics.replace(extras=slow)), None

        return lax.scan(update, actor, jax.random.split(key, self.updates))[0]
