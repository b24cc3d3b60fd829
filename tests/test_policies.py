"""One decision of each policy and placer, worked by hand, on 8 GPUs unless stated."""

import jax
import jax.numpy as jnp
import pytest
from observations import counts, decide, observation, padded

import sched_jax as sj


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("fifo", [4, 0, 0, 0, 0]),
        ("fifo_skip", [4, 0, 3, 0, 1]),
        ("sjf", [4, 0, 0, 2, 0]),
        ("sjf_skip", [4, 0, 0, 2, 1]),
        ("srtf", [0, 6, 0, 2, 0]),
        ("srsf", [0, 0, 3, 2, 1]),
    ],
)
def test_priority_rules(name, expected):
    seen = observation([4, 6, 3, 2, 1], held=[[4, 0]], remaining=[90, 20, 30, 10, 50])
    assert counts(sj.make_policy(name), seen) == expected


def test_tiresias_serves_the_least_served_and_wakes_at_the_next_demotion():
    seen = observation([4, 4, 4], run_time=[1000, 0, 800])
    assert counts(sj.make_policy("tiresias"), seen) == [0, 4, 4]
    assert decide(sj.make_policy("tiresias"), seen).wake_after == 12.5
    assert decide(sj.make_policy("tiresias", whole_seconds=True), seen).wake_after == 13
    assert counts(sj.make_policy("tiresias", count_gpus=False), seen) == [4, 4, 0]


def elastic(remaining, scaling, most=8):
    jobs = len(remaining)
    request = {"min_gpus": [1] * jobs, "max_gpus": [most] * jobs}
    return observation([1] * jobs, request=request, remaining=remaining, scaling=scaling)


def test_optimus_follows_marginal_gain():
    linear = [1, 2, 3, 4, 5, 6, 7, 8]
    # Gains: 300, 100, 50, 30, 20 for the long job, and 50, 16.7 for the short one.
    assert counts(sj.make_policy("optimus"), elastic([600, 100], [linear] * 2)) == [6, 2]
    assert counts(sj.make_policy("optimus"), elastic([600, 100], [linear] * 2, most=3)) == [3, 3]


def test_optimus_stops_where_one_more_gpu_does_not_help():
    assert counts(sj.make_policy("optimus"), elastic([100], [[1, 2, 1.9, 4, 5, 6, 7, 8]])) == [2]


def placed(placer, gpus, held, **cluster):
    """Where a new job goes, on two racks of two nodes of four."""
    sizes = [*map(sum, held), gpus]
    speeds = {"gpu_speed": [[1, 2]] * len(sizes)} if "gpu_type" in cluster else {}
    cluster = {"nodes": 4, "gpus_per_node": 4, "nodes_per_rack": 2} | cluster
    seen = observation(sizes, held=held, cluster=cluster, **speeds)
    gpu_job = jax.jit(sj.place, static_argnums=2)(seen, padded(sizes, "int32"), placer)
    assert (jnp.where(seen.gpu_job >= 0, gpu_job, -1) == seen.gpu_job).all()
    return (gpu_job == len(held)).sum(axis=1).tolist()


@pytest.mark.parametrize(
    ("placer", "two", "six"),
    [
        ("pack", [0, 0, 2, 0], [4, 0, 2, 0]),
        ("emptiest", [2, 0, 0, 0], [4, 0, 0, 2]),
        ("spread", [1, 0, 0, 1], [2, 1, 1, 2]),
        ("topology", [0, 0, 2, 0], [0, 0, 2, 4]),
    ],
)
def test_placers(placer, two, six):
    held = [[0, 3, 2, 0]]  # leaves 4, 1, 2 and 4 free
    assert placed(placer, 2, held) == two
    assert placed(placer, 6, held) == six


def test_the_topology_placer_prefers_one_fast_type():
    mixed = {"gpu_type": ("t4", "a100")}
    assert placed("topology", 2, [[2, 0, 0, 0]], **mixed) == [0, 0, 2, 0]
    assert placed("topology", 7, [[0, 0, 2, 0]], **mixed) == [4, 3, 0, 0]


@pytest.mark.parametrize(
    ("name", "knobs", "message"),
    [
        ("strf", {}, "did you mean 'srtf'"),
        ("fifo", {"placr": "pack"}, "unknown knob of fifo 'placr'"),
        ("fifo", {"placer": "tight"}, "unknown placer 'tight'"),
        ("tiresias", {"thresholds": [5, 1]}, "ascending"),
        ("tiresias", {"whole_seconds": "yes"}, "true or false"),
    ],
)
def test_bad_knobs(name, knobs, message):
    with pytest.raises(sj.InputError, match=message):
        sj.make_policy(name, **knobs)
