"""How many other jobs a sender meets on a link, by mean value analysis of a closed queue.

Each job alternates between computing and sending, and those that send share the link evenly. The
other jobs are replaced by identical ones, which two sums over them suffice to describe.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

# Both were chosen against the exact solution and SimGrid; see docs/validation.md.
_DAMPING = 4.0
_ROUNDS = 3
_LEAST_LOAD = 1e-3  # of the typical job; smaller ones are lost in the rounding of the sums


def damped_square(load: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Gives a job's part of the second sum. A plain square would overrate the heaviest job."""
    return load * load / (1 + _DAMPING * load)


def others_sending(
    loads: Float[Array, "*shape"], damped_squares: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """Gives the mean number of other jobs that send on a link, from two sums over them.

    A job's load is the share of the link's capacity that it would use alone. The result is exact
    for up to three other jobs of equal load.
    """
    typical = damped_squares / jnp.maximum(loads - _DAMPING * damped_squares, 1e-9)
    typical = jnp.clip(typical, _LEAST_LOAD, 1)
    # The recursion adds one job at a time. Its fixed point stands in for all but the last few.
    rest = jnp.maximum(loads - _ROUNDS * typical, 0)
    queue = (rest - 1 + jnp.sqrt((rest - 1) ** 2 + 4 * typical * rest)) / (2 * typical)
    for left_out in reversed(range(_ROUNDS)):
        queue = jnp.maximum(loads - left_out * typical, 0) * (1 + queue) / (1 + typical * queue)
    return queue


def added_sending_time(
    queue: Float[Array, "*shape"], reach: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """Gives the share by which `queue` other senders lengthen a job's transfer.

    `reach` is the job's bandwidth when alone, over the link's capacity. A link that is wider than
    the job can fill has room for some others, so a short queue there costs little or nothing.
    """
    return reach * queue * jnp.maximum(queue + 2 * reach - 1, 0) / (1 + queue)
