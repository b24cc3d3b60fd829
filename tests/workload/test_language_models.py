"""Jobs with data, tensor and pipeline parallelism."""

import jax
import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.scenario.simulator import build
from sched_jax.sim import engine
from sched_jax.sim.network import placed_rates
from sched_jax.workload import layouts
from sched_jax.workload.hybrid import Hybrid
from sched_jax.workload.language_models import fitting_layouts
from sched_jax.workload.mapping import heavy_edge
from sched_jax.workload.pipeline import Wiring

# A NIC moves 10 GB a second, a rack's uplink 5 and a node's NVLink 100.
CLUSTER = {"nodes": 4, "gpus_per_node": 4, "nodes_per_rack": 2}
CLUSTER |= {"nic_gbps": 80, "uplink_gbps": 40, "inside_node_gbps": 800}
SCENARIO = sj.make_scenario("llm", cluster=CLUSTER, knowledge="oracle")


def by_stage(*values, otherwise=0):
    return np.pad(values, (0, 8 - len(values)), constant_values=otherwise)


# Two stages of two tensor groups of two GPUs. In a step a GPU computes for 1 s, and sends 50 GB to
# its group, 20 GB of gradients and 5 GB to the other stage.
JOB = Hybrid(
    replicas=np.int32(by_stage(4, 4)),
    compute=np.float32(by_stage(1, 1)),
    activation_bytes=np.float32(by_stage(5e9, 5e9)),
    parameter_bytes=np.float32(by_stage(20e9, 20e9)),
    gpu_speed=np.ones(1, np.float32),
    best_seconds=np.float32(1),
    tensor_bytes=np.float32(by_stage(50e9, 50e9)),
    tensor_degree=np.int32(by_stage(2, 2, otherwise=1)),
)


@jax.jit
def rates_of(world, slots, gpu_stage):
    return placed_rates(world, slots, jax.numpy.minimum(gpu_stage, 0), gpu_stage=gpu_stage.clip(0))


@pytest.fixture(scope="module")
def running():
    world, workload = build(SCENARIO)
    jobs = jax.tree.map(lambda array: array[:1], workload.table)
    slots = engine.init(world, sj.Policy(), jobs, jax.random.key(0), 1).slots
    profiles = jax.tree.map(lambda array: array[None], JOB)
    request = slots.facts.request.replace(model=np.int32([0]))
    facts = slots.facts.replace(profile=profiles, request=request)
    return world.replace(profiles=profiles), slots.replace(gpus=np.int32([8]), facts=facts)


@pytest.mark.parametrize(
    ("stages", "seconds", "rack_gb"),
    [
        # A stage on each node: only the activations of four GPUs leave it.
        ([[0] * 4, [1] * 4, [], []], 1 + (50 + 20) / 100 + 20 / 10, 0),
        # The same across racks, whose uplinks are half as fast.
        ([[0] * 4, [], [1] * 4, []], 1 + (50 + 20) / 100 + 20 / 5, 2 * 20),
        # A copy of the model on each node: four rings of gradients leave it.
        ([[0, 0, 1, 1], [0, 0, 1, 1], [], []], 1 + (50 + 5) / 100 + 80 / 10, 0),
        # Tensor groups that are split send their 50 GB over the NIC too.
        ([[0, 0, 0, 1], [0, 1, 1, 1], [], []], 1 + (50 + 5) / 100 + (2 * 70 + 10) / 10, 0),
    ],
)
def test_each_kind_of_traffic_loads_the_links_that_it_crosses(running, stages, seconds, rack_gb):
    gpu_stage = np.int32([node + [-1] * (4 - len(node)) for node in stages])
    rates = rates_of(*running, gpu_stage)
    assert 1 / rates.speed[0] == pytest.approx(seconds, rel=1e-4)
    assert rates.rack_bytes[0] * seconds == pytest.approx(rack_gb * 1e9, rel=1e-4)


@pytest.mark.parametrize("offers", [[4, 4, 0, 0], [2, 2, 2, 2], [4, 2, 0, 2]])
def test_heavy_edge_keeps_tensor_groups_whole(offers):
    wiring = Wiring.of(SCENARIO.cluster.build(), False)
    counts = np.asarray(jax.jit(heavy_edge)(JOB, np.int32(offers), wiring))
    assert counts.sum(axis=1).tolist() == offers and not (counts % 2).any()


def test_memory_and_the_nvlink_domain_decide_the_layouts():
    on_8, on_72 = fitting_layouts(128, 8), fitting_layouts(144, 72)
    assert on_8.tp.max() == 8 < on_72.tp.max()
    fewest = on_8.groupby("model")["gpus"].min()
    # With Adam, a parameter takes at least 16 bytes.
    assert fewest["1B"] == 1 and fewest["8B"] >= 8 * 16 / 80 and fewest["80B"] >= 80 * 16 / 80


def test_the_bytes_of_a_layout_worked_by_hand():
    run = {"layers": 4, "hidden": 10, "feed_forward": 80, "vocabulary": 100, "embeddings": 1}
    run |= {"dp": 2, "tp": 2, "pp": 2, "sequence": 8, "global_batch": 6}
    job = layouts.to_hybrids(pd.DataFrame([run | {"interleave": 1, "recomputes": 0}]), np.ones(1))
    activations = 2 * 3 * 8 * 10  # bytes, sequences of a copy, tokens, width
    assert job.activation_bytes[0, 0] == activations / 2
    assert job.tensor_bytes[0, 0] == 2 * 4 * activations  # two layers of four all-reduces
    assert job.parameter_bytes[0, 0] == 2 * (4 * 12 * 10**2 + 100 * 10) / 4
