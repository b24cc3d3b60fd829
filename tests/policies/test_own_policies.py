"""Policies as users write them, mistakes included."""

import jax
import jax.numpy as jnp
import pytest

import sched_jax as sj
from sched_jax.workload.catalog import shipped_models

pytestmark = pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")


@pytest.fixture
def scenario(trace_file):
    rows = [("a", 0, 2, 100, 128), ("b", 0, 3, 10, 128)]
    trace = trace_file(rows, "job_id,submit_time,num_gpus,duration,batch_size")
    return sj.make_scenario(
        trace=trace, cluster={"nodes": 2, "gpus_per_node": [1, 2]}, physics="ideal"
    )


def test_a_priority_rule(scenario):
    widest_first = sj.Priority(lambda jobs: -jobs.request.gpus, preemptive=True)
    assert list(sj.compare(scenario, {"widest": widest_first}).jobs.end_time) == [110, 10]


def test_a_random_policy_that_sorts_is_reproducible(scenario):
    class Lottery(sj.Policy):
        def decide(self, memory, seen, key):
            tickets = jnp.where(seen.present, jax.random.uniform(key, seen.gpus.shape), 2)
            winner = jnp.argsort(tickets)[0]
            gpus = jnp.zeros_like(seen.gpus).at[winner].set(seen.request.gpus[winner])
            return memory, sj.Decision(sj.place(seen, gpus), wake_after=1.0)

    first, again, other = (
        sj.compare(scenario, {"lottery": Lottery()}, seed=seed).replicas for seed in (1, 1, 2)
    )
    assert first.equals(again) and not first.equals(other)
    assert first.makespan[0] == 110


class Scripted(sj.Policy):
    """Gives the first job present what it asked for, unless told otherwise."""

    extra_gpus: int = 0
    everyone: bool = False
    batch: float = 128.0
    wake_after: float = jnp.inf
    bay: tuple = (0, 0, -1)  # node, bay and the slot to write there, if not negative

    def decide(self, memory, seen, key):
        chosen = self.everyone | (jnp.arange(seen.num_slots) == jnp.argmax(seen.present))
        gpu_job = sj.place(seen, chosen * jnp.maximum(seen.request.gpus + self.extra_gpus, 0))
        node, bay, slot = self.bay
        gpu_job = jnp.where(slot >= 0, gpu_job.at[node, bay].set(slot), gpu_job)
        batch = jnp.full(seen.num_slots, self.batch)
        return memory, sj.Decision(gpu_job, batch, self.wake_after)


def test_a_new_batch_size_changes_both_the_step_and_the_number_of_steps(scenario):
    model = shipped_models()["imagenet"]

    def run_time(batch):  # on the two GPUs of one node
        compute = model.compute_fixed + model.compute_per_sample * batch / 2
        talk = model.gradient_bytes / 2e9 + model.latency_per_gpu
        step = (compute**model.overlap + talk**model.overlap) ** (1 / model.overlap)
        return step * (1 + model.noise_scale / batch)

    end = sj.compare(scenario, {"p": Scripted(batch=400.0)}).jobs.end_time[0]
    assert end == pytest.approx(100 * run_time(400) / run_time(128), rel=1e-5)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"everyone": True}, "more GPUs than the cluster has"),
        ({"extra_gpus": -1}, "job number 0 a GPU count outside its range"),
        ({"extra_gpus": -9}, "leaves 2 jobs waiting"),
        ({"extra_gpus": -9, "wake_after": 0.0}, "leaves 2 jobs waiting"),
        ({"batch": 1e9}, "batch size outside"),
        ({"wake_after": jnp.nan}, "NaN"),
        ({"bay": (0, 0, 7)}, "slot that holds no job"),
        ({"bay": (0, 0, 10**6)}, "slot that holds no job"),
        ({"bay": (0, 1, 0)}, "GPU that the node does not have"),
    ],
)
def test_a_bad_decision_is_an_error_that_names_the_policy(scenario, mistake, message):
    with pytest.raises(sj.PolicyError, match=f"policy mine .*{message}"):
        sj.compare(scenario, {"mine": Scripted(**mistake)})


def test_a_nan_priority_is_an_error(scenario):
    with pytest.raises(sj.PolicyError, match="NaN"):
        sj.compare(scenario, {"mine": sj.Priority(lambda jobs: jobs.run_time / jobs.age)})


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda seen: seen.gpus, "in place of a Decision"),
        (lambda seen: sj.Decision(seen.gpus), "gpu_job must be integers of shape"),
        (lambda seen: sj.Decision(seen.gpu_job, gpu_stage=seen.gpu_job), "no job has any"),
        (lambda seen: sj.Decision(seen.gpu_job, server_job=seen.gpu_job), "only if, the jobs have"),
    ],
)
def test_a_malformed_decision(scenario, answer, message):
    class Malformed(sj.Policy):
        def decide(self, memory, seen, key):
            return memory, answer(seen)

    with pytest.raises(sj.PolicyError, match=f"policy mine .*{message}"):
        sj.compare(scenario, {"mine": Malformed()})
