"""Models of how much a job's placement and neighbours slow it."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int

from ...backend.pytree import PyTreeNode
from ...backend.rows import gather
from ...sim.effects.base import crowding
from ...sim.network import ideal_rates
from ...sim.state import Rates, State, World
from .spread import SPREAD_FEATURES, SPREAD_TERMS, Neighbours, spread_of

GATE_WIDTH = 6
_FEW = 2


class SlowdownModel(PyTreeNode):
    """Predicts a slowdown as `(1 + crowding) * (1 + spreading)`.

    An ensemble has a leading axis of members on every array.
    """

    types: tuple[str, ...] = struct.field(pytree_node=False)
    excess: Float[Array, "*members rows rows"]  # the rows past `types` are for any other type
    weights: Float[Array, "*members terms"]
    # A hidden layer that scales the weighted terms; None in a linear model.
    gate: tuple[Float[Array, "*members inputs width"], Float[Array, "*members width"]] | None

    @staticmethod
    def shaped(types: Sequence[str], members: int, *, gated: bool) -> "SlowdownModel":
        def zeros(*shape: int) -> Array:
            return np.zeros((members, *shape), np.float32)  # type: ignore[return-value]

        gate = (zeros(SPREAD_FEATURES + 1, GATE_WIDTH), zeros(GATE_WIDTH)) if gated else None
        rows = len(types) + 1
        return SlowdownModel(tuple(types), zeros(rows, rows), zeros(SPREAD_TERMS), gate)

    def rows_of(self, models: tuple[str, ...], model: Int[Array, " slots"]) -> Int[Array, " slots"]:
        """Finds each job's row by its model's name, so that the table serves any scenario."""
        spare = itertools.cycle(range(len(self.types), self.excess.shape[-1]))
        rows = [self.types.index(name) if name in self.types else next(spare) for name in models]
        return gather(jnp.array(rows, jnp.int32), model)

    @property
    def typical_excess(self) -> Float[Array, "rows rows"]:
        """Averages the members by their square roots, so that one outlier does not dominate."""
        return jnp.sqrt(self.excess).mean(axis=0) ** 2

    def spreading(self, features: Float[Array, "features jobs"]) -> Float[Array, " jobs"]:
        """Gives one member's prediction of the slowdown from spreading over nodes."""
        total: Array = sum(self.weights[i] * features[i] for i in range(SPREAD_TERMS))  # type: ignore[assignment]
        if self.gate is None:
            return total
        hidden, head = self.gate
        inputs = features / (1 + features)
        summed = hidden[-1, :, None] + sum(hidden[i, :, None] * row for i, row in enumerate(inputs))
        return total * jnp.exp((head[:, None] * jax.nn.soft_sign(summed)).sum(axis=0))

    def mean_spreading(self, features: Float[Array, "features jobs"]) -> Float[Array, " jobs"]:
        """Averages `spreading` over only a few members, since a placer needs it at every step."""
        few = jax.tree.map(lambda array: array[:: max(len(array) // _FEW, 1)], self)
        return jax.vmap(SlowdownModel.spreading, (0, None))(few, features).mean(axis=0)

    def rates(self, world: World, state: State) -> Rates:
        """Gives one member's speeds, in place of the engine's. Ideal speeds are taken as known."""
        slots, cluster, facts = state.slots, world.cluster, state.slots.facts
        tenants = Neighbours.of(
            slots.gpus, facts.request.gpus, facts.traffic, facts.profile.gpu_speed
        )
        spread, load = spread_of(cluster, state.gpu_job, tenants)
        rows = self.rows_of(world.models, facts.request.model)
        slowdown = (1 + crowding(self.excess, cluster, state.gpu_job, rows)) * (
            1 + self.spreading(spread.features(cluster, tenants.gpus, tenants.demand))
        )
        ideal = ideal_rates(world, slots, state.rates)
        return ideal.replace(
            speed=ideal.speed / slowdown,
            nodes=spread.nodes,
            slowness=spread.slowness,
            link_load=load,
        )
