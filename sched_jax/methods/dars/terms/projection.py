"""Turns any sample of the network into a feasible allocation.

A sample has a row for each job: its terms, then its affinity for each node. The terms put a value
on every size and GPU type, the knapsack grants the most valuable that fit, and each job whose
grant has changed takes the nodes that it likes best.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ....backend.counts import divide_up
from ....backend.rows import first_best, gather, get_row
from ....cluster.cluster import mean_over_nodes
from ....learn.nets.sets import Members, times
from ....placement.place import rearrange, take_nodes
from ....placement.placers import Need
from ....policies.by_node_sets import within_node_sets
from ....policies.grant import Grant
from ....policies.knapsack import Offer, choose, is_regular, on_own_types, pools, sizes_and_speeds
from ....policies.queue import Queue
from ....sim.interface import Observation
from .exact_knapsack import best_sizes
from .view import Standing, candidates, room_near


class Terms(NamedTuple):
    """A job's gains and costs. A size is worth its speed times the exponential of their sum."""

    weight: Array | float = 0.0
    appetite: Array | float = 0.0  # for each e-fold of GPUs
    past_rack: Array | float = 0.0  # for more GPUs than are close together
    # Added to the affinity of a node that
    tight: Array | float = 0.0  # the job would fill
    close: Array | float = 0.0  # is close to those that it has taken
    roomy: Array | float = 0.0  # has just enough room close to it
    quiet: Array | float = 0.0  # holds no other job that spans nodes
    tidy: Array | float = 0.0  # if positive, a scattered job moves when there is room
    # The rest are never negative. The costs of
    change: Array | float = 0.0  # another size or type than it has
    spread: Array | float = 0.0  # more than one node
    ragged: Array | float = 0.0  # more than one node, the last in part
    past_room: Array | float = 0.0  # more GPUs than are close together and free
    traffic: Array | float = 0.0  # each NIC's worth for a GPU's worth of work
    # The value of keeping one GPU free, as a share of the job's own. Only the last job's counts.
    reserve: Array | float = 0.0


# What one unit of a sample stands for.
_UNITS = Terms(2.0, 0.15, 0.1, 2.0, 4.0, 4.0, 2.0, 1.0, 0.1, 0.4, 0.15, 0.2, 0.1, 0.02)
NUM_TERMS = len(_UNITS)
_FIRST_POSITIVE = Terms._fields.index("change")
_SHARPNESS = 3.0  # of the softplus that keeps a term positive
_TYPE_PER_AFFINITY = 0.5
_FEWEST_NODES = 16.0  # added to the affinity of a node that gives all the GPUs that one can
_LARGEST = 1e3  # of a sample's entries
_LARGEST_EXPONENT = 25.0


def decode(row: Float[Array, " terms_and_nodes"]) -> tuple[Terms, Float[Array, " nodes"]]:
    row = jnp.clip(row, -_LARGEST, _LARGEST)
    raw, positive = row[:NUM_TERMS], jnp.arange(NUM_TERMS) >= _FIRST_POSITIVE
    terms = jnp.where(positive, jax.nn.softplus(_SHARPNESS * raw) / _SHARPNESS, raw)
    return Terms(*(terms * jnp.array(_UNITS))), row[NUM_TERMS:]


