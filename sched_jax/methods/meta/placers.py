"""Placers that use a model of slowdowns, either greedily or with a learned correction."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from ...backend.rows import first_best, get_row
from ...learn.nets.sets import Dense, Members
from ...placement.placers import ModelPlacer, Need, NextNode
from ...policies.weights import Digested, Params
from ...sim.interface import Observation
from .node_features import Prospects, Surroundings
from .slowdown import SlowdownModel

FEATURES = 22
_WIDTH = 8


class Greedy(ModelPlacer, Digested):
    """Puts as many workers as fit on the node of least predicted cost."""

    model: SlowdownModel
    # Chosen by a search on training tasks, with the true table.
    neighbour_weight: float = 0.75
    gpu_weight: float = 0.3
    link_weight: float = 10.0
    leftover_weight: float = 0.6
    opening_weight: float = 0.1

    def cost(
        self, around: Surroundings, need: Need, prospects: Prospects
    ) -> Float[Array, " nodes"]:
        """Predicts the cost of using each node, in units of the job's own slowdown."""
        harm = prospects.harm + self.gpu_weight * prospects.gpu_harm
        others = self.neighbour_weight * harm + self.link_weight * prospects.link_harm.sum(axis=0)
        leftover = (need.free - prospects.takes) / around.size
        own = 1 + self.gpu_weight * around.job.gpus
        opens = (need.free == around.size) & (leftover > 0)
        packing = self.leftover_weight * leftover + self.opening_weight * opens
        return prospects.slowdown + others / own + packing

    def for_job(self, observation: Observation, start: Need) -> NextNode:
        around = Surroundings.of(observation, start, self.model)

        def next_node(need: Need) -> tuple[Array, Array]:
            return best_node(need, -self.cost(around, need, around.prospects(need))), need.gpus

        return next_node


def best_node(need: Need, scores: Float[Array, " nodes"]) -> Array:
    """Chooses the best node that has a free GPU, even if a score is NaN."""
    return first_best(need.free > 0, jnp.nan_to_num(scores))


class Scorer(nn.Module):
    """Scores one node, so that no parameter depends on the number or order of nodes."""

    @nn.compact
    def __call__(self, features: Float[Array, " features"]) -> Float[Array, ""]:
        hidden = nn.soft_sign(Dense(_WIDTH, name="hidden")(features))
        head = self.param("head", nn.initializers.normal(0.02), (_WIDTH + FEATURES,))
        return jnp.sum(head * jnp.concatenate([hidden, features]))


def initial_params(key: PRNGKeyArray) -> Params:
    return dict(Scorer().init(key, jnp.zeros(FEATURES, jnp.float32))["params"])


def no_correction() -> Params:
    """Gives the parameters with which a `Network` is the greedy rule."""
    return dict(jax.tree.map(np.zeros_like, initial_params(jax.random.key(0))))


def _features(
    observation: Observation, around: Surroundings, need: Need, prospects: Prospects
) -> Float[Array, "nodes features"]:
    gpus, size, takes = around.job.gpus, around.size, prospects.takes
    leftover, is_empty = (need.free - takes) / size, need.free == size
    friction = around.friction + around.own_friction * (need.taken + takes) / size
    rack_leftover = jnp.maximum(around.in_rack(need.free) - need.gpus, 0) / around.in_rack(size)
    waiting = jnp.sum(observation.present & (observation.gpus == 0))
    by_node = [
        prospects.crowding,
        jnp.log1p(prospects.spreading),
        prospects.harm,
        prospects.gpu_harm / gpus,
        *prospects.crosses,
        *prospects.link_harm,
        leftover,
        need.free == takes,
        is_empty & (need.free > takes),
        need.taken > 0,
        takes / need.gpus,
        leftover * friction,
        leftover * around.friction,
        rack_leftover,
        around.in_rack(need.taken) > 0,
    ]
    overall = [
        2 * need.free.sum() / around.cluster.num_gpus - 1,
        jnp.minimum(is_empty.sum(), 3) / 1.5 - 1,
        jnp.tanh((waiting - 1) / 3),
        jnp.log2(gpus / size.max()) / 2,
        around.own_friction - 1,
    ]
    columns = [jnp.broadcast_to(column, size.shape) for column in (*by_node, *overall)]
    return jnp.stack(columns, axis=1, dtype=jnp.float32)


class Network(Greedy):
    """Places one worker at a time, by the greedy cost and a network's correction to it."""

    params: Params | None = None

    def scores(self, observation: Observation, around: Surroundings, need: Need) -> Array:
        prospects = around.prospects(need)
        features = _features(observation, around, need, prospects)
        score = partial(Scorer().apply, {"params": self.params or {}})
        correction: Array = Members(jnp.int32(len(features))).map(score, features)  # type: ignore[assignment]
        return correction - self.cost(around, need, prospects)

    def for_job(self, observation: Observation, start: Need) -> NextNode:
        around = Surroundings.of(observation, start, self.model)
        return lambda need: one_worker(around, need, self.scores(observation, around, need))


def one_worker(around: Surroundings, need: Need, scores: Array) -> tuple[Array, Array]:
    """Chooses a node for one worker, or for a whole empty node of them, which saves steps."""
    node = best_node(need, scores)
    size, free = get_row((around.size, need.free), node)
    return node, jnp.where((free == size) & (need.gpus >= size), size, 1)
