"""Chooses one size, and one GPU type, for each job so that the sum of their values is high.

This multiple-choice knapsack is what Pollux solves by genetic search, and Sia and Themis by
integer programs. Here it is solved greedily, by repeating the resize that adds the most value per
GPU until none fits. With one GPU type and concave values, the result is optimal.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ..ops.lanes import select
from ..ops.pytree import PyTreeNode
from ..ops.rows import first_true, get_row, greatest, set_row, stable_mean
from ..ops.segments import segment_reduce
from ..ops.tournament import Ranking, ranking
from ..sim.interface import Observation
from .queue import Queue


class Offer(PyTreeNode):
    """One job's value at each GPU type and count. Minus infinity rules a choice out."""

    gpus: Int[Array, " sizes"]  # consecutive counts
    values: Float[Array, "types sizes"]
    idle_value: Float[Array, ""] | float


class Choice(PyTreeNode):
    gpus: Int[Array, "*slots"]
    gpu_type: Int[Array, "*slots"]


# Makes a job's offer from its position in the queue and its slot.
OfferFn = Callable[[Int[Array, ""], Int[Array, ""]], Offer]


def sizes_and_speeds(observation: Observation, slot: Array) -> tuple[Array, Array, Array]:
    """Returns one job's GPU counts, a mask of those that it can use, and its speed on each."""
    fewest, most = get_row((observation.request.min_gpus, observation.request.max_gpus), slot)
    gpus = fewest + jnp.arange(observation.scaling.shape[1], dtype=jnp.int32)
    return gpus, gpus <= most, get_row(observation.scaling, slot)


def is_regular(gpus: Int[Array, " sizes"], per_node: int | Array) -> Bool[Array, " sizes"]:
    """Marks the counts that are the job's minimum, a power of two within a node, or whole nodes."""
    regular = jnp.where(gpus < per_node, gpus & (gpus - 1) == 0, gpus % per_node == 0)
    return regular | (gpus == gpus[0])


def work_left(observation: Observation) -> Float[Array, " slots"]:
    """Returns each job's remaining work, in seconds on one GPU."""
    per_gpu = observation.scaling[:, 0] / observation.request.min_gpus
    return jnp.maximum(observation.remaining / per_gpu, 1)


def pools(observation: Observation) -> tuple[Int[Array, " types"], Float[Array, " types"]]:
    """Returns each GPU type's count, and its price: its mean relative speed over present jobs."""
    cluster = observation.cluster
    gpus = cluster.has_gpu.sum(axis=1, dtype=jnp.int32)
    relative = observation.gpu_speed / observation.gpu_speed.max(axis=1, keepdims=True)
    prices = jnp.stack([stable_mean(speeds, observation.present) for speeds in relative.T])
    return segment_reduce("add", gpus, cluster.gpu_type, len(cluster.gpu_types)), prices


def choose(
    queue: Queue,
    offer_fn: OfferFn,
    free: Int[Array, " types"],
    prices: Float[Array, " types"] | None = None,
    held: Int[Array, " slots"] | None = None,
) -> Choice:
    """Chooses each job's GPU count and type greedily, by value per GPU.

    Jobs start with no GPUs. With one type they may start from `held`, which `free` must exclude.
    """
    kinds = jnp.arange(len(free), dtype=jnp.int32)
    price = jnp.ones(len(free), jnp.float32) if prices is None else prices

    def usage(choice: Choice) -> Array:
        return jnp.where(kinds == choice.gpu_type, choice.gpus, 0)

    def best_move(position: Array, slot: Array, now: Choice, free: Array) -> tuple[Array, Choice]:
        offer = offer_fn(position, slot)
        is_now = (kinds[:, None] == now.gpu_type) & (offer.gpus == now.gpus)
        cell = now.gpu_type * len(offer.gpus) + now.gpus - offer.gpus[0]
        value = jnp.where(now.gpus > 0, get_row(offer.values.ravel(), cell), offer.idle_value)
        cost = price[:, None] * offer.gpus - get_row(price, now.gpu_type) * now.gpus
        fits = (offer.gpus <= (free + usage(now))[:, None]) & ~is_now
        if held is not None:
            fits &= offer.gpus > now.gpus
        # Without the margin, a rounding error could count as a gain and cause an endless cycle.
        better = offer.values > value + 1e-6 * jnp.abs(value)
        rates = jnp.where(fits & better, (offer.values - value) / jnp.maximum(cost, 1e-3), 0)
        rate = greatest(rates)
        first = first_true(rates.ravel() >= rate * (1 - 1e-6))
        kind, column = jnp.divmod(first, len(offer.gpus))
        return jnp.minimum(rate, 1e37), Choice(get_row(offer.gpus, column), kind)

    Carry = tuple[Choice, Choice, Ranking, Array]

    def unseen() -> Ranking:
        return ranking(jnp.full(len(queue.order), jnp.inf), queue.length)

    def move(carry: Carry) -> Carry:
        chosen, planned, rates, free = carry
        position, known_rate = rates.leader
        slot = get_row(queue.order, position)
        now, plan = get_row((chosen, planned), slot)
        left = free + usage(now) - usage(plan)
        # An infinite rate marks a job that is not yet evaluated. A plan may also no longer fit.
        goes = jnp.isfinite(known_rate) & (left >= 0).all()
        switches = goes & (now.gpus > 0) & (now.gpu_type != plan.gpu_type)
        now, free = select(goes, (plan, left), (now, free))
        rate, plan = best_move(position, slot, now, free)
        if len(kinds) > 1:  # the GPUs that a job leaves behind are on offer to all
            rates = lax.cond(switches, unseen, lambda: rates)
        chosen, planned = set_row((chosen, planned), slot, (now, plan))
        return chosen, planned, rates.with_gain(position, rate), free

    def move_all() -> Choice:
        nothing = jnp.zeros_like(queue.order)
        start = Choice(nothing if held is None else held, nothing)
        carry = (start, start, unseen(), free)
        return lax.while_loop(lambda carry: carry[2].leader[1] > 0, move, carry)[0]

    return move_all()
