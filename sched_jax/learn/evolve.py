"""Antithetic evolution strategies (Salimans et al., 2017)."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, PRNGKeyArray

from ..policies.weights import Params
from .optimiser import TrainState


def perturb(params: Params, key: PRNGKeyArray, sigma: float, count: int) -> tuple[Params, Params]:
    """Draws `count` directions, and gives them and the pair of parameters along each."""
    flat, unravel = ravel_pytree(params)
    noise = jax.random.normal(key, (count, len(flat)))
    pairs = flat + sigma * jnp.stack([noise, -noise], axis=1)
    return jax.vmap(unravel)(noise), jax.vmap(jax.vmap(unravel))(pairs)


def update(
    state: TrainState, noise: Params, losses: Float[Array, "pairs 2"], rate: Array
) -> TrainState:
    differences = losses[:, 0] - losses[:, 1]
    # In units of the typical difference, and clipped so that no outlier rules.
    fitness = jnp.clip(differences / (jnp.abs(differences).mean() + 1e-12), -3, 3)
    gradient = jax.tree.map(
        lambda rows: jnp.tensordot(fitness, rows, 1, precision="highest"), noise
    )
    return state.descend(optax.tree.scale(1 / len(fitness), gradient), rate)
