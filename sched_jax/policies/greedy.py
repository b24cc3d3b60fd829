"""Handing out GPUs one at a time, each to the job that gains most from it."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from ..ops.rows import gather, get_row, set_row
from .queue import Queue

# From slots, and the GPUs that they have so far, to what one more is worth to each.
GainFn = Callable[[Int[Array, "*slots"], Int[Array, "*slots"]], Float[Array, "*slots"]]


def grow_by_gain(
    queue: Queue, gpus: Int[Array, " slots"], free: Int[Array, ""], gain_fn: GainFn
) -> Int[Array, " slots"]:
    """Adds GPUs until none is free or no gain is positive. Ties go to the earlier in `queue`."""
    gains = gain_fn(queue.order, gather(gpus, queue.order))

    def best(gains: Array) -> tuple[Array, Array]:
        def compare(position: Array, leader: tuple[Array, Array]) -> tuple[Array, Array]:
            gain = get_row(gains, position)
            return jnp.where(gain > leader[1], position, leader[0]), jnp.maximum(gain, leader[1])

        leader: tuple[Array, Array] = (jnp.int32(0), jnp.float32(0))
        leader = lax.fori_loop(0, queue.length, compare, leader)
        return leader

    Carry = tuple[Array, Array, Array, tuple[Array, Array]]

    def give_one(carry: Carry) -> Carry:
        free, gpus, gains, (position, _) = carry
        slot = get_row(queue.order, position)
        count = get_row(gpus, slot) + 1
        gains = set_row(gains, position, gain_fn(slot, count))
        return free - 1, set_row(gpus, slot, count), gains, best(gains)

    start = (free, gpus, gains, best(gains))
    return lax.while_loop(lambda c: (c[0] > 0) & (c[3][1] > 0), give_one, start)[1]
