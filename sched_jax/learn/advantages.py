"""Estimates how much better than expected each step turned out.

Costs are discounted by simulated time. Two baselines reduce the noise: a linear critic of the
state (Duan et al., 2016), and the other episodes on the same jobs at the same simulated time (Mao
et al., 2019), which meet the same arrivals.

A short horizon has little noise, but hides the harm of leaving work for later. So a step is also
credited with the backlog that it clears, at prices fitted to the costs of a far longer time.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ..backend.pytree import PyTreeNode
from .costs import NUM_BACKLOG_FEATURES, NUM_CRITIC_FEATURES
from .experience import Experience, Steps
from .goals import Goal, costly_bytes
from .recipe import Recipe

_RIDGE = 1e-4
_BYTES_UNIT = 1e12  # keeps the sums of the fits well within a float32
# The share of its data that each fit keeps from one iteration to the next.
_CRITIC_MEMORY, _PRICE_MEMORY = 0.9, 0.97


class Fit(PyTreeNode):
    """The normal equations of a least-squares fit to each of the three costs to come."""

    gram: Float[Array, "terms terms"]
    moment: Float[Array, "terms 3"]

    @staticmethod
    def empty(terms: int) -> "Fit":
        return Fit(jnp.zeros((terms, terms), jnp.float32), jnp.zeros((terms, 3), jnp.float32))

    def coefficients(self) -> Float[Array, "terms 3"]:
        scale = lax.rsqrt(jnp.diag(self.gram) + 1e-6)[:, None]
        gram = self.gram * scale * scale.T + _RIDGE * jnp.eye(len(scale))
        return jnp.multiply(scale, jnp.linalg.solve(gram, scale * self.moment))

    def updated(self, terms: Array, targets: Array, is_step: Array, memory: float) -> "Fit":
        terms, targets = (
            jnp.where(is_step[..., None], x, 0).reshape(-1, x.shape[-1]) for x in (terms, targets)
        )
        gram, moment = (_times(terms.T, x) for x in (terms, targets))
        return Fit(memory * self.gram + gram, memory * self.moment + moment)


class Critics(PyTreeNode):
    near: Fit  # of the costs within the horizon, from the allocation
    far: Fit  # of those within the foresight, from the backlog

    @staticmethod
    def empty() -> "Critics":
        return Critics(Fit.empty(3 * NUM_CRITIC_FEATURES), Fit.empty(NUM_BACKLOG_FEATURES + 2))


def _times(rows: Array, matrix: Array) -> Array:
    return jnp.matmul(rows, matrix, precision="highest")


def _near_terms(steps: Steps, horizon: float) -> Float[Array, "*steps terms"]:
    pressure, ahead = steps.features[..., -2:-1], steps.features[..., -1:]
    own = jnp.concatenate([steps.features[..., :-1], jnp.ones_like(ahead)], axis=-1)
    return jnp.concatenate([own, own * pressure, own * ahead / (ahead + horizon)], axis=-1)


def _far_terms(steps: Steps, foresight: float) -> Float[Array, "*steps terms"]:
    arrivals = -jnp.expm1(-steps.features[..., -1:] / foresight)
    return jnp.concatenate([steps.backlog, arrivals, jnp.ones_like(arrivals)], axis=-1)


def excess_costs(
    time: Float[Array, " steps"],
    costs: Float[Array, "steps kinds"],
    values: Float[Array, "steps kinds"],
    horizon: float,
    bootstrap: float,
) -> Float[Array, "steps kinds"]:
    """Gives one episode's generalised advantage estimates, as costs.

    The discount over t seconds is exp(-t / horizon), and GAE's lambda is exp(-t / bootstrap).
    """
    following = jnp.append(time[1:], jnp.inf)
    is_step = jnp.isfinite(following)
    elapsed = jnp.where(is_step, following - time, 0)[:, None]
    discount = jnp.exp(-elapsed / horizon)
    # A cost accrues evenly over its step.
    mean_discount = -jnp.expm1(-(elapsed + 1e-3) / horizon) * horizon / (elapsed + 1e-3)
    errors = mean_discount * costs + discount * jnp.roll(values, -1, axis=0) - values

    def step_back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        excess = step[0] + step[1] * later
        return excess, excess

    steps = (jnp.where(is_step[:, None], errors, 0), discount * jnp.exp(-elapsed / bootstrap))
    return lax.scan(step_back, jnp.zeros_like(costs[0]), steps, reverse=True)[1]


def less_the_others(
    time: Float[Array, "group steps"], values: Float[Array, "group steps"]
) -> Float[Array, "group steps"]:
    """Subtracts from each value the mean of the other episodes' values at the same time."""

    def at_all_times(own_time: Array, own_values: Array) -> Array:
        return own_values[jnp.maximum(jnp.searchsorted(own_time, time, side="right") - 1, 0)]

    is_other = ~jnp.eye(len(time), dtype=bool)[:, :, None]
    others = jnp.where(is_other, jax.vmap(at_all_times)(time, values), 0)
    return values - others.sum(axis=0) / max(len(time) - 1, 1)


