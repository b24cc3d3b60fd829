"""Seeded synthetic workloads, in JAX."""

import math

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from ..backend.pytree import PyTreeNode
from ..backend.rows import gather
from ..backend.split import Split
from .curves import draw_curve, mean_epochs
from .jobs import MAX_SECONDS, MIN_SECONDS, TARGET_PER_DURATION, Jobs
from .pacing import Pacing, seconds_at_load
from .recurring import OTHERWISE_SIGMA, RERUN_SHARE
from .terms import JobTerms

ARRIVALS = ("poisson", "daily", "bursty")
DURATIONS = ("lognormal", "pareto", "exponential")
_SLACK = (1.5, 4.0)  # the range of a target, as a multiple of the expected duration
_PRIORITY_QUANTILES = (0.6, 0.9)  # the boundaries between priorities 1, 2 and 4
_DAY = 86_400.0
_BURST_SPEEDUP = 50.0  # how much closer jobs follow each other inside a burst than on average


def accumulate(gaps: Float[Array, " jobs"]) -> Split:
    """Turns the gap before each job into submit times. The first job arrives at zero."""

    def add(time: Split, gap: Array) -> tuple[Split, Split]:
        return time.plus(gap), time

    return lax.scan(add, Split.of(0.0), jnp.roll(gaps, -1))[1]


def _pick(shares: Float[Array, " kinds"], uniform: Float[Array, " jobs"]) -> Int[Array, " jobs"]:
    method = "compare_all" if len(shares) < 256 else "scan"
    return jnp.searchsorted(jnp.cumsum(shares)[:-1], uniform, method=method)


class Generator(PyTreeNode):
    """Draws each job from a table of kinds, then scales its duration by a factor of mean 1."""

    kinds: Jobs
    shares: Float[Array, " kinds"]
    mean_gap: float
    daily_swing: float
    burst_size: float
    sigma: float
    pareto_shape: float
    pacing: Pacing
    num_jobs: int = struct.field(pytree_node=False)
    arrivals: str = struct.field(pytree_node=False)
    durations: str | None = struct.field(pytree_node=False)  # None keeps the kinds' durations
    converge: bool = struct.field(pytree_node=False, default=False)  # jobs have loss curves
    deadlines: bool = struct.field(pytree_node=False, default=False)  # and priorities and targets
    shift: tuple[Float[Array, " kinds"], float] | None = None  # later shares, and from what time
    terms: JobTerms = JobTerms()

    def draw(self, key: PRNGKeyArray, replica: Int[Array, ""]) -> Jobs:
        # One call for all the randomness: each further one costs compile time.
        uniform = jax.random.uniform(key, (8, self.num_jobs), minval=2.0**-24)
        submit = accumulate(self._gaps(uniform[2], uniform[3]))
        kind = _pick(self.shares, uniform[0])
        if self.shift is not None:
            kind = jnp.where(submit.high < self.shift[1], kind, _pick(self.shift[0], uniform[0]))
        jobs = gather(self.kinds, kind)
        expected = duration = jobs.duration * self._factors(uniform[1], uniform[4])
        if self.converge:
            curve, epoch = draw_curve(uniform[4], uniform[5]), expected / mean_epochs()
            jobs, duration = jobs.replace(curve=curve, epoch=epoch), epoch * curve.epochs
        duration = jnp.clip(duration, MIN_SECONDS, MAX_SECONDS)
        request = jobs.request.replace(target=TARGET_PER_DURATION * duration)
        if self.deadlines:
            # An owner sets the target from the expected duration, not knowing the true one.
            slack = _SLACK[0] + (_SLACK[1] - _SLACK[0]) * uniform[6]
            priority = 2.0 ** sum(uniform[7] > share for share in _PRIORITY_QUANTILES)
            request = request.replace(target=slack * expected, priority=jnp.float32(priority))
        return jobs.replace(
            submit=submit,
            duration=duration,
            request=self.terms.drawn(request, duration, key),
            has_target=jnp.full(self.num_jobs, self.deadlines),
        )

    def paced(self, kinds: Jobs, load: Split, num_gpus: int | Array) -> "Generator":
        """Gives the generator of these kinds whose arrivals offer this load."""
        gap = seconds_at_load(kinds, load, num_gpus, self.pacing.shares).high
        return self.replace(kinds=kinds, mean_gap=gap, pacing=self.pacing.replace(load=load))

    def _factors(self, uniform: Float[Array, " jobs"], other: Float[Array, " jobs"]) -> Array:
        if self.durations == "recurring":
            spread = self.replace(durations="lognormal", sigma=OTHERWISE_SIGMA)
            return jnp.where(other < RERUN_SHARE, 1, spread._factors(uniform, other))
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
        """Rescales the gaps so that the arrival rate is `1 + daily_swing * cos(time of day)`."""
        steady = accumulate(gaps)
        angle = (steady.high % _DAY + steady.low + start) * (math.tau / _DAY)

        def newton(_: Array, shift: Array) -> Array:
            error = shift + self.daily_swing * jnp.sin(angle + shift)
            slope = 1 + self.daily_swing * jnp.cos(angle + shift)
            return jnp.clip(shift - error / slope, -self.daily_swing, self.daily_swing)

        shift = lax.fori_loop(0, 16, newton, jnp.zeros_like(angle)) * (_DAY / math.tau)
        return jnp.maximum(gaps + shift - jnp.roll(shift, 1), 0)
