"""Timers for the work that a policy does only now and then. A period of 0 means at every event."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from ..backend.pytree import PyTreeNode
from ..sim.state import INSTANT

Time = Float[Array, ""]


def slack(now: Time) -> Time:
    """Gives how far the clock may be from a time at which it was asked to stop."""
    return 2 * INSTANT + now * 2.0**-22


def last_tick(now: Time, period: float, origin: Time | float = 0.0) -> Time:
    """Gives when a timer last went off, if it did so at `origin`."""
    ticks = jnp.floor((now - origin + slack(now)) / period)
    return jnp.where(period > 0, origin + ticks * period, now)


def next_tick(now: Time, period: float, origin: Time | float = 0.0) -> Time:
    return jnp.where(period > 0, last_tick(now, period, origin) + period, jnp.inf)


class Timer(PyTreeNode):
    """A timer whose phase nobody knows. It first goes off when there is first work for it."""

    first: Time  # negative until then
    last: Time
    next: Time  # infinity while there is no work

    @staticmethod
    def unset() -> "Timer":
        return Timer(jnp.float32(-1), jnp.float32(-1), jnp.float32(jnp.inf))

    def is_due(self, now: Time, period: float) -> Bool[Array, ""]:
        is_tick = now - last_tick(now, period, self.first) <= slack(now)
        # Quotas may ask again at the same time, and rounds may put a decision off.
        return (self.first < 0) | is_tick | (now == self.last) | (now >= self.next)

    def after(self, now: Time, period: float, has_worked: Array, has_work: Array) -> "Timer":
        first = jnp.where(has_worked & (self.first < 0), now, self.first)
        following = jnp.where(has_work, next_tick(now, period, first), jnp.inf)
        return Timer(first, jnp.where(has_worked, now, self.last), following)
