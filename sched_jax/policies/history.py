"""Lets a policy learn from the jobs that have ended, from what it saw of them."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ..backend.pytree import PyTreeNode
from ..backend.rows import for_each, get_row
from ..sim.interface import Observation

Totals = TypeVar("Totals")


class Job(PyTreeNode):
    run_time: Float[Array, "*slots"]
    gpu_time: Float[Array, "*slots"]
    gpus: Int[Array, "*slots"]  # requested
    user: Int[Array, "*slots"]
    group: Int[Array, "*slots"]


class Glance(PyTreeNode):
    """The jobs as a decision saw them. It omits what was decided, which quotas may overrule."""

    time: Float[Array, ""]
    present: Bool[Array, " slots"]
    jobs: Job

    @staticmethod
    def of(seen: Observation) -> "Glance":
        request = seen.request
        jobs = Job(seen.run_time, seen.gpu_time, request.gpus, request.user, request.group)
        return Glance(seen.now, seen.present, jobs)

    def have_run(self, seen: Observation) -> Bool[Array, " slots"]:
        """Marks the jobs that have held GPUs since."""
        return self.present & (seen.is_new | (seen.run_time > self.jobs.run_time))

    def fold_ended(
        self, seen: Observation, add: Callable[[Job, Totals], Totals], totals: Totals
    ) -> Totals:
        """Applies `add` to each job that has ended since."""
        seconds = seen.now - self.time

        def add_slot(slot: Array, totals: Any) -> Totals:
            job = get_row(self.jobs, slot)
            run_time = jnp.maximum(job.run_time + seconds, seen.time_scale)
            gpu_time = job.gpu_time + job.gpus * seconds
            return add(job.replace(run_time=run_time, gpu_time=gpu_time), totals)

        return for_each(self.have_run(seen) & (~seen.present | seen.is_new), add_slot, totals)
