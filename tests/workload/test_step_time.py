"""A user's own formula for the time of a training step."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import sched_jax as sj


class Linear(sj.StepTimeModel):
    """A second of compute that GPUs share evenly, and a gigabyte to send between nodes."""

    compute: float = 1.0

    def step_bytes(self, job):
        return jnp.where(job.nodes > 1, 1e9, 0)

    def step_seconds(self, job, bandwidth):
        return self.compute / job.gpus + self.step_bytes(job) / bandwidth


def test_it_sets_the_speed_under_a_placement():
    trace = pd.DataFrame({"job_id": ["a"], "submit_time": 0, "num_gpus": 2, "duration": 100})
    scenario = sj.make_scenario(
        trace=trace,
        cluster={"nodes": 2, "nic_gbps": 8},
        physics={"pause": 0},
        workload={"step_time": Linear()},
    )
    policies = {name: sj.make_policy("fifo", placer=name) for name in ("pack", "spread")}
    results = sj.compare(scenario, policies)
    np.testing.assert_allclose(results.jobs["end_time"], [100, 300], rtol=1e-5)  # 0.5 s, 1.5 s
    np.testing.assert_allclose(results.replicas["cross_node_bytes"], [0, 200 * 2e9], rtol=1e-5)
    assert results.run["config"]["workload"]["step_time"]["compute"] == 1


def test_it_sets_the_speeds_at_other_sizes_that_policies_see():
    job = {"num_gpus": 2, "remaining": 60, "min_gpus": 1, "max_gpus": 4}
    seen = sj.make_observation([job], sj.make_scenario(workload={"step_time": Linear()}))
    np.testing.assert_allclose(seen.scaling[0], [0.5, 1, 1.5, 2], rtol=1e-5)


@pytest.mark.slow
def test_the_base_class_is_the_built_in_ring():
    workloads = [{"jobs": 32}, {"jobs": 32, "step_time": sj.StepTimeModel()}]
    ends = [
        sj.compare(sj.make_scenario(workload=workload), ["optimus"], replicas=4).jobs["end_time"]
        for workload in workloads
    ]
    np.testing.assert_allclose(*ends, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "model", "message"),
    [
        ("pollux", Linear, "must be an instance of StepTimeModel"),
        ("pollux", Linear(np.ones(3)), "fields must be numbers"),
        ("pollux", Linear(-1.0), "is not a number above 0"),
        ("pipeline", Linear(), "does not apply to pipelines"),
    ],
)
def test_a_mistake_is_named(name, model, message):
    with pytest.raises(sj.InputError, match=message):
        sj.make_sim(sj.make_scenario(name, workload={"step_time": model}))
