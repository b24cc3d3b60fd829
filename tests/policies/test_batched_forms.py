"""Each primitive's form for lanes gives what its form for a CPU core does, on seeded inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sched_jax as sj
from sched_jax.backend import lanes, rows
from sched_jax.placement.placers import PLACERS, NamedPlacer
from sched_jax.policies.greedy import grow_by_gain
from sched_jax.policies.knapsack import Offer, choose
from sched_jax.policies.queue import Queue

CASES, SIZES = 400, 12


def both_forms(function, *cases):
    with lanes.serial():
        in_turn = jax.jit(lambda cases: jax.lax.map(lambda case: function(*case), cases))(cases)
    side_by_side = jax.jit(jax.vmap(function))(*cases)
    jax.tree.map(np.testing.assert_array_equal, side_by_side, in_turn)
    return jax.device_get(in_turn)


def queues(rng, slots):
    order = rng.random((CASES, slots)).argsort(axis=1).astype(np.int32)
    length = rng.integers(0, slots + 1, CASES, np.int32)
    return Queue(order, length, order.argsort(axis=1) < length[:, None])


def test_first_best():
    rng = np.random.default_rng(0)
    mask, whole = rng.random((CASES, 6)) < 0.4, rng.integers(-2, 1, (CASES, 6), np.int32)
    real = rng.choice(np.float32([-np.inf, -1, 0, 2, np.inf]), (CASES, 6))
    assert set(both_forms(rows.first_best, mask, whole, real)) == set(range(7))


@pytest.mark.parametrize("slots", [10, 100])
def test_fill(slots):
    rng = np.random.default_rng(1)
    wanted = rng.choice(np.int32([0, 1, 2, 4, 8, 16]), (CASES, slots))
    free, blocks = rng.integers(0, 40, CASES, np.int32), rng.random(CASES) < 0.3

    def fill(queue, wanted, free, blocks):
        return queue.fill(wanted, free, blocking=blocks)

    granted = both_forms(fill, queues(rng, slots), wanted, free, blocks).sum(axis=1)
    assert (granted <= free).all() and (granted > 0).mean() > 0.7


def test_grow():
    rng = np.random.default_rng(2)
    # Whole numbers make ties, and some gains rise again after a dip.
    gains = rng.integers(-1, 30, (CASES, 10, SIZES)) * 10.0 ** rng.integers(-7, 7, (CASES, 1, 1))
    gains[:, :, -1] = 0
    start, free = rng.integers(0, 3, (CASES, 10), np.int32), rng.integers(0, 60, CASES, np.int32)

    def grow(queue, gains, start, free):
        return grow_by_gain(queue, start, free, lambda slot, gpus: gains[slot, gpus], SIZES)

    added = (both_forms(grow, queues(rng, 10), np.float32(gains), start, free) - start).sum(axis=1)
    assert (added <= free).all() and 0.2 < (added == free).mean() < 0.8


@pytest.mark.parametrize(("types", "holds"), [(1, False), (1, True), (2, False)])
def test_knapsack(types, holds):
    rng = np.random.default_rng(3)
    steps = rng.random((CASES, 10, types, SIZES)) ** 3 - 0.05  # neither concave nor rising
    values = steps.cumsum(axis=3) * 10.0 ** rng.integers(-7, 7, (CASES, 1, 1, 1))
    fewest, queue = rng.integers(1, 4, (CASES, 10), np.int32), queues(rng, 10)
    held = (fewest + rng.integers(0, 3, (CASES, 10), np.int32)) * (rng.random((CASES, 10)) < 0.6)
    values[:, :, :, 3:][rng.random(values[:, :, :, 3:].shape) < 0.2] = -np.inf
    free = rng.integers(0, 50 // types, (CASES, types), np.int32)

    def solve(queue, values, fewest, held, free):
        def offer(position, slot):
            return Offer(fewest[slot], values[slot] / (1 + position), 0.0)

        return choose(queue, offer, free, held=held if holds else None)

    chosen = both_forms(solve, queue, np.float32(values), fewest, held, free)
    added = (chosen.gpus - held * holds).sum(axis=1)
    assert (added <= free.sum(axis=1)).all() and (added > 0).mean() > 0.7


@pytest.mark.parametrize(
    "cluster",
    [
        {"nodes": 16, "gpus_per_node": 4, "nodes_per_rack": 4},
        {"nodes": 12, "gpus_per_node": [4, 4, 2, 8], "nodes_per_rack": 5},
        {"nodes": 12, "gpus_per_node": 4, "nodes_per_rack": 3, "gpu_type": ["t4", "v100"]},
        {"nodes": 16, "gpus_per_node": 4, "nodes_per_rack": 2, "racks_per_block": [2, 2]},
        {"nodes": 96, "gpus_per_node": 1, "nodes_per_rack": 8},
    ],
)
def test_place(cluster):
    rng, slots = np.random.default_rng(4), 8
    jobs = [{"num_gpus": 1, "remaining": 10}] * slots
    seen = sj.make_observation(jobs, sj.make_scenario(cluster=cluster))
    has_gpu, types = np.asarray(seen.cluster.has_gpu), len(seen.cluster.gpu_types)
    is_held = rng.random((CASES, *has_gpu.shape)) < rng.random((CASES, 1, 1)) ** 2
    holder = np.where(is_held & has_gpu, rng.integers(0, slots, is_held.shape, np.int32), -1)
    held = (holder.reshape(CASES, 1, -1) == np.arange(slots)[:, None]).sum(axis=2, dtype=np.int32)
    asked = rng.choice(np.int32([0, 0, 1, 2, 3, 4, 8, 13, 24]), held.shape)
    gpus = np.where(rng.random(held.shape) < 0.5, held, asked)
    load = rng.choice(np.float32([0, 0.5, 1]), (CASES, len(seen.link_load)))
    placer, kind = (rng.integers(0, n, (CASES, slots), np.int32) for n in (len(PLACERS), types))

    def place(holder, held, gpus, load, placer, kind):
        def padded(by_job):
            return jnp.pad(by_job, (0, seen.num_slots - slots))

        own = seen.replace(gpu_job=holder, gpus=padded(held), link_load=load)
        return sj.place(own, padded(gpus), NamedPlacer(placer), padded(kind) if types > 1 else None)

    placed = both_forms(place, holder, held, gpus, load, placer[:, 0], kind).reshape(CASES, 1, -1)
    fits = gpus.sum(axis=1) <= has_gpu.sum()
    counts = (placed == np.arange(slots)[:, None]).sum(axis=2)
    assert (counts[fits] == gpus[fits]).all() and fits.mean() > 0.5
