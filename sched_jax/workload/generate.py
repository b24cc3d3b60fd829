"""Seeded synthetic workloads, in JAX."""

import math

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from ..ops.rows import gather
from ..ops.split import Split
from .jobs import MAX_SECONDS, MIN_SECONDS, Jobs

ARRIVALS = ("poisson", "daily", "bursty")
DURATIONS = ("lognormal", "pareto", "exponential")
_DAY = 86_400.0
_BURST_SPEEDUP = 50.0  # how much closer jobs follow each other inside a burst than on average


def accumulate(gaps: Float[Array, " jobs"]) -> Split:
    """Submit times from the gap before each job; the first job arrives at zero."""

    def add(time: Split, gap: Array) -> tuple[Split, Split]:
        return time.plus(gap), time

    return lax.scan(add, Split.of(0.0), jnp.roll(gaps, -1))[1]


class Generator(struct.PyTreeNode):
    """Draws each job from a table of kinds, then scales its duration by a factor of mean 1."""

    kinds: Jobs
    shares: Float[Array, " kinds"]
    mean_gap: float
    daily_swing: float
    burst_size: float
    sigma: float
    pareto_shape: float
    num_jobs: int = struct.field(pytree_node=False)
    arrivals: str = struct.field(pytree_node=False)
    durations: str | None = struct.field(pytree_node=False)  # None: those of the kinds

    def draw(self, key: PRNGKeyArray, replica: Int[Array, ""]) -> Jobs:
        # One call for all the randomness: each further one costs compile time.
        uniform = jax.random.uniform(key, (4, self.num_jobs), minval=2.0**-24)
        kind = jnp.sum(uniform[0][:, None] > jnp.cumsum(self.shares)[:-1], axis=1)
        jobs = gather(self.kinds, kind)
        duration = jnp.clip(jobs.duration * self._factors(uniform[1]), MIN_SECONDS, MAX_SECONDS)
        target = jobs.request.target / jobs.duration * duration
        return jobs.replace(
            submit=accumulate(self._gaps(uniform[2], uniform[3])),
            duration=duration,
            request=jobs.request.replace(target=target),
        )

    def _factors(self, uniform: Float[Array, " jobs"]) -> Float[Array, " jobs"]:
        if self.durations == "exponential":
            return -jnp.log(uniform)
        if self.durations == "lognormal":
            return jnp.exp(self.sigma * jax.scipy.special.ndtri(uniform) - self.sigma**2 / 2)
        if self.durations == "pareto":
            return (1 - 1 / self.pareto_shape) * uniform ** (-1 / self.pareto_shape)
        return jnp.ones_like(uniform)

    def _gaps(self, uniform: Float[Array, " jobs"], other: Float[Array, " jobs"]) -> Array:
        gaps = -self.mean_gap * jnp.log(uniform)
        if self.arrivals == "bursty":
            inside = 1 / _BURST_SPEEDUP
            between = self.burst_size - (self.burst_size - 1) * inside
            return gaps * jnp.where(other * self.burst_size < 1, between, inside)
        if self.arrivals == "daily":
            return self._warp_by_day(gaps, start=other[0] * _DAY)
        return gaps

    def _warp_by_day(self, gaps: Float[Array, " jobs"], start: Float[Array, ""]) -> Array:
        """Bends steady time so that the rate is `1 + daily_swing * cos(time of day)`."""
        steady = accumulate(gaps)
        angle = (steady.high % _DAY + steady.low + start) * (math.tau / _DAY)

        def newton(_: Array, shift: Array) -> Array:
            error = shift + self.daily_swing * jnp.sin(angle + shift)
            slope = 1 + self.daily_swing * jnp.cos(angle + shift)
            return jnp.clip(shift - error / slope, -self.daily_swing, self.daily_swing)

        shift = lax.fori_loop(0, 16, newton, jnp.zeros_like(angle)) * (_DAY / math.tau)
        return jnp.maximum(gaps + shift - jnp.roll(shift, 1), 0)
