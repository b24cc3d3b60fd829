"""A trace as a source of replicas."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from ..ops.lanes import select
from ..ops.rows import gather
from .generate import accumulate
from .jobs import Jobs


class Replay(struct.PyTreeNode):
    """Replica 0 is the trace; the others are circular block bootstraps of it.

    A block is a run of consecutive jobs with the gaps between them, so a burst stays a burst.
    """

    jobs: Jobs
    gaps: Float[Array, " jobs"]  # before each job; before the first, the mean gap
    block: int | None = struct.field(pytree_node=False)  # None: every replica is the trace

    @property
    def num_jobs(self) -> int:
        return len(self.gaps)

    def draw(self, key: PRNGKeyArray, replica: Int[Array, ""]) -> Jobs:
        if self.block is None:
            return self.jobs
        starts = jax.random.randint(key, (-(-self.num_jobs // self.block), 1), 0, self.num_jobs)
        rows = (starts + jnp.arange(self.block)).ravel()[: self.num_jobs] % self.num_jobs
        resampled = gather(self.jobs, rows).replace(submit=accumulate(gather(self.gaps, rows)))
        return select(replica == 0, self.jobs, resampled)
