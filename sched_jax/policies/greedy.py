"""Handing out GPUs one at a time, each to the job that gains most from it."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from ..ops.rows import gather, get_row, select, set_row
from ..sim.interface import Observation
from .queue import Queue

# From slots, and the GPUs that they have so far, to what one more is worth to each.
GainFn = Callable[[Int[Array, "*slots"], Int[Array, "*slots"]], Float[Array, "*slots"]]


def leader(gains: Float[Array, " slots"], length: Int[Array, ""]) -> tuple[Array, Array]:
    """The position and value of the highest of the leading gains; zero if none is positive."""

    def compare(position: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        gain = get_row(gains, position)
        return select(gain > best[1], (position, gain), best)

    best: tuple[Array, Array] = lax.fori_loop(0, length, compare, (jnp.int32(0), jnp.float32(0)))
    return best


def speed_on(observation: Observation, slot: Array, gpus: Array) -> Array:
    """A job's speed, as far as it is known, on a count of GPUs within its range."""
    column = gpus - gather(observation.request.min_gpus, slot)
    return gather(observation.scaling.ravel(), slot * observation.scaling.shape[1] + column)


def grow_by_gain(
    queue: Queue, gpus: Int[Array, " slots"], free: Int[Array, ""], gain_fn: GainFn
) -> Int[Array, " slots"]:
    """Adds GPUs until none is free or no gain is positive. Ties go to the earlier in `queue`."""
    gains = gain_fn(queue.order, gather(gpus, queue.order))

    Carry = tuple[Array, Array, Array, tuple[Array, Array]]

    def give_one(carry: Carry) -> Carry:
        free, gpus, gains, (position, _) = carry
        slot = get_row(queue.order, position)
        count = get_row(gpus, slot) + 1
        gains = set_row(gains, position, gain_fn(slot, count))
        return free - 1, set_row(gpus, slot, count), gains, leader(gains, queue.length)

    start = (free, gpus, gains, leader(gains, queue.length))
    return lax.while_loop(lambda c: (c[0] > 0) & (c[3][1] > 0), give_one, start)[1]
