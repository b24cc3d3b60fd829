"""Lets a policy learn from the jobs that have ended, from what it saw of them."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ..ops.pytree import PyTreeNode
from ..ops.rows import for_each, get_row
from ..sim.interface import Observation

Totals = TypeVar("Totals")


class Ended(PyTreeNode):
    run_time: Float[Array, "*slots"]
    gpu_time: Float[Array, "*slots"]
    user: Int[Array, "*slots"]
    group: Int[Array, "*slots"]


class Running(PyTreeNode):
    """The jobs that a decision left running. One that is gone at the next has ended."""

    time: Float[Array, ""]
    gpus: Int[Array, " slots"]
    jobs: Ended

    @staticmethod
    def of(observation: Observation, gpus: Int[Array, " slots"]) -> "Running":
        request = observation.request
        jobs = Ended(observation.run_time, observation.gpu_time, request.user, request.group)
        return Running(observation.now, gpus, jobs)

    def fold_ended(
        self, observation: Observation, add: Callable[[Ended, Totals], Totals], totals: Totals
    ) -> Totals:
        """Applies `add` to each job that has ended since."""
        seconds = observation.now - self.time
        is_gone: Bool[Array, " slots"] = ~observation.present | observation.is_new

        def add_slot(slot: Array, totals: Any) -> Totals:
            job, gpus = get_row((self.jobs, self.gpus), slot)
            run_time, gpu_time = job.run_time + seconds, job.gpu_time + gpus * seconds
            return add(job.replace(run_time=jnp.maximum(run_time, 1), gpu_time=gpu_time), totals)

        return for_each((self.gpus > 0) & is_gone, add_slot, totals)
