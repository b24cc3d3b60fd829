"""Handing out GPUs one at a time, each to the job that gains most from it."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ..backend.lanes import Flag, is_serial, select, while_any
from ..backend.rows import gather, get_row, set_row
from ..backend.tournament import Ranking, ranking
from ..sim.interface import Observation
from .queue import Queue
from .threshold import head_start

# Takes slots and their GPU counts so far, and returns what one more GPU is worth to each.
GainFn = Callable[[Int[Array, "*slots"], Int[Array, "*slots"]], Float[Array, "*slots"]]


def speed_on(observation: Observation, slot: Array, gpus: Array) -> Array:
    """Returns a job's speed, as the policy knows it, on a GPU count within its range."""
    column = gpus - gather(observation.request.min_gpus, slot)
    return gather(observation.scaling.ravel(), slot * observation.scaling.shape[1] + column)


def grow_by_gain(
    queue: Queue, gpus: Int[Array, " slots"], free: Int[Array, ""], gain_fn: GainFn, sizes: int
) -> Int[Array, " slots"]:
    """Adds GPUs until none is free or no gain is positive. Ties go to the earlier in `queue`.

    No job has more than `sizes` counts of GPUs.
    """
    Carry = tuple[Array, Array, Ranking]

    def goes_on(carry: Carry) -> Array:
        return (carry[0] > 0) & (carry[2].leader[1] > 0)

    def give_one(carry: Carry, due: Flag) -> Carry:
        free, gpus, gains = carry
        position, _ = gains.leader
        slot = get_row(queue.order, position)
        count = get_row(gpus, slot) + due
        gain = select(due, gain_fn(slot, count), jnp.float32(0))
        return free - due, set_row(gpus, slot, count), gains.with_gain(position, gain)

    if not is_serial():
        steps, slots = jnp.arange(sizes, dtype=jnp.int32), jnp.arange(len(gpus))[:, None]
        table = jnp.where(queue.members[:, None], gain_fn(slots, gpus[:, None] + steps), 0)

        def further_gpus(thresholds: Array) -> Array:
            return jnp.where(table > thresholds[:, None, None], sizes, steps).min(axis=2)

        further = head_start(further_gpus, free, len(gpus))
        gpus, free = gpus + further, free - further.sum()
    gains = ranking(gain_fn(queue.order, gather(gpus, queue.order)), queue.length)
    return while_any(goes_on, give_one, (free, gpus, gains))[1]
