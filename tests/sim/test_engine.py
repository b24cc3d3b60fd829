"""The engine against hand-worked schedules, queueing theory and an independent simulator."""

import math

import numpy as np
import pytest
from numpy_simulator import Job, Simulator, rigid_end_times

import sched_jax as sj
from sched_jax.workload.catalog import shipped_models

OPTIMISED = True
pytestmark = pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")
SMALL = {"nodes": 4, "gpus_per_node": 2, "nodes_per_rack": 2}


@pytest.fixture
def run(trace_file):
    def run(rows, policy, physics, **knobs):
        scenario = sj.make_scenario(
            "pollux", trace=trace_file(rows), cluster=SMALL, physics=physics
        )
        return sj.compare(scenario, {policy: sj.make_policy(policy, **knobs)})

    return run


def test_an_ideally_placed_job_takes_exactly_its_duration(run):
    rows = [("a", 0, 2, 1234.5), ("b", 2000, 4, 777), ("c", 3000, 8, 1e6)]
    jobs = run(rows, "srtf", {"pause": 0}).jobs
    assert list(jobs.end_time - jobs.submit_time) == [1234.5, 777, 1e6]


def test_a_job_takes_longer_when_spread_and_longer_still_when_contended(run):
    rows = [("alone", 0, 2, 1000), ("b", 9000, 4, 1000), ("c", 9000, 4, 1000)]
    alone, *together = run(rows, "srtf", {"pause": 0}, placer="spread").jobs.end_time
    _, *apart = run(rows, "srtf", {"pause": 0, "contention": 0}, placer="spread").jobs.end_time
    assert alone > 1001
    assert min(together) > max(apart) + 1 > 10_002


def test_preemption_costs_a_pause_and_an_undisturbed_job_none(run):
    rows = [("long", 0, 6, 1000), ("calm", 0, 2, 500), ("short", 130, 6, 50)]
    results = run(rows, "srtf", {"pause": 30, "network": False})
    # long trains from 30 to 130; short holds its GPUs until 210; long resumes at 240.
    assert list(results.jobs.end_time) == [1140, 530, 210]
    metrics = results.replicas.iloc[0]
    assert metrics.restarts == pytest.approx(1 / 3)
    assert metrics.mean_wait == pytest.approx(80 / 3)


def test_rounds_delay_decisions_but_not_completions(run):
    rows = [("a", 0, 8, 70), ("b", 10, 8, 50), ("c", 100_001, 1, 5)]
    jobs = run(rows, "srtf", {"preset": "ideal", "round": 60}).jobs
    # At 60 a has 10 s left and goes on; its GPUs then idle until 120.
    assert list(jobs.start_time) == [0, 120, 100_020]
    assert list(jobs.end_time) == [70, 170, 100_025]


def test_at_one_instant_completions_and_all_arrivals_precede_the_decision(run):
    rows = [("a", 0.1, 8, 0.2), ("long", 0.3, 8, 9), ("short", 0.3, 8, 1)]
    results = run(rows, "srtf", "ideal")
    assert list(results.jobs.start_time) == pytest.approx([0, 1.2, 0.2], abs=1e-6)
    assert results.replicas.restarts[0] == 0


def test_time_keeps_milliseconds_after_decades(run):
    rows = [("a", 0, 1, 1), ("b", 900_000_000.125, 8, 0.25), ("c", 900_000_000.25, 8, 0.5)]
    ends = run(rows, "srtf", "ideal").jobs.end_time
    assert list(ends) == pytest.approx([1, 900_000_000.375, 900_000_000.875], abs=1e-4)


def test_many_small_steps_do_not_wear_down_a_long_job(run):
    rows = [("long", 0, 1, 4e6), *((i, 0.1 * i, 1, 0.03) for i in range(1, 4000))]
    assert run(rows, "srtf", "ideal").jobs.end_time[0] == pytest.approx(4e6, abs=0.26)


def test_metrics_by_hand(run):
    # c has the cluster from 0 to 100; a and b then share a node until 300, and b stays until 500.
    results = run([("c", 0, 8, 100), ("a", 0, 1, 200), ("b", 0, 1, 400)], "srtf", "ideal")
    utility = sum(1 / (1 + math.exp(4 * (x - 1))) for x in (100 / 200, 300 / 400, 500 / 800)) / 3
    expected = {
        "mean_jct": 300,
        "median_jct": 300,
        "p95_jct": 480,
        "p99_jct": 496,
        "mean_wait": 200 / 3,
        "mean_slowdown": (1 + 1.5 + 1.25) / 3,
        "makespan": 500,
        "gpu_utilization": 1400 / 4000,
        "fragmentation": 200 / 4000,
        "restarts": 0,
        "finish_time_fairness": 1.5,
        "utility": utility,
        "cross_node_bytes": 0,
        "cross_rack_bytes": 0,
        "decisions": 3,
    }
    assert results.replicas.iloc[0, 2:].to_dict() == pytest.approx(expected)


