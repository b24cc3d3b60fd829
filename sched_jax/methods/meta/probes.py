"""Chooses the job whose speed to measure, and notices whether jobs interfere at all."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from ...backend.lanes import select
from ...backend.pytree import PyTreeNode
from ...backend.rows import first_best, first_true, gather, get_row, set_row
from ...backend.segments import segment_reduce
from ...sim.interface import Observation
from .belief import LINK_TERMS
from .belief_placer import Believing
from .samples import SAMPLE_NODES, Samples
from .spread import SPREAD_FEATURES, Neighbours, spread_of

SPEED_ERROR = 0.03  # of a measurement's logarithm; the simulator's own speeds are exact
_CANDIDATES = {None: 2, "directed": 8, "random": 1}  # jobs to choose from, by way of exploring
_CLEAR_CHANGE = 1.1  # of a speed, well past the error of two measurements


class Probe(PyTreeNode):
    """A job that is being measured. Its speed shows only at the next decision."""

    slot: Int[Array, ""]
    sample: Samples  # until the speed is seen, `slowdown` holds the speed without neighbours

    @staticmethod
    def none(rows: int) -> "Probe":
        neighbours, features = jnp.zeros((SAMPLE_NODES, rows)), jnp.zeros(SPREAD_FEATURES)
        sample = Samples(jnp.int32(0), neighbours, features, jnp.float32(1), jnp.array(False))
        return Probe(jnp.int32(0), sample)

    def read(self, observation: Observation, key: PRNGKeyArray) -> Samples:
        speed, is_new = get_row((observation.speed, observation.is_new), self.slot)
        taken = self.sample.taken & (speed > 0) & ~is_new  # a job that pauses or ended shows 0
        measured = speed * jnp.exp(SPEED_ERROR * jax.random.normal(key))
        slowdown = jnp.where(taken, self.sample.slowdown / measured, 1)
        return self.sample.replace(slowdown=slowdown, taken=taken)


class Watch(PyTreeNode):
    """The last speed of each job that runs on one node, where only a neighbour can change it."""

    speed: Float[Array, " slots"]  # 0 for the other jobs
    restarts: Int[Array, " slots"]

    @staticmethod
    def of(observation: Observation) -> "Watch":
        gpu_job, slots = observation.gpu_job, observation.num_slots
        node = jnp.arange(gpu_job.size, dtype=jnp.int32) // gpu_job.shape[1]
        first = segment_reduce("min", node, gpu_job.ravel(), slots, len(gpu_job))
        last = segment_reduce("max", node, gpu_job.ravel(), slots, -1)
        return Watch(jnp.where(first == last, observation.speed, 0), observation.restarts)

    def changed_since(self, earlier: "Watch") -> Bool[Array, ""]:
        slower, faster = (f(self.speed, earlier.speed) for f in (jnp.minimum, jnp.maximum))
        is_same_run = (slower > 0) & (self.restarts == earlier.restarts)
        return jnp.any(is_same_run & (faster > _CLEAR_CHANGE * slower))


def choose_probe(
    observation: Observation, gpu_job: Int[Array, "nodes bays"], placer: Believing, turn: Array
) -> Probe:
    """Chooses, among a few jobs of a new allocation, the one whose speed would tell the most."""
    cluster, request, prior = observation.cluster, observation.request, placer.prior
    is_held, size = gpu_job >= 0, jnp.maximum(cluster.has_gpu.sum(axis=1), 1)

    def by_job(by_gpu: Array) -> Int[Array, " slots"]:
        counts = jnp.broadcast_to(by_gpu, gpu_job.shape).ravel().astype(jnp.int32)
        return segment_reduce("add", counts, gpu_job.ravel(), observation.num_slots)

    gpus, rows = by_job(is_held), placer.model.rows_of(observation.models, request.model)
    tenants = Neighbours.of(gpus, request.gpus, observation.traffic, observation.gpu_speed)
    spread = spread_of(cluster, gpu_job, tenants)[0]
    features = spread.features(cluster, gpus, tenants.demand).T
    features = jnp.where(jnp.arange(SPREAD_FEATURES) == LINK_TERMS, 0, features)
    is_shared = jnp.any(is_held & (gpu_job != gpu_job.max(axis=1, keepdims=True)), axis=1)
    # The prior was not fitted to how the network slows other types, so that could mislead it.
    is_telling = (by_job(is_shared[:, None]) > 0) & (
        (rows < len(prior.types)) | (spread.nodes == 0)
    )

    def probe_of(slot: Array) -> Probe:
        is_own = gpu_job == slot
        is_other = is_held & ~is_own & is_own.any(axis=1, keepdims=True)
        crowd, shares = is_other.sum(axis=1, dtype=jnp.int32), []
        for _ in range(2):
            node = first_true(crowd == crowd.max())
            holders, others, count = get_row((gpu_job, is_other, crowd), node)
            of_type = gather(rows, holders)[:, None] == jnp.arange(len(prior.mean))
            held = jnp.sum(of_type & others[:, None] & (count > 0), axis=0)
            shares.append(held / get_row(size, node))
            crowd = set_row(crowd, node, 0)
        scaling, extra_gpus = get_row((observation.scaling, gpus - request.min_gpus), slot)
        sample = Samples(
            type=get_row(rows, slot),
            neighbours=jnp.stack(shares + [0 * shares[0]] * (SAMPLE_NODES - len(shares))),
            features=get_row(features, slot),
            slowdown=get_row(scaling, extra_gpus) / get_row(spread.slowness, slot),
            taken=slot < observation.num_slots,
        )
        return Probe(slot, sample)

    # A hash orders the candidates, since random numbers by slot would depend on the window.
    mixed = (observation.arrival_rank + 1).astype(jnp.uint32) * (2 * turn + 1).astype(jnp.uint32)
    order = ((mixed * jnp.uint32(2_654_435_761)) >> 8).astype(jnp.int32)

    def consider(_: Array, carry: tuple[Array, Array, Probe]) -> tuple[Array, Array, Probe]:
        untried, most, best = carry
        probe = probe_of(first_best(untried, order, observation.arrival_rank))
        seen = prior.predict(placer.belief, probe.sample)
        gain = jnp.where(probe.sample.taken, seen.doubt / seen.noise, -1)
        best = select(gain > most, probe, best)
        return set_row(untried, probe.slot, False), jnp.maximum(gain, most), best

    start = (is_telling, jnp.float32(-1), Probe.none(len(prior.mean)))
    chosen: Probe = lax.fori_loop(0, _CANDIDATES[placer.explore], consider, start)[2]
    return chosen