def project(
    seen: Observation,
    everyone: Queue,
    standing: Standing,
    closeness: Float[Array, "nodes nodes"],
    sample: Float[Array, "jobs terms_and_nodes"],
) -> Int[Array, "nodes bays"]:
    queue, cluster, bays = candidates(everyone, seen), seen.cluster, seen.cluster.node_size
    size = cluster.has_gpu.sum(axis=1, dtype=jnp.int32)
    kinds = jnp.arange(len(cluster.gpu_types))[:, None]
    of_type = cluster.gpu_type == kinds
    if cluster.is_real is not None:
        of_type &= cluster.is_real
    rack_gpus = times(jnp.float32(size), jnp.round(closeness)).max()

    def offer(slot: Array, row: Array, job: Standing) -> Offer:
        terms, affinity = decode(row)
        gpus, usable, speeds = sizes_and_speeds(seen, slot)
        held, type_speed = get_row((seen.gpus, seen.gpu_speed), slot)
        spans, stays = gpus > bays, (gpus == held) & (kinds == job.gpu_type)
        nodes = divide_up(gpus, bays)
        exponent = (
            terms.weight
            + terms.appetite * jnp.log(gpus / bays)
            + terms.change * stays
            + terms.past_rack * (gpus > rack_gpus)
            - spans * (terms.spread + terms.ragged * (gpus < nodes * bays))
            - spans * terms.past_room * ((gpus > job.room[:, None]) & ~stays)
            - spans * terms.traffic * job.chatter * nodes
        )
        if len(kinds) > 1:
            liking = (of_type * affinity).sum(axis=1) / of_type.sum(axis=1)
            liking -= mean_over_nodes(affinity, cluster.is_real)
            exponent += _TYPE_PER_AFFINITY * liking[:, None]
        worth = gpus[0] * speeds / speeds[0] * (type_speed / type_speed.max())[:, None]
        values = worth * jnp.exp(jnp.clip(exponent, -_LARGEST_EXPONENT, _LARGEST_EXPONENT))
        return Offer(gpus[0], jnp.where(usable, values, -jnp.inf), 0.0)

    offers = Members(queue.length).map(offer, queue.order, sample, standing)

    def allot(_: None, view: Observation) -> tuple[None, Grant]:
        """Shares out the whole cluster or, if jobs may run only on some nodes, a part of it."""
        shown = offers if seen.request.nodes is None else _shown_in(view, queue, offers)
        return None, _most_valuable(view, queue, shown, sample, bays)

    if seen.request.nodes is None or seen.scaling.shape[1] == 1:
        grant = allot(None, seen)[1]
    else:
        grant = within_node_sets(allot, None, seen, seen.request.max_gpus)[1]
    if seen.request.nodes is not None:
        grant = grant.replace(queue=everyone).admitted(seen, seen.request.min_gpus)
    position_of, granted, gpu_type = queue.positions(), grant.gpus, grant.gpu_type
    assert gpu_type is not None
    tidies = standing.can_tidy & (sample[:, Terms._fields.index("tidy")] > 0)
    held_type, tidies = queue.by_slot(standing.gpu_type), queue.by_slot(jnp.int32(tidies)) > 0
    is_mistyped = gpu_type != held_type
    if grant.plan is not None:
        is_mistyped &= gpu_type >= 0
    moves = (granted != seen.gpus) | ((granted > 0) & (is_mistyped | tidies))

    def next_node(need: Need) -> tuple[Array, Array]:
        terms, affinity = decode(get_row(sample, get_row(position_of, need.slot)))
        takes, taken = jnp.minimum(need.free, need.gpus), need.taken.sum()
        spans = taken + need.gpus > takes
        room = room_near(need.free, size, closeness)
        fit = jnp.where(room >= need.gpus, 1 + need.gpus / room, room / need.gpus) / 2
        is_shared = ((need.gpu_job >= 0) & (gather(granted, need.gpu_job) > bays)).any(axis=1)
        score = (
            affinity
            + _FEWEST_NODES * takes / takes.max()
            + terms.tight * (takes - need.free) / bays
            + terms.close * times(jnp.float32(need.taken), closeness) / jnp.maximum(taken, 1)
            + terms.roomy * spans * (need.gpus > takes) * fit
            - terms.quiet * spans * is_shared
        )
        return first_best(need.free > 0, jnp.nan_to_num(score)), need.gpus

    def take(need: Need) -> Need:
        return take_nodes(seen, need, next_node, gpu_type)

    return rearrange(seen, granted, moves, take, plan=grant.plan)


def _shown_in(view: Observation, queue: Queue, offers: Offer) -> Offer:
    """Leaves of the offers what the jobs of a view may have on their own nodes."""

    def shown(position: Array, slot: Array) -> Offer:
        offer, most = get_row(offers, position), get_row(view.request.max_gpus * view.present, slot)
        return offer.replace(values=jnp.where(offer.gpus <= most, offer.values, -jnp.inf))

    positions = jnp.arange(len(queue.order), dtype=jnp.int32)
    return Members(queue.length).map(on_own_types(view, shown), positions, queue.order)


def _most_valuable(
    seen: Observation,
    queue: Queue,
    offers: Offer,
    sample: Float[Array, "jobs terms_and_nodes"],
    bays: int | Array,
) -> Grant:
    def coarse_offer(position: Array, slot: Array) -> Offer:
        """Types are chosen greedily, which is quicker on few sizes."""
        whole = get_row(offers, position)
        wanted = is_regular(whole.gpus, bays) | (whole.gpus == get_row(seen.gpus, slot))
        return whole.replace(values=jnp.where(wanted, whole.values, -jnp.inf))

    capacity, prices = pools(seen)
    gpu_type = jnp.zeros_like(seen.gpus)
    if len(capacity) > 1:
        gpu_type = choose(queue, coarse_offer, capacity, prices).gpu_type
    last = jnp.maximum(queue.length - 1, 0)
    reserve = decode(get_row(sample, last))[0].reserve * get_row(offers.values, last).max()
    # With the first job sure to fit beside it, a reserve cannot bring the cluster to a halt.
    reserve = jnp.where((offers.gpus[0, 0] < capacity) & (queue.length > 0), reserve, 0)
    if seen.request.nodes is not None:  # other jobs would fill it
        reserve = jnp.zeros_like(reserve)
    unused = reserve[:, None] * (jnp.arange(seen.cluster.largest_pool + 1) > 0)
    sizes = best_sizes(queue.length, offers, gather(gpu_type, queue.order), capacity, unused)
    return Grant(queue.by_slot(sizes), gpu_type)
