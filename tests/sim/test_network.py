"""Step times and contention, worked by hand.

The toy model computes for 1 s a step whatever its batch, does not overlap, and has 1 GB of
gradients. Links carry 10 GB/s inside a node, 2 GB/s at a NIC and 1 GB/s at an uplink.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sched_jax.cluster.spec import ClusterSpec
from sched_jax.errors import InputError
from sched_jax.scenario.building import make_scenario
from sched_jax.scenario.provenance import describe, differing_setting
from sched_jax.scenario.simulator import build
from sched_jax.sim.interface import Services
from sched_jax.sim.job_models import Ring
from sched_jax.sim.network import placed_rates
from sched_jax.sim.physics import SHARING_RULES, Physics
from sched_jax.sim.state import World
from sched_jax.sim.window import empty_slots
from sched_jax.workload.catalog import shipped_models, to_profiles

SPEC = ClusterSpec(
    nodes=4, gpus_per_node=4, nodes_per_rack=2, inside_node_gbps=80, nic_gbps=16, uplink_gbps=8
)
TOY = dataclasses.replace(
    shipped_models()["cifar10"],
    compute_fixed=1,
    compute_per_sample=0,
    solo_factor=1,
    gradient_bytes=1e9,
    latency_per_gpu=0,
    latency_per_node=0,
    overlap=1,
    max_local_batch=64,
    least_steps=1,
    noise_scale=0,
    gpu_speed={"fast": 1, "t4": 1, "slow": 0.5},
)


def rates_of(*placements, cluster=None, contention=1.0, sharing="queue", batch=64.0, **model):
    """Each placement lists one job's GPUs by node. Work is one step, so speed is steps a second."""
    cluster = cluster or SPEC.build()
    profiles = to_profiles({"toy": dataclasses.replace(TOY, **model)}, cluster.gpu_types)
    world = World(cluster, Ring(), profiles, Physics(contention=contention, sharing=sharing), 1)
    slots = empty_slots(world, Services(), build(make_scenario())[1].source.kinds, 4)
    gpu_job = np.full((4, 4), -1, np.int32)
    for node in range(4):
        owners = [job for job, counts in enumerate(placements) for _ in range(counts[node])]
        gpu_job[node, : len(owners)] = owners
    slots = slots.replace(
        facts=slots.facts.replace(profile=jax.tree.map(lambda x: x.repeat(4, 0), profiles)),
        gpus=jnp.array([(gpu_job == job).sum() for job in range(4)]),
        batch_size=jnp.full(4, batch),
    )
    return jax.jit(placed_rates)(world, slots, gpu_job)


def step_times(*placements, **options):
    speed = np.asarray(rates_of(*placements, **options).speed)[: len(placements)]
    return pytest.approx(list(1 / speed), rel=2e-5)


def test_one_gpu_sends_nothing():
    assert step_times([1, 0, 0, 0]) == [1]


def test_one_gpu_has_its_own_time_for_a_sample():
    assert step_times([1, 0, 0, 0], compute_per_sample=1 / 64, solo_factor=0.5) == [1.5]


def test_one_node():
    assert step_times([4, 0, 0, 0]) == [1 + 1.5 / 10]  # a ring of four moves 2 * 3/4 GB


def test_two_nodes():
    assert step_times([2, 2, 0, 0]) == [1 + 1.5 / 2]


def test_two_racks():
    assert step_times([2, 0, 2, 0]) == [1 + 1.5 / 1]


@pytest.mark.parametrize("sharing", SHARING_RULES)
def test_two_jobs_on_one_uplink(sharing):
    # Alone, the first sends for 1 s of 2 and the second for 1.5 s of 2.5.
    both = ([1, 0, 1, 0], [0, 2, 0, 2])
    for strength in (0.0, 0.5, 1.0, 2.0):
        expected = [1 + 1 * (1 + strength * 0.6), 1 + 1.5 * (1 + strength * 0.5)]
        assert step_times(*both, contention=strength, sharing=sharing) == expected
    assert np.asarray(rates_of(*both).link_load) == pytest.approx(
        [0.5, 0.6, 0.5, 0.6, 1.1, 1.1], rel=1e-5
    )


def test_two_jobs_on_one_nic():
    assert step_times([1, 1, 0, 0], [1, 1, 0, 0]) == [1 + 0.5 * (1 + 1 / 3)] * 2


def test_three_jobs_on_one_uplink():
    # Each sends for half its step. Of two such jobs, one sends 2/5 of the time and both 2/5.
    three = [[1, 0, 1, 0]] * 3
    assert step_times(*three) == [1 + 1 * (1 + 1.2)] * 3
    assert step_times(*three, sharing="additive") == [1 + 1 * (1 + 0.5 + 0.5)] * 3


