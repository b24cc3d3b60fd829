"""Lets a user's own formula for the time of a training step replace the built-in one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from ..backend.pytree import PyTreeNode
from ..errors import InputError
from .profile import Profile, Step


class PlacedJob(PyTreeNode):
    """Jobs of some size on some nodes. Each number is an array, and all of them broadcast."""

    profile: Profile
    model: Int[Array, "*#jobs"]  # an index into `models`
    batch_size: Float[Array, "*#jobs"]  # over all of its GPUs
    gpus: Int[Array, "*#jobs"]
    nodes: Int[Array, "*#jobs"]
    gpu_speed: Float[Array, "*#jobs"]  # of compute on its slowest GPU, against the profile's
    models: tuple[str, ...] = struct.field(pytree_node=False)

    def _ring_step(self) -> Step:
        return Profile.step(self.profile, self.batch_size, self.gpus, self.nodes, self.gpu_speed)


class StepTimeModel(PyTreeNode):
    """The base class of your own formula for how long one training step of a job takes.

    Pass an instance as `make_scenario(workload={"step_time": model})`. It then sets the speed of
    every data-parallel job under each placement, the speeds at other sizes that policies are shown,
    and the durations that follow from a model's profile. Its fields are traced single numbers.
    Both methods work on arrays of jobs, element by element. By default they describe a ring.
    """

    def step_bytes(self, job: PlacedJob) -> ArrayLike:
        """Gives the traffic of a step, from which contention follows.

        Args:
            job: Its `gpus`, `nodes`, `batch_size`, `gpu_speed` and fitted `profile`, and its
                `model` as an index into the names in `models`.

        Returns:
            The bytes that one step sends over each link that the job crosses.
        """
        return job._ring_step().edge_bytes

    def step_seconds(self, job: PlacedJob, bandwidth: Float[Array, "*#jobs"]) -> ArrayLike:
        """Gives the time of a step.

        Args:
            job: The job, as for `step_bytes`.
            bandwidth: The bytes a second that the job gets on its narrowest link.

        Returns:
            The seconds, which must be finite and above 0.
        """
        sent = jnp.asarray(self.step_bytes(job))
        return job._ring_step().replace(edge_bytes=sent).seconds(bandwidth)


class _OwnStep(PyTreeNode):
    formula: StepTimeModel
    job: PlacedJob

    @property
    def edge_bytes(self) -> Float[Array, "*jobs"]:
        return self._by_job(self.formula.step_bytes(self.job))

    def seconds(self, bandwidth: Float[Array, "*#jobs"]) -> Float[Array, "*#jobs"]:
        return self._by_job(self.formula.step_seconds(self.job, bandwidth))

    def _by_job(self, value: ArrayLike) -> Float[Array, "*jobs"]:
        shape = jnp.broadcast_shapes(self.job.gpus.shape, self.job.batch_size.shape)
        return jnp.broadcast_to(jnp.asarray(value, jnp.float32), shape)


class OwnProfile(Profile):
    """Profiles that carry a copy of the formula's fields each, so that they follow every job."""

    formula: StepTimeModel
    model: Int[Array, "*jobs"]
    models: tuple[str, ...] = struct.field(pytree_node=False)

    @staticmethod
    def of(profiles: Profile, formula: StepTimeModel, models: tuple[str, ...]) -> "OwnProfile":
        def for_each_model(value: ArrayLike) -> np.ndarray:
            if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
                raise InputError(f"workload.step_time's fields must be numbers, not {value!r}")
            return np.full(len(models), value)

        fields = {key.name: getattr(profiles, key.name) for key in dataclasses.fields(Profile)}
        with jax.enable_x64(False):
            own = jax.device_put((jax.tree.map(for_each_model, formula), np.arange(len(models))))
        return OwnProfile(**fields, formula=own[0], model=own[1], models=models)

    def step(self, batch: Array, gpus: Array, nodes: Array, gpu_speed: Array) -> _OwnStep:  # type: ignore[override]
        gpus, nodes = jnp.maximum(gpus, 1), jnp.maximum(nodes, 1)
        job = PlacedJob(self, self.model, batch, gpus, nodes, gpu_speed, self.models)
        return _OwnStep(self.formula, job)
