"""Loss curves. A job ends when its noiseless loss falls by less than a threshold per epoch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Real

from ..backend.pytree import PyTreeNode

THRESHOLD = 0.004  # of the initial loss
NOISE = 0.005  # standard deviation of each epoch's reported loss
MAX_EPOCHS = 64  # no drawn curve takes longer


class Curve(PyTreeNode):
    """A loss curve, `floor + drop / (1 + rate * epoch)`: Optimus's `1 / (b0 k + b1) + b2`."""

    floor: Float[Array, "*jobs"]
    drop: Float[Array, "*jobs"]
    rate: Float[Array, "*jobs"]

    def loss(self, epoch: Real[Array, "*#jobs"]) -> Float[Array, "*#jobs"]:
        return self.floor + self.drop / (1 + self.rate * epoch)

    @property
    def epochs(self) -> Float[Array, "*jobs"]:
        """The number of epochs until convergence."""
        return (jnp.sqrt(self.drop * self.rate / THRESHOLD) - 1) / self.rate


def draw_curve(first: Float[Array, "*#jobs"], second: Float[Array, "*#jobs"]) -> Curve:
    """Makes a random loss curve from two uniform random numbers."""
    floor = 0.1 + 0.4 * first
    return Curve(floor, 1 - floor, 0.04 * 75**second)


@functools.cache
def mean_epochs() -> float:
    grid = (np.arange(200, dtype=np.float32) + 0.5) / 200
    with jax.ensure_compile_time_eval():
        return float(jax.jit(lambda u: draw_curve(u[:, None], u).epochs.mean())(grid))
