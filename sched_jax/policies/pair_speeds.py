"""What a policy learns of the speeds of pairs, from the speeds that it is shown."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ..backend.lanes import when
from ..backend.pytree import PyTreeNode
from ..backend.rows import gather, get_row, stable_mean, update_rows
from ..backend.segments import segment_reduce
from ..sim.interface import IDLE, Observation
from ..sim.pairs import holders

_REMEMBERED = 4  # measurements of a pair, after which the older ones fade
_PRIOR = 0.5  # of both factors, so that two unknown models are hoped to lose a quarter each
_PRIOR_WEIGHT = 0.1
_UNITS = 2.0**14  # sums are in fixed point, so that their order cannot matter


def types_held(seen: Observation) -> Int[Array, " slots"]:
    """Gives the type of each job's GPUs, whether it is their first holder or their second."""
    assert seen.pairs is not None
    places = holders(seen.gpu_job, seen.pairs.gpu_partner)
    kind = jnp.repeat(seen.cluster.gpu_type, places.shape[1])
    return segment_reduce("max", kind, places.ravel(), seen.num_slots)


class PairSpeeds(PyTreeNode):
    """Each model's speed beside each other, over its speed alone, by GPU type.

    For a pair that has not been seen, the loss of speed is taken to be one model's `sensitivity`
    times the other's `pressure`. That completes the matrix with one of rank 1.
    """

    mean: Float[Array, " cells"]  # of the measurements, by type, model and partner's model
    count: Int[Array, " cells"]
    sensitivity: Float[Array, "types models"]
    pressure: Float[Array, "types models"]
    alone: Float[Array, " slots"]  # a job's last speed without a partner, or 0
    measured_with: Int[Array, " slots"]  # the arrival rank of its partner, once that is measured

    @staticmethod
    def empty(seen: Observation, *, completes: bool) -> "PairSpeeds":
        """Knows nothing yet. Unless it `completes` the matrix, an unseen pair loses no speed."""
        assert seen.pairs is not None
        fits = seen.pairs.fits
        factor = jnp.full(fits.shape[:2], _PRIOR * completes, jnp.float32)
        cells = (jnp.zeros(fits.size, jnp.float32), jnp.zeros(fits.size, jnp.int32))
        by_slot = (jnp.zeros_like(seen.age), jnp.full_like(seen.gpus, IDLE))
        return PairSpeeds(*cells, factor, factor, *by_slot)

    def _cell(self, kind: Array, model: Array, other: Array) -> Array:
        models = self.pressure.shape[1]
        return (kind * models + model) * models + other

    def is_known(self, kind: Array, model: Array, other: Array) -> Bool[Array, "..."]:
        return gather(self.count, self._cell(kind, model, other)) > 0

    def speed(self, kind: Array, model: Array, other: Array) -> Float[Array, "..."]:
        """Estimates the speed of one model beside another, on a type of GPU. They broadcast."""
        row = kind * self.pressure.shape[1]
        loss = gather(self.sensitivity.ravel(), row + model)
        loss *= gather(self.pressure.ravel(), row + other)
        mean = gather(self.mean, self._cell(kind, model, other))
        return jnp.where(self.is_known(kind, model, other), mean, jnp.maximum(1 - loss, 0))

    def updated(
        self, seen: Observation, kind: Int[Array, " slots"], *, completes: bool
    ) -> "PairSpeeds":
        """Measures each pair once, when both jobs have resumed. `kind` is `types_held`."""
        assert seen.pairs is not None
        partner, model = seen.pairs.partner, seen.request.model
        trains = seen.present & (seen.gpus > 0) & (seen.pause_left == 0) & (seen.speed > 0)
        on_type = gather(
            seen.gpu_speed.ravel(), jnp.arange(seen.num_slots) * len(self.pressure) + kind
        )
        speed = seen.speed * seen.gpu_speed.max(axis=1) / on_type
        alone = jnp.where(trains & (partner < 0), speed, self.alone * ~seen.is_new)
        mate = jnp.where(partner >= 0, gather(seen.arrival_rank, partner), IDLE)
        is_measured = (mate == self.measured_with) & ~seen.is_new
        is_due = (partner >= 0) & trains & gather(trains, partner) & ~is_measured
        max_gpus = seen.pairs.max_gpus

        def measured() -> PairSpeeds:
            # Neighbours on a node slow jobs too. One that was never alone is taken to be typical.
            is_like = seen.present & (alone > 0) & (seen.request.gpus <= max_gpus)
            typical = jnp.where(is_like.any(), stable_mean(alone, is_like), 1)
            ratio = jnp.minimum(speed / jnp.where(alone > 0, alone, typical), 1)
            cells = self._cell(kind, model, gather(model, partner))

            def add(slot: Array, table: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
                cell, value = get_row((cells, ratio), slot)
                mean, count = get_row(table, cell)
                count = jnp.minimum(count + 1, _REMEMBERED)
                return cell, (_in_units(mean + (value - mean) / count) / _UNITS, count)

            mean, count = update_rows(is_due, add, (self.mean, self.count))
            found = self.replace(mean=mean, count=count)
            return found.refitted() if completes else found

        return when(is_due.any(), measured, self).replace(
            alone=alone, measured_with=jnp.where(is_due | is_measured, mate, IDLE)
        )

    def refitted(self) -> "PairSpeeds":
        """Takes one step of alternating least squares, from the factors that it has."""
        shape = (*self.pressure.shape, -1)
        loss, is_seen = 1 - self.mean.reshape(shape), self.count.reshape(shape) > 0

        def solved(other: Array, axis: int) -> Array:
            fit, weight = (
                _in_units(jnp.where(is_seen, other * own, 0)).sum(axis=axis) / _UNITS
                for own in (loss, other)
            )
            # With few digits, the product of two factors is exact however it is compiled.
            return jnp.round((fit + _PRIOR_WEIGHT * _PRIOR) / (weight + _PRIOR_WEIGHT) * 256) / 256

        sensitivity = solved(self.pressure[:, None, :], 2)
        return self.replace(sensitivity=sensitivity, pressure=solved(sensitivity[:, :, None], 1))


def _in_units(value: Array) -> Array:
    return (value * _UNITS + 0.5).astype(jnp.int32)
