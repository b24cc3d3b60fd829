"""The value of the Lagrangian dual at given prices, rounded so that it is never too high."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from .relaxation import ROUNDING, Relaxation

Prices = Float[Array, "periods pools"]  # seconds of JCT for one GPU-second
_MULTIPLIERS = 64


def seconds_in(problem: Relaxation, period: Array) -> Float[Array, " jobs"]:
    """Gives the length of the part of a period that follows each job's release."""
    start = jnp.maximum(problem.edges[period], problem.release)
    return jnp.maximum(problem.edges[period + 1] - start, 0)


def multipliers(
    problem: Relaxation, prices: Prices, spacing: Float[Array, "points jobs"]
) -> Float[Array, "points jobs"]:
    """Spreads multipliers from a job's cost when GPUs are free to its cost at their dearest."""
    ahead = problem.edges[1:, None, None] > problem.release
    dearest = jnp.where(ahead, prices[:, :, None], 0).max(axis=0)
    highest = ((1 + dearest[:, None] * problem.gpus) / problem.rate).min(axis=(0, 1))
    lowest = 1 / problem.rate.max(axis=(0, 1))
    return lowest * jnp.exp(spacing * jnp.log(1.001 * highest / lowest))


def least_costs(problem: Relaxation, prices: Prices) -> Float[Array, " jobs"]:
    """Bounds from below each job's time from release to end, plus what it pays for GPUs.

    Let a whole job be worth some multiplier. A plan that ends at `t` then costs at least
    `t + worth * work - surplus`, where the surplus adds up, until `t`, the most by which a second's
    work can be worth more than it costs. That is a line in `t` within each period.
    """
    spacing = jnp.linspace(jnp.zeros_like(problem.work), 1, _MULTIPLIERS)
    worth = multipliers(problem, prices, spacing)
    error = ROUNDING * (len(prices) + 16)  # of a sum with a term for each period

    def cost_at(edge: Array, surplus: Array) -> Array:
        elapsed = jnp.maximum(problem.edges[edge] - problem.release, 0)
        return (elapsed + worth * problem.work) * (1 - error) - surplus * (1 + error)

    def try_choice(gain: Array, choice: tuple[Array, ...]) -> tuple[Array, None]:
        rate, pay = choice
        return jnp.maximum(gain, worth * rate - pay), None

    def next_period(period: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        surplus, least = carry
        seconds, pays = seconds_in(problem, period), prices[period, :, None, None] * problem.gpus
        choices = tuple(table.reshape(-1, len(least)) for table in (problem.rate, pays))
        gain, _ = lax.scan(try_choice, jnp.zeros_like(worth), choices, unroll=8)
        after = surplus + seconds * gain
        cost = _highest_minimum(cost_at(period, surplus), cost_at(period + 1, after))
        return after, jnp.where(seconds > 0, jnp.minimum(least, cost), least)

    start = (jnp.zeros_like(worth), jnp.full_like(problem.work, jnp.inf))
    surplus, least = lax.fori_loop(0, len(prices), next_period, start)
    # After the last period GPUs are free, and the line of the lowest multiplier is level.
    return jnp.minimum(least, cost_at(jnp.array(len(prices)), surplus)[0])


def _highest_minimum(
    start: Float[Array, "points jobs"], end: Float[Array, "points jobs"]
) -> Float[Array, " jobs"]:
    """Bounds from below a function that lies above all these lines, and so above their mixtures."""
    rise = end - start
    crosses = (rise[:-1] > 0) & (rise[1:] < 0)
    share = jnp.where(crosses, rise[:-1] / jnp.where(crosses, rise[:-1] - rise[1:], 1), 0)
    mixed = [(1 - share) * side[:-1] + share * side[1:] for side in (start, end)]
    return jnp.maximum(jnp.minimum(*mixed).max(axis=0), jnp.minimum(start, end).max(axis=0))


def dual_value(problem: Relaxation, prices: np.ndarray, costs: np.ndarray) -> float:
    """Gives the jobs' costs less the price of the whole cluster, for each job, in float64."""
    lengths = np.diff(np.asarray(problem.edges, np.float64))
    rent = lengths @ prices.astype(np.float64) @ np.asarray(problem.capacity, np.float64)
    return float((costs.sum(dtype=np.float64) - rent) / len(costs))