def test_a_wide_uplink_has_room_for_two_jobs():
    wide = dataclasses.replace(SPEC, uplink_gbps=48).build()
    assert step_times([1, 0, 1, 0], [0, 1, 0, 1], cluster=wide) == [1.5, 1.5]


def test_an_unknown_rule_is_refused():
    with pytest.raises(InputError, match=r"unknown physics\.sharing 'fair'; choose from: queue"):
        make_scenario(physics={"sharing": "fair"})


@pytest.mark.parametrize(
    ("physics", "differing"),
    [({}, "physics"), ({"sharing": "additive"}, None), ({"network": False}, None)],
)
def test_a_stored_run_without_the_key_had_the_additive_rule(physics, differing):
    config = describe(make_scenario(physics=physics), {}, {})
    older = {key: value for key, value in config["physics"].items() if key != "sharing"}
    assert differing_setting(config | {"physics": older}, config) == differing


def test_jobs_on_other_links_do_not_meet():
    assert step_times([1, 1, 0, 0], [0, 0, 1, 1], [2, 0, 0, 0]) == [1.5, 1.5, 1.1]


def test_a_link_never_carries_more_than_its_capacity():
    # With full overlap the two send for 2/3 and all of their steps. Their shares alone would give
    # steps of 2 s and 2.5 s, and so 1.1 GB/s on the uplink.
    both = ([1, 0, 1, 0], [0, 2, 0, 2])
    assert step_times(*both, compute_fixed=1.5, overlap=1e6) == [2 * 1.1, 2.5 * 1.1]


def test_overlap_latency_and_batch():
    # Four GPUs on two nodes: 16 samples each; 0.75 s of transfer, 3 GPU hops and 1 node hop.
    model = {"compute_per_sample": 0.125, "latency_per_gpu": 1, "latency_per_node": 0.25}
    assert step_times([2, 2, 0, 0], overlap=2, **model) == [np.hypot(3, 4)]


def test_gradient_accumulation():
    # 150 samples a GPU make three micro-batches of 50; only the last one synchronises.
    assert step_times([2, 0, 0, 0], batch=300.0, compute_per_sample=0.02) == [3 * 2 + 0.1]


def test_the_slowest_gpu_sets_the_pace():
    mixed = dataclasses.replace(SPEC, gpu_type=["fast", "slow", "fast", "fast"]).build()
    assert step_times([1, 1, 0, 0], [0, 0, 1, 1], cluster=mixed) == [2.5, 1.5]


def test_bytes_across_nodes_and_racks():
    rates = rates_of([1, 1, 2, 0])  # three of the ring's edges leave a node, and two a rack
    assert float(rates.node_bytes[0]) == pytest.approx(3 * 1.5e9 / 2.5)
    assert float(rates.rack_bytes[0]) == pytest.approx(2 * 1.5e9 / 2.5)


def test_a_measured_matrix_caps_its_pair():
    cluster = SPEC.build()
    measured = jnp.full((4, 4), 9e9).at[0, 1].set(0.25e9)
    cluster = cluster.replace(topology=cluster.topology.replace(measured=measured))
    assert step_times([1, 1, 0, 0], [0, 0, 1, 1], cluster=cluster) == [5, 1.5]
    assert float(cluster.topology.bandwidth[0, 1]) == 0.25e9


def test_bandwidth_matrix():
    expected = [[10, 2, 1, 1], [2, 10, 1, 1], [1, 1, 10, 2], [1, 1, 2, 10]]
    np.testing.assert_allclose(SPEC.build().topology.bandwidth / 1e9, expected)


def test_best_case_on_uneven_nodes():
    cluster = dataclasses.replace(SPEC, gpus_per_node=[2, 8, 4, 0]).build()
    nodes, bandwidth = cluster.best_case(jnp.array([8, 9, 11, 14]))
    assert nodes.tolist() == [1, 2, 2, 3]
    assert (bandwidth / 1e9).tolist() == pytest.approx([10, 2, 1, 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes": 0}, "cluster.nodes"),
        ({"nodes": 2.5}, "whole number"),
        ({"gpus_per_node": 0}, "between 1 and 1,048,576"),
        ({"nodes": 16384, "gpus_per_node": 65}, "between 1 and 1,048,576"),
        ({"gpu_type": ["t4", "a100", "v100"]}, "do not divide 4 nodes"),
        ({"nic_gbps": "fast"}, "cluster.nic_gbps must be a number"),
    ],
)
def test_bad_clusters(change, message):
    with pytest.raises(InputError, match=message):
        dataclasses.replace(SPEC, **change).build()
