"""Behaviour cloning: trains a network to imitate a teacher's actions."""

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray

from ....backend.compiler import guarded_jit
from ....learn.nets.diffusion import denoising_errors
from ....learn.task import TrainState, decayed
from ....policies.weights import Params
from .experience import Experience, Task

_BATCH = 32
_RATE = 6e-3


def clone(
    task: Task,
    params: Params,
    teacher: Experience,
    key: PRNGKeyArray,
    *,
    updates: int,
    diffusion: bool,
    emphasis: Float[Array, " width"] | float = 1.0,
) -> Params:
    """Fits the parameters to a teacher's actions (behaviour cloning).

    The loss is the denoising loss or, for a Gaussian policy, the squared error of its mean.
    """

    def loss(params: Params, batch: Experience, key: PRNGKeyArray) -> Array:
        def errors(step: Experience, key: PRNGKeyArray) -> Array:
            if diffusion:
                return denoising_errors(task.denoiser(params, step.state), step.action, key)
            return (task.gaussian(params, step.state)[0] - step.action) ** 2

        squared = jax.vmap(errors)(batch, jax.random.split(key, _BATCH))
        chex.assert_equal_shape([squared, batch.action])
        return batch.mean(jnp.mean(squared * emphasis, axis=-1))

    @guarded_jit
    def fit(params: Params, teacher: Experience, key: PRNGKeyArray) -> Params:
        def update(index: Array, state: TrainState) -> TrainState:
            batch_key, noise_key = jax.random.split(jax.random.fold_in(key, index))
            (batch,) = teacher.batch(batch_key, _BATCH)
            gradient = jax.grad(loss)(state.params, batch, noise_key)
            return state.descend(gradient, decayed(_RATE, index / updates))

        fitted: TrainState = lax.fori_loop(0, updates, update, TrainState.of(params))
        return fitted.params

    return dict(fit(params, teacher, key))
