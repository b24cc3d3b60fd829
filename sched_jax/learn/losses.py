"""The losses of the methods that train an `Actor`. Each gives one number for each choice."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .actor import Actor, log_probabilities, of_chosen, scores_of
from .experience import Sample

_CLIP = 0.2
Rows = Float[Array, " rows"]


def _entropy(log_p: Float[Array, "rows options"]) -> Rows:
    return -(jnp.exp(log_p) * log_p).sum(axis=-1)


def cloning_loss(actor: Actor, params: Any, sample: Sample) -> Rows:
    """Gives the cross-entropy of a teacher's labels, in the actor's own states (DAgger)."""
    return -of_chosen(log_probabilities(actor, params, sample.choices), sample.choices)


def ppo_loss(actor: Actor, params: Any, sample: Sample, advantage: Rows, temperature: Any) -> Rows:
    """Gives PPO's loss (Schulman et al., 2017), with a clipped ratio for each choice.

    For a diffusion policy, whose choices are its denoising steps, this is DPPO (Ren et al., 2024).
    """
    log_p = log_probabilities(actor, params, sample.choices)
    ratio = jnp.exp(jnp.minimum(of_chosen(log_p, sample.choices) - sample.log_probability, 3))
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - _CLIP, 1 + _CLIP) * advantage)
    return -gain - jnp.multiply(temperature, _entropy(log_p))


def soft_losses(
    actor: Actor, params: Any, twins: Any, sample: Sample, advantage: Rows, temperature: Any
) -> tuple[Rows, Rows]:
    """Gives the actor's and the critics' losses in discrete SAC (Christodoulou, 2019) and D2SAC.

    Each of two critics is a copy of the actor's network, whose outputs are the options' Q-values
    less the state's value. The actor climbs the lower of them, in expectation over all options.
    """
    log_p = log_probabilities(actor, params, sample.choices)
    p = jnp.exp(log_p)
    q = jax.vmap(lambda critic: scores_of(actor, critic, sample.choices))(twins)
    q -= (lax.stop_gradient(p) * q).sum(axis=-1, keepdims=True)
    errors = of_chosen(q, sample.choices) - advantage
    climbed = (p * lax.stop_gradient(q.min(axis=0))).sum(axis=-1)
    return -climbed - temperature * _entropy(log_p), (errors**2).sum(axis=0)
