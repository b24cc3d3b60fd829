"""The placer of `meta`, which acts on its belief about interference."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

from ...backend.rows import gather, get_row
from ...learn.nets.sets import times
from ...placement.placers import Need, NextNode, PartialPlacer
from ...policies.weights import Digested, Params
from ...sim.effects.base import crowding
from ...sim.interface import Observation
from .belief import Belief, Prior
from .node_features import Surroundings
from .placers import Network, one_worker
from .slowdown import SlowdownModel

_LEAST_FRICTION = 0.1  # between two jobs, both ways and for a whole node, to be worth avoiding


class Believing(PartialPlacer, Digested):
    """Places by a network and the believed slowdowns, once there is evidence of any."""

    prior: Prior
    belief: Belief
    params: Params
    # How a run that only gathers samples departs from the best placement, and by how much.
    explore: str | None = struct.field(pytree_node=False, default=None)
    bonus: float = 0.0
    expected: SlowdownModel | None = None  # what the belief implies, if that is at hand

    @property
    def model(self) -> SlowdownModel:
        return self.prior.model(self.belief.mean) if self.expected is None else self.expected

    def trusting(self) -> "Believing":
        """Gives the placer that acts on its belief without waiting for evidence."""
        return self.replace(belief=self.belief.replace(has_evidence=np.True_))

    def applies(self, observation: Observation, start: Need) -> Bool[Array, ""]:
        model = self.model
        rows = model.rows_of(observation.models, observation.request.model)
        friction = get_row(model.excess[0] + model.excess[0].T, get_row(rows, start.slot))
        matters = observation.present & (gather(friction, rows) > _LEAST_FRICTION)
        return self.belief.has_evidence & matters.any()

    def slowdowns(
        self, observation: Observation, gpu_job: Int[Array, "nodes bays"]
    ) -> Float[Array, " slots"]:
        model = self.model
        rows = model.rows_of(observation.models, observation.request.model)
        crowded = crowding(model.excess[0], observation.cluster, gpu_job, rows)
        return jnp.where(self.belief.has_evidence, 1 + crowded, 1)

    def for_job(self, observation: Observation, start: Need) -> NextNode:
        network = Network(self.model, params=self.params)
        around = Surroundings.of(observation, start, network.model)
        bonus = self.bonus * self._interest(observation, start) if self.explore else 0.0
        return lambda need: one_worker(
            around, need, network.scores(observation, around, need) + bonus
        )

    def _interest(self, observation: Observation, start: Need) -> Float[Array, " nodes"]:
        """Scores each node at random, or by the doubt about the job's slowdown there."""
        if self.explore == "random":
            key = jax.random.key(get_row(observation.arrival_rank, start.slot))
            return jax.random.uniform(key, start.free.shape)
        rows = self.model.rows_of(observation.models, observation.request.model)
        basis = get_row(self.prior.basis, get_row(rows, start.slot))
        by_gpu = gather(basis, gather(rows, start.gpu_job)) * (start.gpu_job >= 0)[:, :, None]
        features = by_gpu.mean(axis=1)
        variance = jnp.sum(times(features, self.belief.covariance) * features, axis=1)
        return jnp.sqrt(jnp.maximum(variance, 0))
