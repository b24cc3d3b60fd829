"""A workload that replays a trace, or resamples it for each replica."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from ..backend.lanes import select
from ..backend.pytree import PyTreeNode
from ..backend.rows import gather, get_row
from ..backend.split import Split
from .generate import accumulate
from .jobs import Jobs
from .pacing import Pacing, product, quotient, stretch


class Replay(PyTreeNode):
    """Draws jobs from a trace. Replica 0 is the trace, and the rest are circular block bootstraps.

    A block is a run of consecutive jobs with the gaps between them, so a burst stays a burst.
    """

    jobs: Jobs
    gaps: Float[Array, " jobs"]  # before each job; before the first, the mean gap
    pacing: Pacing
    has_span: bool = struct.field(pytree_node=False)  # False if all jobs arrive at once
    block: int | None = struct.field(pytree_node=False)  # None: every replica is the trace
    # If given, every replica is a run of so many consecutive jobs, as an episode of training is.
    excerpt: int | None = struct.field(pytree_node=False, default=None)

    @property
    def num_jobs(self) -> int:
        return self.excerpt or len(self.gaps)

    def draw(self, key: PRNGKeyArray, replica: Int[Array, ""]) -> Jobs:
        if self.excerpt is not None:
            first = jax.random.randint(key, (), 0, len(self.gaps) - self.excerpt + 1)
            return self._rows(first + jnp.arange(self.excerpt))
        if self.block is None:
            return self.jobs
        starts = jax.random.randint(key, (-(-self.num_jobs // self.block), 1), 0, self.num_jobs)
        rows = (starts + jnp.arange(self.block)).ravel()[: self.num_jobs] % self.num_jobs
        return select(replica == 0, self.jobs, self._rows(rows))

    def _rows(self, rows: Int[Array, " rows"]) -> Jobs:
        return gather(self.jobs, rows).replace(submit=accumulate(gather(self.gaps, rows)))

    def paced(self, jobs: Jobs, load: Split, num_gpus: int | Array) -> "Replay":
        """Gives the replay of these jobs, with their submit times scaled to offer this load."""
        submit = product(jobs.submit, stretch(jobs, load, num_gpus))
        before = jax.tree.map(lambda part: jnp.roll(part, 1), submit)
        mean = quotient(get_row(before, jnp.int32(0)), Split.of(max(len(self.gaps) - 1, 1)))
        gaps = submit.plus(-before.high).plus(-before.low).high.at[0].set(mean.high)
        return self.replace(
            jobs=jobs.replace(submit=submit),
            gaps=jnp.where(jnp.isnan(load.high), self.gaps, jnp.maximum(gaps, 0)),
            pacing=self.pacing.replace(load=load),
        )
