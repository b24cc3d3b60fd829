"""A policy that steers placements, and measures one job after each."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray, UInt32

from ...backend.pytree import PyTreeNode
from ...backend.rows import first_best, gather, get_row
from ...backend.segments import segment_reduce
from ...placement.placers import ModelPlacer, Need, NextNode
from ...policies.base import Heuristic
from ...sim.effects.base import crowding
from ...sim.interface import Decision, Observation, Policy, Services
from .node_features import Surroundings
from .placers import Network, one_worker
from .samples import Samples
from .slowdown import SlowdownModel
from .spread import SPREAD_FEATURES, Neighbours, spread_of


class Steered(ModelPlacer):
    """Adds two bonuses to the network's scores: the ensemble's disagreement, and noise."""

    network: Network
    curiosity: float
    randomness: float
    key_data: UInt32[Array, " words"]

    def for_job(self, observation: Observation, start: Need) -> NextNode:
        def as_seen_by(member: SlowdownModel) -> Surroundings:
            return Surroundings.of(observation, start, jax.tree.map(lambda a: a[None], member))

        around = Surroundings.of(observation, start, self.network.model)
        by_member = lax.map(as_seen_by, self.network.model)
        key = jax.random.wrap_key_data(self.key_data)
        key = jax.random.fold_in(key, get_row(observation.arrival_rank, start.slot))
        jitter = jax.random.uniform(key, start.free.shape)

        def next_node(need: Need) -> tuple[Array, Array]:
            prospects = lax.map(lambda seen: seen.prospects(need), by_member)
            doubt = jnp.log(prospects.slowdown + prospects.harm).std(axis=0)
            scores = self.network.scores(observation, around, need)
            return one_worker(
                around, need, scores + self.curiosity * doubt + self.randomness * jitter
            )

        return next_node


class Candidate(PyTreeNode):
    """A job that could be measured. Its speed shows only at the next decision."""

    slot: Int[Array, ""]
    interest: Float[Array, ""]
    sample: Samples  # over all nodes; until the speed is seen, `slowdown` holds the ideal speed


class Explorer(Policy):
    """A policy that measures the speed of one job after each of its decisions.

    The second part of its memory is the candidate whose speed has just been seen, if any.
    It chooses among the jobs on nodes that have just gained a worker: with `curiosity`, the one
    on which the members disagree most, and otherwise any.
    """

    inner: Heuristic
    curiosity: float
    randomness: float

    @property
    def network(self) -> Network:
        assert isinstance(self.inner.placer, Network)
        return self.inner.placer

    def services(self) -> Services:
        return self.inner.services()

    def init(self, observation: Observation) -> tuple[Any, Candidate, Candidate]:
        shape = (observation.cluster.num_nodes, len(self.network.model.types) + 1)
        nothing = Samples(
            jnp.int32(0),
            jnp.zeros(shape),
            jnp.zeros(SPREAD_FEATURES),
            jnp.float32(1),
            jnp.array(False),
        )
        nobody = Candidate(jnp.int32(0), jnp.float32(0), nothing)
        return self.inner.init(observation), nobody, nobody

    def decide(
        self, memory: tuple[Any, Candidate, Candidate], observation: Observation, key: PRNGKeyArray
    ) -> tuple[tuple[Any, Candidate, Candidate], Decision]:
        inner_memory, _, pending = memory
        speed = get_row(observation.speed, pending.slot)  # 0 if the job has ended
        sample = pending.sample.replace(
            slowdown=pending.sample.slowdown / jnp.maximum(speed, 1e-9),
            taken=pending.sample.taken & (speed > 0),
        )
        completed = pending.replace(sample=sample)
        inner_key, placer_key, choice_key = jax.random.split(key, 3)
        placer = Steered(
            self.network, self.curiosity, self.randomness, jax.random.key_data(placer_key)
        )
        steered = self.inner.replace(placer=placer)
        inner_memory, decision = steered.decide(inner_memory, observation, inner_key)
        chosen = self._choose(observation, decision.gpu_job, choice_key)
        return (inner_memory, completed, chosen), decision

    def _choose(
        self, observation: Observation, gpu_job: Int[Array, "nodes bays"], key: PRNGKeyArray
    ) -> Candidate:
        cluster, request, model = observation.cluster, observation.request, self.network.model

        def gpus_where(mask: Bool[Array, "nodes bays"]) -> Int[Array, " slots"]:
            ones = mask.ravel().astype(jnp.int32)
            return segment_reduce("add", ones, gpu_job.ravel(), observation.num_slots)

        gpus, rows = gpus_where(gpu_job >= 0), model.rows_of(observation.models, request.model)
        tenants = Neighbours.of(gpus, request.gpus, observation.traffic, observation.gpu_speed)
        features = spread_of(cluster, gpu_job, tenants)[0].features(cluster, gpus, tenants.demand)

        def predict(member: SlowdownModel) -> Array:
            crowded = crowding(member.excess, cluster, gpu_job, rows)
            return jnp.log1p(crowded) + jnp.log1p(member.spreading(features))

        doubt = lax.map(predict, model).std(axis=0)
        interest = jnp.where(self.curiosity > 0, doubt, jax.random.uniform(key, doubt.shape))
        gained = ((gpu_job >= 0) & (gpu_job != observation.gpu_job)).any(axis=1, keepdims=True)
        # A job that is alone and ideally placed has nothing to show.
        tells = (doubt > 1e-6) & (gpus_where(gained & (gpu_job >= 0)) > 0)
        slot = first_best(tells, interest)

        is_own = gpu_job == slot
        is_neighbour = (gpu_job >= 0) & ~is_own & is_own.any(axis=1, keepdims=True)
        of_type = gather(rows, gpu_job)[:, :, None] == jnp.arange(len(model.types) + 1)
        size = jnp.maximum(cluster.has_gpu.sum(axis=1, keepdims=True), 1)
        scaling, extra_gpus = get_row((observation.scaling, gpus - request.min_gpus), slot)
        sample = Samples(
            type=get_row(rows, slot),
            neighbours=(of_type & is_neighbour[:, :, None]).sum(axis=1) / size,
            features=get_row(features.T, slot),
            slowdown=get_row(scaling, extra_gpus),
            taken=slot < observation.num_slots,
        )
        return Candidate(slot, get_row(interest, slot), sample)