def advantages(
    critics: Critics, played: Experience, goal: Goal, recipe: Recipe
) -> tuple[Float[Array, "episodes steps"], Critics]:
    """Gives advantages of unit variance in each group of episodes, and the refitted critics."""
    steps, group, units = played.steps, recipe.group, jnp.float32([1, 1, _BYTES_UNIT])
    is_step = jnp.isfinite(jnp.roll(steps.time, -1, axis=1)).at[:, -1].set(False)
    ended, jobs = played.totals, played.totals.jobs
    sent = costly_bytes(ended.cross_rack_bytes, ended.cross_node_bytes)

    def excess_over(values: Array, costs: Array, horizon: float, bootstrap: float) -> Array:
        in_episodes = jax.vmap(partial(excess_costs, horizon=horizon, bootstrap=bootstrap))
        return in_episodes(steps.time, costs, values)

    def learn(
        fit: Fit, terms: Array, costs: Array, horizon: float, bootstrap: float, memory: float
    ) -> tuple[Array, Fit]:
        values = _times(terms, fit.coefficients())
        values = jnp.where((~is_step & ended.finished[:, None])[..., None], 0, values)
        targets = values + excess_over(values, costs, horizon, bootstrap)
        return values, fit.updated(terms, targets, is_step, memory)

    costs, far = steps.costs / units, critics.far
    if recipe.foresight:
        terms = _far_terms(steps, recipe.foresight)
        _, far = learn(far, terms, costs, recipe.foresight, math.inf, _PRICE_MEMORY)
        prices = jnp.maximum(far.coefficients()[:NUM_BACKLOG_FEATURES], 0)
        costs -= _times(steps.cleared, prices)
    terms, times = _near_terms(steps, recipe.horizon), (recipe.horizon, recipe.bootstrap)
    values, near = learn(critics.near, terms, costs, *times, _CRITIC_MEMORY)
    # An episode that was cut short pays the most that going on could cost: each job that is left
    # waits for ever and loses all its utility, and it sends as much as any episode did. The
    # critics are not fitted to this, since a few such outliers would spoil them.
    waits = jobs * (1 - ended.ended_share) * recipe.horizon
    worst = jnp.stack([waits, played.priority_left, jnp.full_like(sent, sent.max())], axis=1)
    is_cut = ~is_step & ~ended.finished[:, None]
    values = jnp.where(is_cut[..., None], jnp.maximum(values, worst[:, None] / units), values)
    excess = excess_over(values, costs, *times)

    def by_group(array: Array) -> Array:
        return array.reshape(-1, group, *array.shape[1:])

    sums = jnp.stack([jobs * ended.mean_jct, jobs * ended.utility, sent], axis=1) / units
    weights = by_group(goal.weights()) / (by_group(sums).mean(axis=1, keepdims=True) + 1e-3)
    mixed = (by_group(excess) * weights[:, :, None]).sum(axis=-1)
    gains = -jax.vmap(less_the_others)(by_group(steps.time), mixed) * by_group(is_step)
    count = jnp.maximum(by_group(is_step).sum(axis=(1, 2), keepdims=True), 1)
    spread = jnp.sqrt((gains**2).sum(axis=(1, 2), keepdims=True) / count)
    return (gains / (spread + 1e-12)).reshape(is_step.shape), Critics(near, far)
