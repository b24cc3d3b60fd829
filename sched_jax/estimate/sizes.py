"""Estimates of how much work a job has: from its loss curve, or from jobs that have ended."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from ..backend.lanes import materialised
from ..backend.pytree import PyTreeNode
from ..backend.rows import for_each, gather, get_row, set_row
from ..sim.state import Slots
from ..workload.curves import MAX_EPOCHS, NOISE
from .convergence import MIN_POINTS, fit_curve

# The estimates before any job of a model has ended. A guess counts as one job of its history.
_FIRST_GUESS_SECONDS = 3600.0
_FIRST_GUESS_EPOCHS = 20.0
_LOG_UNITS = 16  # logarithms are summed as integers, so that no order of addition matters
_REFIT_GROWTH = 1.25  # a curve is refitted once it has this many times the points


def _unit(slots: Slots, time_scale: float) -> Float[Array, " slots"]:
    """Returns the first guess of each job's length, which is the unit that history is kept in."""
    if slots.facts.epoch is None:
        return jnp.full_like(slots.progress, _FIRST_GUESS_SECONDS * time_scale)
    return slots.facts.epoch * _FIRST_GUESS_EPOCHS


class SizeBeliefs(PyTreeNode):
    ended: Int[Array, " models"]
    log_sum: Int[Array, " models"]
    # These date from the last decision. `size` is the true size, read only once the job has ended.
    was_present: Bool[Array, " slots"]
    model: Int[Array, " slots"]
    size: Float[Array, " slots"]
    fitted_points: Int[Array, " slots"]
    fitted_epochs: Float[Array, " slots"]

    @staticmethod
    def empty(num_models: int, num_slots: int) -> "SizeBeliefs":
        by_model, by_slot = jnp.zeros(num_models, jnp.int32), jnp.zeros(num_slots, jnp.int32)
        ones = jnp.ones(num_slots, jnp.float32)
        return SizeBeliefs(by_model, by_model, by_slot > 0, by_slot, ones, by_slot, ones)

    def with_history(self, slots: Slots, time_scale: float) -> "SizeBeliefs":
        def record(slot: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
            model, size = get_row((self.model, self.size), slot)
            ended, log_sum = get_row(totals, model)
            units = jnp.round(_LOG_UNITS * jnp.log(size)).astype(jnp.int32)
            return set_row(totals, model, (ended + 1, log_sum + units))

        has_ended = self.was_present & (~slots.present | slots.is_new)
        ended, log_sum = for_each(has_ended, record, (self.ended, self.log_sum))
        return self.replace(
            ended=ended,
            log_sum=log_sum,
            was_present=slots.present,
            model=slots.facts.request.model,
            size=slots.facts.duration / _unit(slots, time_scale),
            fitted_points=jnp.where(slots.is_new, 0, self.fitted_points),
        )

    def with_losses(self, slots: Slots, key: PRNGKeyArray) -> "SizeBeliefs":
        facts = slots.facts
        if facts.curve is None or facts.epoch is None:
            return self
        curves = facts.curve
        points = jnp.minimum(slots.progress / facts.epoch + 1, MAX_EPOCHS).astype(jnp.int32)
        due = slots.present & (
            points >= jnp.maximum(MIN_POINTS, _REFIT_GROWTH * self.fitted_points)
        )

        def refit(slot: Array, epochs: Array) -> Array:
            job_key = jax.random.fold_in(key, get_row(facts.index, slot))
            noise = jax.random.normal(job_key, (MAX_EPOCHS,))
            losses = get_row(curves, slot).loss(jnp.arange(MAX_EPOCHS)) + NOISE * noise
            fitted = fit_curve(materialised(losses, slot), get_row(points, slot)).epochs
            return set_row(epochs, slot, jnp.clip(fitted, 1, 100))

        return self.replace(
            fitted_epochs=for_each(due, refit, self.fitted_epochs),
            fitted_points=jnp.where(due, points, self.fitted_points),
        )

    def remaining(self, slots: Slots, time_scale: float) -> Float[Array, " slots"]:
        """Estimates each job's remaining work, as at least a fixed share of its progress."""
        typical = jnp.exp(self.log_sum / (_LOG_UNITS * (self.ended + 1.0)))
        total = gather(typical, slots.facts.request.model) * _unit(slots, time_scale)
        by_history = jnp.maximum(total - slots.progress, slots.progress / 2)
        if slots.facts.epoch is None:
            return by_history
        total = self.fitted_epochs * slots.facts.epoch
        by_curve = jnp.maximum(total - slots.progress, slots.progress / 20)
        return jnp.where(self.fitted_points > 0, by_curve, by_history)
