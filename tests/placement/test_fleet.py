"""Clusters of 65,536 GPUs and more, which are placed and counted a part at a time."""

import numpy as np
import pytest

import sched_jax as sj

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")]
OPTIMISED = True


def test_a_fleet_gives_the_schedule_of_a_small_cluster_with_jobs_in_proportion(trace_file):
    rng, ends = np.random.default_rng(0), []
    submit, gpus, duration = rng.integers([[0], [1], [50]], [[2000], [65], [900]], (3, 40))
    gpus[0] = 64
    # The larger has a job of over 65,535 GPUs, and a last pod that is not full.
    for nodes, factor in ((8, 1), (1030, 1030)):
        rows = zip(range(40), submit, gpus * factor, duration, strict=True)
        cluster = {"nodes": nodes, "gpus_per_node": 64 * factor // nodes}
        scenario = sj.make_scenario(trace=trace_file(rows), physics="ideal", cluster=cluster)
        results = sj.compare(scenario, ["srtf"])
        assert results.replicas["restarts"][0] > 0.1
        ends.append(results.jobs["end_time"])
        assert 0 < results.replicas["fragmentation"][0] < 0.2
    np.testing.assert_allclose(*ends, rtol=1e-6)


def test_a_job_on_a_fleet_is_packed_into_few_nodes_and_racks_of_the_fastest_type():
    cluster = {"nodes": 8192, "gpus_per_node": 8, "nodes_per_rack": 16, "gpu_type": ["t4", "a100"]}
    jobs = [{"num_gpus": gpus, "remaining": 100} for gpus in (4, 128, 3000, 2)]
    seen = sj.make_observation(jobs, sj.make_scenario(cluster=cluster))
    gpu_job = np.asarray(sj.decide("fifo", seen).gpu_job)
    nodes = [np.nonzero(gpu_job == slot)[0] for slot in range(4)]
    assert [len(own) for own in nodes] == [4, 128, 3000, 2]
    assert [len(set(own)) for own in nodes] == [1, 16, 375, 1]
    assert len(set(nodes[1] // 16)) == 1 and min(map(min, nodes)) >= 4096


class LastGpuToNobody(sj.Policy):
    def decide(self, memory, observation, key):
        return memory, sj.Decision(observation.gpu_job.at[-1, -1].set(observation.num_slots))


def test_a_fault_in_one_gpu_of_a_fleet_is_found():
    scenario = sj.make_scenario(cluster={"nodes": 8193, "gpus_per_node": 8}, physics="ideal")
    with pytest.raises(sj.PolicyError, match="a slot that holds no job"):
        sj.compare(scenario, {"stray": LastGpuToNobody()}, replicas=1)
