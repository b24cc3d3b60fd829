"""The batched methods against exact solvers, on small cases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from observations import observation
from scipy.optimize import LinearConstraint, linprog, milp
from scipy.optimize import nnls as exact_nnls

import sched_jax as sj
from sched_jax.estimate.nnls import nnls
from sched_jax.policies.knapsack import Offer, choose
from sched_jax.policies.queue import Queue

OPTIMISED = True
JOBS, SIZES = 6, np.arange(1, 9)


@jax.jit
def greedy(values, capacity, prices):
    queue = Queue(jnp.arange(JOBS), jnp.int32(JOBS), jnp.ones(JOBS, bool))
    return choose(
        queue, lambda _, slot: Offer(jnp.int32(SIZES[0]), values[slot], 0.0), capacity, prices
    )


def share_of_optimum(values, capacity, prices):
    types = len(capacity)
    choice = jax.device_get(
        greedy(values, np.array(capacity, np.int32), np.array(prices, np.float32))
    )
    assert (np.bincount(choice.gpu_type, choice.gpus, types) <= capacity).all()
    got = (values[np.arange(JOBS), choice.gpu_type, choice.gpus - 1] * (choice.gpus > 0)).sum()
    one_each = LinearConstraint(np.kron(np.eye(JOBS), np.ones(types * len(SIZES))), ub=1)
    fits = LinearConstraint(np.tile(np.kron(np.eye(types), SIZES), JOBS), ub=capacity)
    best = milp(-values.ravel(), constraints=[one_each, fits], integrality=1, bounds=(0, 1))
    return got / -best.fun


def concave(rng):
    return rng.uniform(0.5, 2, (JOBS, 1, 1)) * SIZES ** rng.uniform(0.2, 0.9, (JOBS, 1, 1))


def like_a_scheduler(rng):
    """A dip past one node of four, and a bonus for the size held."""
    held = rng.integers(0, 6, (JOBS, 1, 1))
    return concave(rng) * np.where(SIZES > 4, 0.85, 1) * np.where(held == SIZES, 1.15, 1)


def test_the_knapsack_is_exact_on_concave_values():
    rng = np.random.default_rng(0)
    shares = [share_of_optimum(concave(rng), [20], [1]) for _ in range(20)]
    assert shares == pytest.approx([1] * 20, abs=2e-4)


def test_the_knapsack_is_near_the_optimum_with_dips_and_restart_penalties():
    rng = np.random.default_rng(1)
    shares = [share_of_optimum(like_a_scheduler(rng), [20], [1]) for _ in range(50)]
    print(len(shares), np.round([np.mean(shares), min(shares)], 3))
    assert np.mean(shares) > 0.995 and min(shares) > 0.97


def test_the_knapsack_is_near_the_optimum_on_two_gpu_types():
    rng, shares = np.random.default_rng(2), []
    for _ in range(50):
        speeds = np.stack([np.ones(JOBS), rng.uniform(0.4, 0.9, JOBS)], axis=1)
        values = like_a_scheduler(rng) * speeds[:, :, None]
        shares.append(share_of_optimum(values, [10, 10], speeds.mean(axis=0)))
    print(len(shares), np.round([np.mean(shares), min(shares)], 3))
    assert np.mean(shares) > 0.96 and min(shares) > 0.88


@jax.jit
def gavel_throughputs(seen):
    gavel = sj.make_policy("gavel")

    def one_round(carry, number):
        memory, gpu_job = carry
        held = (gpu_job == jnp.arange(JOBS)[:, None, None]).sum(axis=2)  # by node, and so by type
        now = seen.replace(age=jnp.full(JOBS, 360.0) * number, is_new=seen.is_new & (number == 0))
        now = now.replace(gpu_job=gpu_job, gpus=held.sum(axis=1))
        memory, decision = gavel.decide(memory, now, None)
        worth = (held * seen.gpu_speed).sum(axis=1) / seen.gpu_speed.mean(axis=1)
        return (memory, decision.gpu_job), worth

    start = (gavel.init(seen), seen.gpu_job)
    return jax.lax.scan(one_round, start, jnp.arange(301))[1][1:].mean(axis=0)


def test_gavel_approaches_the_linear_programs_max_min():
    rng, shares = np.random.default_rng(3), []
    cluster = {"nodes": 2, "gpus_per_node": 4, "gpu_type": ("t4", "a100")}
    for _ in range(20):
        gpus = rng.choice([2, 4], JOBS)
        speeds = np.stack([np.ones(JOBS), rng.uniform(1, 4, JOBS)], axis=1)
        seen = observation(gpus, cluster=cluster, gpu_speed=speeds)
        worth = gpus[:, None] * speeds / speeds.mean(axis=1, keepdims=True)
        # The unknowns are each job's share of time on each type, and the least throughput.
        by_job = np.kron(np.eye(JOBS), [1, 1])
        rows = np.vstack([-by_job * worth.ravel(), by_job, np.kron(gpus, np.eye(2))])
        rows = np.column_stack([rows, [1] * JOBS + [0] * (JOBS + 2)])
        best = linprog([0] * 2 * JOBS + [-1], rows, [0] * JOBS + [1] * JOBS + [4, 4])
        shares.append(float(gavel_throughputs(seen).min()) / -best.fun)
    print(len(shares), np.round([np.mean(shares), min(shares)], 3))
    assert np.mean(shares) > 0.9 and min(shares) > 0.8 and max(shares) <= 1


def test_nnls_matches_scipy():
    rng = np.random.default_rng(4)
    for _ in range(50):
        rows = rng.uniform(0, 1, (9, 5)) * 10 ** rng.uniform(-2, 2, 5)
        target = rows @ (rng.normal(0.5, 1, 5) / rows.mean(axis=0)) + rng.normal(0, 0.1, 9)
        got = np.asarray(jax.jit(nnls)(rows.T @ rows, rows.T @ target))
        assert (got >= 0).all()
        np.testing.assert_allclose(rows @ got, rows @ exact_nnls(rows, target)[0], atol=5e-3)