def test_bytes_are_steps_times_ring_traffic(trace_file):
    header = "name,time,application,num_replicas,batch_size"
    scenario = sj.make_scenario(trace=trace_file([("a", 0, "bert", 8, 96)], header), cluster=SMALL)
    metrics, bert = sj.compare(scenario, ["fifo"]).replicas.iloc[0], shipped_models()["bert"]
    edge = bert.least_steps * (1 + bert.noise_scale / 96) * 1.75 * bert.gradient_bytes
    assert metrics.cross_node_bytes == pytest.approx(4 * edge, rel=1e-5)
    assert metrics.cross_rack_bytes == pytest.approx(2 * edge, rel=1e-5)


def test_fifo_waits_as_long_as_an_mmc_queue():
    servers, load, service = 4, 0.7, 100
    workload = {"jobs": 4000, "sizes": "exponential", "gpus": 1, "mean_duration": service}
    scenario = sj.make_scenario(cluster={"nodes": 1}, workload=workload, load=load, physics="ideal")
    summary = sj.compare(scenario, ["fifo"], replicas=256, trim=0.05).summary
    wait = summary.set_index("metric").loc["mean_wait"]

    offered = servers * load
    full = offered**servers / math.factorial(servers) / (1 - load)
    erlang_c = full / (sum(offered**k / math.factorial(k) for k in range(servers)) + full)
    expected = erlang_c * service / (servers - offered)
    assert wait.ci_low < expected < wait.ci_high
    assert wait.ci_high - wait.ci_low < 0.06 * expected


@pytest.mark.parametrize(
    ("name", "rank", "options"),
    [
        ("fifo", lambda left, gpus: 0, {"blocking": True}),
        ("sjf_skip", lambda left, gpus: left, {}),
        ("srtf", lambda left, gpus: left, {"preemptive": True}),
        ("srsf", lambda left, gpus: left * gpus, {"preemptive": True}),
    ],
)
def test_agrees_with_a_plain_loop_on_rigid_jobs(run, name, rank, options):
    rng, count = np.random.default_rng(0), 4000  # as many as above, to share that program
    submit = np.append(0, np.cumsum(rng.integers(0, 76, count - 1)))
    jobs = np.stack([submit, rng.choice([1, 2, 3, 8], count), rng.integers(1, 100, count)], 1)
    ends = run([(i, *job) for i, job in enumerate(jobs)], name, "ideal").jobs.end_time
    assert list(ends) == rigid_end_times(jobs.tolist(), 8, rank, **options)
    assert (ends > submit + jobs[:, 2]).mean() > 0.25  # many had to wait


@pytest.mark.parametrize("sharing", ["queue", "additive"])
@pytest.mark.parametrize("seed", range(8))
def test_agrees_with_a_plain_simulator_on_elastic_jobs_under_contention(trace_file, seed, sharing):
    rng, models = np.random.default_rng(seed), shipped_models()
    rows, jobs = [], []
    for number, submit in enumerate(np.cumsum(rng.integers(1, 500, 30))):
        name = rng.choice(["bert", "cifar10", "deepspeech2", "imagenet", "yolov3"])
        fewest, gpus, most = np.sort(rng.integers(1, 15, 3)).tolist()
        batch, duration = int(models[name].max_batch), int(rng.integers(100, 3000))
        rows.append((number, submit, gpus, duration, fewest, most, name, batch))
        jobs.append(Job(submit - rows[0][1], models[name], batch, gpus, fewest, most, duration))
    rows[0] = (*rows[0][:4], 1, 18, *rows[0][6:])  # the widest range sets a compiled shape
    jobs[0].min_gpus, jobs[0].max_gpus = 1, 18
    header = "job_id,submit_time,num_gpus,duration,min_gpus,max_gpus,model,batch_size"
    scenario = sj.make_scenario(
        trace=trace_file(rows, header),
        cluster={"nodes": 6, "gpus_per_node": 3, "nodes_per_rack": 2, "uplink_gbps": 4},
        physics={"sharing": sharing},
    )
    got = sj.compare(scenario, {"optimus": sj.make_policy("optimus", placer="pack")}).jobs.end_time

    copies = [Job(**vars(job) | {"nodes": job.nodes.copy()}) for job in jobs]
    expected = Simulator(scenario.cluster, 1, 30, sharing).end_times(jobs)
    np.testing.assert_allclose(got, expected, rtol=2e-5)
    uncontended = Simulator(scenario.cluster, 0, 30).end_times(copies)
    assert np.abs(got - uncontended).max() > 10
