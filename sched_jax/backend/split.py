"""Times held as the sum of two float32 numbers.

One float32 loses whole seconds within a year, and TPUs have no float64. Two resolve
microseconds over decades, and do not drift when small steps are added to a large total.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from .pytree import PyTreeNode


class Split(PyTreeNode):
    """The number `high + low`; `high` alone is its nearest float32."""

    high: Float[Array, "*shape"]
    low: Float[Array, "*shape"]

    @staticmethod
    def of(value: ArrayLike) -> "Split":
        high = jnp.asarray(value, jnp.float32)
        return Split(high, jnp.zeros_like(high))

    @staticmethod
    def from_float64(value: Float[np.ndarray, "*shape"]) -> "Split":
        high = value.astype(np.float32)
        return Split(*jax.device_put((high, (value - high).astype(np.float32))))

    def to_float64(self) -> Float[np.ndarray, "*shape"]:
        return np.asarray(self.high, np.float64) + np.asarray(self.low, np.float64)

    def plus(self, step: Float[Array, "*#shape"]) -> "Split":
        """Knuth's two-sum: the rounding error of the addition moves into `low`."""
        total = self.high + step
        taken = total - self.high
        low = (self.high - (total - taken)) + (step - taken) + self.low
        high = total + low
        return Split(high, low - (high - total))

    def since(self, earlier: "Split") -> Float[Array, "*shape"]:
        return (self.high - earlier.high) + (self.low - earlier.low)
