"""Antithetic evolution strategies (Salimans et al., 2017)."""

from dataclasses import dataclass
from functools import partial

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, PRNGKeyArray

from ..backend.compiler import guarded_jit
from ..policies.weights import Params
from .task import PairedTask, TrainState, decayed


@dataclass(frozen=True)
class Evolution:
    """A trainer that estimates the gradient from pairs of episodes with opposite noise."""

    task: PairedTask
    rate: float = 0.005
    sigma: float = 0.02  # the standard deviation of the noise on the parameters
    episodes: int = 128

    def start(self, params: Params, key: PRNGKeyArray) -> TrainState:
        return TrainState.of(params)

    def iterate(self, state: TrainState, key: PRNGKeyArray, done: float) -> TrainState:
        noise_key, episode_key = jax.random.split(key)
        noise, pairs = perturb(state.params, noise_key, self.sigma, self.episodes // 2)
        losses = self.task.paired_losses(pairs, episode_key)
        chex.assert_shape(losses, (self.episodes // 2, 2))
        updated: TrainState = update(state, noise, losses, decayed(self.rate, done))
        return updated


@partial(guarded_jit, static_argnames="count")
def perturb(params: Params, key: PRNGKeyArray, sigma: float, count: int) -> tuple[Params, Params]:
    flat, unravel = ravel_pytree(params)
    noise = jax.random.normal(key, (count, len(flat)))
    pairs = flat + sigma * jnp.stack([noise, -noise], axis=1)
    return jax.vmap(unravel)(noise), jax.vmap(jax.vmap(unravel))(pairs)


def normalize_fitness(values: Float[Array, " pairs"], differences: Float[Array, " pairs"]) -> Array:
    """Divides by the mean absolute difference in a pair, and clips so that no outlier rules."""
    return jnp.clip(values / (jnp.abs(differences).mean() + 1e-12), -3, 3)


@guarded_jit
def update(
    state: TrainState, noise: Params, losses: Float[Array, "pairs 2"], rate: Array
) -> TrainState:
    differences = losses[:, 0] - losses[:, 1]
    fitness = normalize_fitness(differences, differences)
    gradient = jax.tree.map(
        lambda rows: jnp.tensordot(fitness, rows, 1, precision="highest"), noise
    )
    return state.descend(optax.tree.scale(1 / len(fitness), gradient), rate)
