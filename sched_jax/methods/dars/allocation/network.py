"""The built-in denoiser. No parameter depends on the number of jobs, options or nodes."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ....learn.nets.sets import Dense, times

WIDTH = 32


class Denoiser(nn.Module):
    """Turns the context into a weight for each feature, and scores each option by their sum."""

    @nn.compact
    def __call__(
        self, context: Float[Array, " context"], options: Float[Array, "features options"]
    ) -> Float[Array, " options"]:
        first = jnp.tanh(Dense(WIDTH)(context))
        second = jnp.tanh(Dense(WIDTH)(first))
        # A constant input that is larger than the others moves all jobs together more quickly.
        hidden = jnp.concatenate([first + second, context / 2, jnp.full(1, 4.0, context.dtype)])
        head = Dense(len(options), use_bias=False, kernel_init=nn.initializers.normal(0.001))
        return times(head(hidden), options)
