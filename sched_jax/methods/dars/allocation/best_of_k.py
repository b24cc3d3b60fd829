"""Scores whole allocations by their forecast speeds, to keep the best of several samples."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ....backend.rows import stable_mean
from ....backend.segments import segment_reduce
from ....placement.forecast import forecast
from ....sim.interface import Observation
from .sizes import NOMINAL_PAUSE

_HORIZON = 600.0  # seconds for which an allocation is expected to last, at most


def merit(observation: Observation, gpu_job: Int[Array, "nodes bays"]) -> Float[Array, ""]:
    """Gives the jobs' mean share of their best speed, less the time that they would pause."""
    holders, slots = gpu_job.ravel(), observation.num_slots
    gpus = segment_reduce("add", jnp.ones_like(holders), holders, slots)
    is_new = jnp.ravel(gpu_job != observation.gpu_job).astype(jnp.int32)
    pauses = (segment_reduce("max", is_new, holders, slots) > 0) | (gpus != observation.gpus)
    seconds = forecast(observation, gpu_job, gpus).seconds
    lasts = jnp.clip(observation.remaining * seconds, 1, _HORIZON)
    share = lasts / (lasts + NOMINAL_PAUSE * pauses) / (seconds * observation.scaling.max(axis=1))
    return stable_mean(jnp.where(gpus > 0, share, 0), observation.present)
