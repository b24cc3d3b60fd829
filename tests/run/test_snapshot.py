"""Observations that are built by hand, and single decisions."""

import jax
import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.registry import POLICIES

SMALL = sj.make_scenario(cluster={"nodes": 2, "gpus_per_node": 4})
JOBS = [
    {"num_gpus": 4, "remaining": 9000, "progress": 100, "nodes": [0, 0, 1, 1], "model": "bert"},
    {"num_gpus": 2, "remaining": 60, "min_gpus": 1, "max_gpus": 3, "scaling": [0.5, 1, 1.25]},
    {"num_gpus": 6, "remaining": 300, "age": 50, "priority": 3, "max_gpus": 8},
]


@pytest.fixture(scope="module")
def seen():
    return sj.make_observation(JOBS, SMALL)


def counts(decision):
    return [int((decision.gpu_job == slot).sum()) for slot in range(len(JOBS))]


def test_it_shows_the_jobs_as_given(seen):
    assert seen.gpu_job.tolist() == [[0, 0, -1, -1], [0, 0, -1, -1]]
    assert seen.gpus.tolist() == [4, 0, 0] and seen.free_gpus.tolist() == [2, 2]
    assert seen.remaining.tolist() == [9000, 60, 300] and seen.gpu_time.tolist() == [400, 0, 0]
    assert seen.age.tolist() == [100, 0, 50] and seen.arrival_rank.tolist() == [0, 2, 1]
    assert seen.request.priority.tolist() == [1, 1, 3] and seen.now == 100
    assert (
        seen.scaling[1].tolist() == [0.5, 1, 1.25] and 1 == seen.scaling[2, 0] != seen.scaling[2, 2]
    )
    assert seen.models[seen.request.model[0]] == "bert"
    # The running job would fit one node, so it is slowed by the two NICs that it loads.
    assert 0 < seen.speed[0] < 1 and (seen.link_load[:2] > 0).all() and not seen.speed[1:].any()


def test_a_data_frame_gives_the_same(seen):
    same = jax.tree.map(np.array_equal, sj.make_observation(pd.DataFrame(JOBS), SMALL), seen)
    assert all(jax.tree.leaves(same))


def test_decisions_follow_the_policy_also_under_vmap(seen):
    expected = {"fifo": [4, 0, 0], "fifo_skip": [4, 2, 0], "srtf": [0, 2, 6]}
    assert {name: counts(sj.decide(name, seen)) for name in expected} == expected
    policies = sj.stack([sj.make_policy(name) for name in expected])
    batch = jax.jit(jax.vmap(lambda policy: sj.decide(policy, seen)))(policies)
    assert (batch.gpu_job == 2).sum(axis=(1, 2)).tolist() == [0, 0, 6]


@pytest.mark.slow
@pytest.mark.parametrize("name", POLICIES)
def test_every_built_in_policy_decides_feasibly(seen, name):
    decision = sj.decide(name, seen)
    gpus = np.array(counts(decision))
    assert gpus.any() and np.isin(decision.gpu_job, [-1, 0, 1, 2]).all()
    assert ((gpus == 0) | (gpus >= seen.request.min_gpus) & (gpus <= seen.request.max_gpus)).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"remainig": 5}, "key of job 1 'remainig' .did you mean 'remaining'"),
        ({"remaining": None}, "job 1 needs remaining"),
        ({"remaining": -1}, "job 1's remaining must be between"),
        ({"num_gpus": 9}, "job 1's num_gpus must be between 1 and 8"),
        ({"num_gpus": 1.5}, "job 1's num_gpus must be a whole number"),
        ({"nodes": [0]}, "the node of each of its 4 GPUs, but lists 1"),
        ({"nodes": [2, 0, 0, 1]}, "nodes must be between 0 and 1"),
        ({"nodes": [0, 0, 0, 1]}, "job 1 asks for more of node 0 than its 4 GPUs"),
        ({"scaling": [1, 2]}, "from its min_gpus, 4, to its max_gpus, 4, but lists 2"),
        ({"min_gpus": 5}, "^jobs, row 1.* min_gpus 5 above"),
        ({"model": "bret"}, "did you mean 'bert'"),
    ],
)
def test_a_bad_job_is_named(changes, message):
    with pytest.raises(sj.InputError, match=message):
        sj.make_observation([JOBS[0], {"num_gpus": 4, "remaining": 5} | changes], SMALL)


def test_other_bad_arguments_are_refused(seen):
    class Forgetful(sj.Policy):
        def decide(self, memory, seen, key):
            return sj.Decision(seen.gpu_job)

    for jobs in ([], {"num_gpus": [1]}, [4]):
        with pytest.raises(sj.InputError, match="jobs must be"):
            sj.make_observation(jobs)
    with pytest.raises(sj.InputError, match="takes a Policy or its name"):
        sj.decide(seen, "fifo")
    with pytest.raises(sj.InputError, match="takes one Observation"):
        sj.decide("fifo", JOBS)
    with pytest.raises(sj.PolicyError, match="its memory and a Decision"):
        sj.decide(Forgetful(), seen)
