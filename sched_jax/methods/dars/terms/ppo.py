"""PPO (Schulman et al., 2017) for a Gaussian policy. Each agent has its own clipped ratio."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.stats import norm
from jaxtyping import Float, PRNGKeyArray

from ....backend.compiler import guarded_jit
from ....learn.task import TrainState, decayed
from ....policies.weights import Params
from .experience import Experience, Task

_DISCOUNT = 0.95
_TRACE_DECAY = 0.9
_CLIP = 0.2
_CRITIC_RATE = 1e-3


@dataclass(frozen=True)
class Ppo:
    task: Task
    rate: float = 1e-4
    episodes: int = 16
    updates: int = 16
    batch: int = 128

    def start(self, params: Params, key: PRNGKeyArray) -> TrainState:
        return TrainState.of(params, TrainState.of(self.task.new_critic(key)))

    def iterate(self, actor: TrainState, key: PRNGKeyArray, done: float) -> TrainState:
        episode_key, key = jax.random.split(key)
        experience = self.task.collect(actor.params, episode_key, self.episodes)
        updated: TrainState = self._learn(actor, experience, key, decayed(self.rate, done))
        return updated

    def _log_density(self, params: Params, step: Experience) -> Float[Array, " agents"]:
        mean, log_std = self.task.gaussian(params, step.state)
        return norm.logpdf(step.action, mean, jnp.exp(log_std)).sum(axis=1)

    def _value(self, critic: Params, step: Experience) -> Float[Array, ""]:
        return self.task.value(critic, step.state, jnp.zeros_like(step.action))

    @partial(guarded_jit, static_argnums=0)
    def _learn(
        self, actor: TrainState, experience: Experience, key: PRNGKeyArray, rate: Array
    ) -> TrainState:
        values = lax.map(jax.vmap(partial(self._value, actor.extras.params)), experience)
        advantages = jax.vmap(_advantages)(experience.reward, values, experience.goes_on)
        before = actor.params

        def actor_loss(params: Params, batch: Experience, advantage: Array) -> Array:
            new, old = (jax.vmap(partial(self._log_density, p))(batch) for p in (params, before))
            ratio = jnp.exp(jnp.clip(new - old, -10, 10))
            advantage = jax.nn.standardize(advantage, epsilon=1e-12)[:, None]
            clipped = jnp.clip(ratio, 1 - _CLIP, 1 + _CLIP)
            return -batch.mean(jnp.minimum(ratio * advantage, clipped * advantage))

        def critic_loss(critic: Params, batch: Experience, returns: Array) -> Array:
            return jnp.mean((jax.vmap(partial(self._value, critic))(batch) - returns) ** 2)

        def update(actor: TrainState, key: PRNGKeyArray) -> tuple[TrainState, None]:
            batch, advantage, value = experience.batch(key, self.batch, advantages, values)
            critic = actor.extras
            gradient = jax.grad(critic_loss)(critic.params, batch, advantage + value)
            actor = actor.descend(jax.grad(actor_loss)(actor.params, batch, advantage), rate)
            return actor.replace(extras=critic.descend(gradient, _CRITIC_RATE)), None

        return lax.scan(update, actor, jax.random.split(key, self.updates))[0]


def _advantages(rewards: Array, values: Array, goes_on: Array) -> Float[Array, " steps"]:
    """Computes the generalised advantage estimates of one episode."""
    following = jnp.concatenate([values[1:], values[-1:]])
    td_errors = rewards + _DISCOUNT * goes_on * following - values

    def step_back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = step[0] + _DISCOUNT * _TRACE_DECAY * step[1] * later
        return advantage, advantage

    return lax.scan(step_back, jnp.float32(0), (td_errors, goes_on), reverse=True)[1]
