"""Hand-made observations, to test one decision at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import sched_jax as sj
from sched_jax.scenario.simulator import build
from sched_jax.sim import engine
from sched_jax.sim.decisions import observe

SLOTS = 6


@functools.cache
def _empty(scenario, **cluster):
    world, workload = build(sj.make_scenario(scenario, cluster=cluster, knowledge="oracle"))
    arguments = (world, sj.Policy(), workload.source.kinds, jax.random.key(0))
    return observe(world, jax.jit(engine.init, static_argnums=4)(*arguments, SLOTS))


def padded(values, dtype):
    values = np.asarray(values, dtype)
    return jnp.asarray(
        np.concatenate([values, np.ones((SLOTS - len(values), *values.shape[1:]), dtype)])
    )


def observation(requested, *, held=(), scenario="pollux", cluster=None, request=None, **fields):
    """Jobs in order of arrival. `held` gives, for the first few, their GPUs by node."""
    empty = _empty(scenario, **(cluster or {"nodes": 2, "gpus_per_node": 4}))
    gpu_job = np.array(empty.gpu_job)
    for node, bays in enumerate(gpu_job):
        owners = [job for job, counts in enumerate(held) for _ in range(counts[node])]
        bays[: len(owners)] = owners
    request = {"gpus": requested, "min_gpus": requested, "max_gpus": requested} | (request or {})
    present = jnp.arange(SLOTS) < len(requested)

    def typed(like, values):
        return {key: padded(value, getattr(like, key).dtype) for key, value in values.items()}

    defaults = {
        "gpu_job": jnp.asarray(gpu_job),
        "present": present,
        "is_new": present,
        "arrival_rank": jnp.arange(SLOTS),
        "gpus": jnp.array([(gpu_job == slot).sum() for slot in range(SLOTS)]),
        **dict.fromkeys(("run_time", "age", "progress", "pause_left"), jnp.zeros(SLOTS)),
        "request": empty.request.replace(**typed(empty.request, request)),
    }
    return empty.replace(**defaults | typed(empty, fields))


@jax.jit
def decide(policy, seen):
    return policy.decide(policy.init(seen), seen, jax.random.key(0))[1]


def counts(policy, seen):
    gpu_job = np.asarray(decide(policy, seen).gpu_job)
    return [int((gpu_job == slot).sum()) for slot in range(int(seen.present.sum()))]


LINEAR = [1, 2, 3, 4, 5, 6, 7, 8]


def elastic(remaining, scaling, most=8, requested=None, request=None, **fields):
    """Jobs that can use from 1 to `most` GPUs."""
    jobs = len(remaining)
    request = {"min_gpus": [1] * jobs, "max_gpus": [most] * jobs} | (request or {})
    requested = requested or [1] * jobs
    return observation(requested, request=request, remaining=remaining, scaling=scaling, **fields)
