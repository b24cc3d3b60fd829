"""Searches for prices that make the bound high. No error here can make the bound untrue."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from .dual import Prices, multipliers, seconds_in
from .relaxation import Relaxation

_STEPS = 200
_AVERAGED = 60  # the last so many steps give the result
_FIRST_RATE, _LAST_RATE = 0.5, 0.02
_MOST_EXCESS = 2.0  # of demand over supply, that a step heeds
_OFFSET = 0.01  # added to a price before its logarithm is taken, so that it can reach 0
_NEIGHBOURS = 7  # on each side, whose excess demand moves a period's price too
_SIZES = 6  # that a job chooses from during the search
_PLANS = 8  # that a job tries at each step
_GOLDEN = 0.618034  # its multiples fill the unit interval evenly


def _with_few_sizes(problem: Relaxation) -> Relaxation:
    """Keeps the sizes that, taken together, come closest to each job's best at any price."""
    if len(problem.gpus) <= _SIZES:
        return problem
    prices = jnp.geomspace(1e-2, 1e2, 24)[:, None, None] / problem.gpus.max(axis=0) ** 0.5
    cost = jnp.log((1 + prices * problem.gpus) / problem.rate.max(axis=0))

    def add_size(least: Array, _: None) -> tuple[Array, Array]:
        size = jnp.minimum(least, cost).sum(axis=0).argmin(axis=0)
        return jnp.minimum(least, jnp.take_along_axis(cost, size[None, None], axis=1)), size

    fastest = problem.rate.max(axis=0).argmax(axis=0)[None]
    first = jnp.take_along_axis(cost, fastest[None], axis=1)
    sizes = jnp.concatenate([fastest, lax.scan(add_size, first, length=_SIZES - 1)[1]])
    return problem.replace(
        gpus=jnp.take_along_axis(problem.gpus, sizes, axis=0),
        rate=jnp.take_along_axis(problem.rate, sizes[None], axis=1),
    )


def _follow_plans(
    problem: Relaxation, prices: Prices, worth: Float[Array, "*plans jobs"]
) -> tuple[Float[Array, "*plans jobs"], Float[Array, "periods pools"]]:
    """Runs each job to its end, at the size whose work is worth the most above its price.

    Returns each plan's cost, and the GPU-seconds that all the plans take.
    """
    Carry = tuple[Array, Array]

    def next_period(carry: Carry, period: Array) -> tuple[Carry, Array]:
        left, cost = carry
        best = speed = size = pool = jnp.zeros_like(worth)
        for index, (price, rates) in enumerate(zip(prices[period], problem.rate, strict=True)):
            for gpus, rate in zip(problem.gpus, rates, strict=True):
                gain = worth * rate - price * gpus
                choices = ((rate, speed), (gpus, size), (index, pool))
                speed, size, pool = (jnp.where(gain > best, new, old) for new, old in choices)
                best = jnp.maximum(best, gain)
        seconds = jnp.minimum(seconds_in(problem, period), left / jnp.maximum(speed, 1e-30))
        left -= seconds * speed
        taken = [jnp.sum(seconds * size * (pool == index)) for index in range(len(problem.rate))]
        cost += seconds * (1 + worth * speed - best)
        return (jnp.where(left < 1e-6, 0, left), cost), jnp.stack(taken)

    start = (jnp.broadcast_to(problem.work, worth.shape), jnp.zeros_like(worth))
    (left, cost), demand = lax.scan(next_period, start, jnp.arange(len(prices)))
    return cost + left / problem.rate.max(axis=(0, 1)), demand


def _with_neighbours(values: Float[Array, "periods pools"]) -> Float[Array, "periods pools"]:
    padded = jnp.pad(values, ((_NEIGHBOURS, _NEIGHBOURS), (0, 0)))
    weights = np.hanning(2 * _NEIGHBOURS + 3)[1:-1].tolist()
    parts = (weight * padded[at : at + len(values)] for at, weight in enumerate(weights))
    return sum(parts, jnp.zeros_like(values))


def find_prices(problem: Relaxation) -> Prices:
    """Raises the prices where the jobs' cheapest plans take more GPUs than there are."""
    problem = _with_few_sizes(problem)
    supply = jnp.diff(problem.edges)[:, None] * problem.capacity
    Carry = tuple[Array, Array, Array, Array]

    def ascend(step: Array, carry: Carry) -> Carry:
        level, momentum, worth, total = carry
        prices = jnp.maximum(jnp.exp(level) - _OFFSET, 0) / problem.capacity.sum()
        # Each job tries its last plan, the one that ends soonest, and some new ones.
        shift = (step + jnp.arange(len(worth))) * _GOLDEN % 1
        spacing = jnp.minimum((jnp.arange(_PLANS - 1)[:, None] + shift) / (_PLANS - 2), 1)
        tried = jnp.concatenate([worth[None], multipliers(problem, prices, spacing)])
        cheapest = _follow_plans(problem, prices, tried)[0].argmin(axis=0)
        worth = jnp.take_along_axis(tried, cheapest[None], axis=0)[0]

        over = _follow_plans(problem, prices, worth)[1] - supply
        near = _with_neighbours(over) / jnp.maximum(_with_neighbours(supply), 1e-9)
        excess = jnp.minimum((over / jnp.maximum(supply, 1e-9) + near) / 2, _MOST_EXCESS)
        momentum = (momentum + excess) / 2
        rate = _FIRST_RATE * (_LAST_RATE / _FIRST_RATE) ** (step / _STEPS)
        level = jnp.maximum(level + rate * momentum, np.log(_OFFSET))
        return level, momentum, worth, total + prices * (step >= _STEPS - _AVERAGED)

    zero = jnp.zeros_like(supply)
    start = (zero, zero, 1 / problem.rate.max(axis=(0, 1)), zero)
    total: Array = lax.fori_loop(0, _STEPS, ascend, start)[-1]
    return total / _AVERAGED
