"""Works out a workload's durations and arrivals again, in JAX, for another load or network.

The host does the same in float64 when it builds a scenario. Here the arithmetic is in two-part
floats, so that both round to the same float32 numbers.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from ..backend.pytree import PyTreeNode
from ..backend.split import Split
from .jobs import TARGET_PER_DURATION, Jobs


class Pacing(PyTreeNode):
    """What the durations and arrivals in a table of jobs were computed from."""

    load: Split  # NaN if the jobs keep their own submit times
    timed_by_model: Bool[Array, " rows"]  # whether a duration comes from the model's profile
    shares: Split | None = None  # of each row, among generated jobs
    iterations: Split | None = None  # of each row, if the jobs are pipelines


def with_durations(jobs: Jobs, duration: Float[Array, " jobs"]) -> Jobs:
    """Gives the jobs other durations, and moves the targets that follow from those."""
    target = jnp.where(jobs.has_target, jobs.request.target, TARGET_PER_DURATION * duration)
    return jobs.replace(duration=duration, request=jobs.request.replace(target=target))


def exact(value: float | Float[np.ndarray, "*shape"]) -> Split:
    return Split.from_float64(np.asarray(value, np.float64))


def seconds_at_load(
    jobs: Jobs, load: Split, num_gpus: int | Array, shares: Split | None = None
) -> Split:
    """Gives the time over which these jobs must arrive to offer the cluster this load."""
    work = product(Split.of(jobs.duration), Split.of(jobs.request.in_gpus(jobs.request.gpus)))
    work = work if shares is None else product(work, shares)
    return quotient(_total(work), product(load, Split.of(num_gpus)))


def stretch(jobs: Jobs, load: Split, num_gpus: int | Array) -> Split:
    """Gives the factor on submit times that makes the load this one; 1 if the load is NaN."""
    span = Split(jobs.submit.high[-1], jobs.submit.low[-1])
    factor, keeps = quotient(seconds_at_load(jobs, load, num_gpus), span), jnp.isnan(load.high)
    return Split(jnp.where(keeps, 1, factor.high), jnp.where(keeps, 0, factor.low))


def product(a: Split, b: Split) -> Split:
    """Multiplies by Dekker's method: the products of halves of 12 bits each are exact."""

    def halves(x: Array) -> tuple[Array, Array]:
        bits = lax.bitcast_convert_type(x, jnp.uint32) & np.uint32(0xFFFFF000)
        upper = lax.bitcast_convert_type(bits, jnp.float32)
        return upper, x - upper

    (a1, a2), (b1, b2) = halves(a.high), halves(b.high)
    whole = Split.of(a1 * b1).plus(a1 * b2).plus(a2 * b1).plus(a2 * b2)
    return whole.plus(a.high * b.low + a.low * b.high)


def quotient(a: Split, b: Split) -> Split:
    rough = Split.of(a.high / b.high)
    return rough.plus(a.since(product(rough, b)) / b.high)


def _total(values: Split) -> Split:
    zero = Split(np.float32(0), np.float32(0))  # type: ignore[arg-type]
    total: Split = lax.reduce(values, zero, lambda a, b: a.plus(b.high).plus(b.low), (0,))
    return total
