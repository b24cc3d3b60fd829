"""Handing out GPUs one at a time, each to the job that gains most from it."""

from collections.abc import Callable

from jax import Array, lax
from jaxtyping import Float, Int

from ..ops.rows import gather, get_row, set_row
from ..ops.tournament import Ranking, ranking
from ..sim.interface import Observation
from .queue import Queue

# Takes slots and their GPU counts so far, and returns what one more GPU is worth to each.
GainFn = Callable[[Int[Array, "*slots"], Int[Array, "*slots"]], Float[Array, "*slots"]]


def speed_on(observation: Observation, slot: Array, gpus: Array) -> Array:
    """Returns a job's speed, as the policy knows it, on a GPU count within its range."""
    column = gpus - gather(observation.request.min_gpus, slot)
    return gather(observation.scaling.ravel(), slot * observation.scaling.shape[1] + column)


def grow_by_gain(
    queue: Queue, gpus: Int[Array, " slots"], free: Int[Array, ""], gain_fn: GainFn
) -> Int[Array, " slots"]:
    """Adds GPUs until none is free or no gain is positive. Ties go to the earlier in `queue`."""
    Carry = tuple[Array, Array, Ranking]

    def give_one(carry: Carry) -> Carry:
        free, gpus, gains = carry
        position, _ = gains.leader
        slot = get_row(queue.order, position)
        count = get_row(gpus, slot) + 1
        return free - 1, set_row(gpus, slot, count), gains.with_gain(position, gain_fn(slot, count))

    def give_all() -> Array:
        gains = ranking(gain_fn(queue.order, gather(gpus, queue.order)), queue.length)
        return lax.while_loop(
            lambda c: (c[0] > 0) & (c[2].leader[1] > 0), give_one, (free, gpus, gains)
        )[1]

    return give_all()
