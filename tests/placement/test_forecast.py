"""Forecasts of speed, the placer that uses them, and migrations."""

import json

import jax
import numpy as np
import pytest

import sched_jax as sj
from sched_jax.placement.forecast import forecast
from sched_jax.workload import catalog

# Two racks of two nodes, on links that slow `bert` several times.
SCENARIO = sj.make_scenario(cluster={"nodes": 4, "nodes_per_rack": 2, "uplink_gbps": 2})


def seen_with(*jobs, remaining=5000):
    """Each job is a list of the nodes of its GPUs, or the GPU count of one that waits."""
    rows = [
        {"num_gpus": job} if isinstance(job, int) else {"num_gpus": len(job), "nodes": job}
        for job in (*jobs, *[64 // 4] * (4 - len(jobs)))  # these never fit, and keep one shape
    ]
    shared = {"remaining": remaining, "model": "bert"}
    return sj.make_observation([row | shared for row in rows], SCENARIO)


def nodes_after(seen, **knobs):
    policy = sj.make_policy("fifo_skip", **{"migrations": 2} | knobs)
    gpu_job = np.asarray(sj.decide(policy, seen).gpu_job)
    return [np.nonzero(gpu_job == slot)[0].tolist() for slot in range(4) if (gpu_job == slot).any()]


def test_forecasts_rank_placements_as_the_engine_does():
    placements = [([0, 0], [2, 2]), ([0, 1], [2, 3]), ([0, 2], [1, 1]), ([0, 2], [1, 3])]
    observations = [seen_with(*jobs) for jobs in placements]
    predict = jax.jit(lambda seen: 1 / forecast(seen, seen.gpu_job, seen.gpus).seconds[0])
    predicted, true = np.array([(predict(seen), seen.speed[0]) for seen in observations]).T
    assert predicted[0] == pytest.approx(1) and (np.diff(true) < 0).all()
    assert (np.diff(predicted) < 0).all() and predicted == pytest.approx(true, rel=0.25)


def test_the_forecast_is_exact_for_jobs_that_do_not_overlap_compute_and_traffic(tmp_path):
    model = catalog.shipped()["models"]["bert"] | {"overlap": 1.0}
    (tmp_path / "own").write_text(json.dumps({"format_version": 1, "models": {"bert": model}}))
    cluster = {"nodes": 4, "nodes_per_rack": 2, "uplink_gbps": 2}
    scenario = sj.make_scenario(cluster=cluster, workload={"profiles": tmp_path / "own"})
    nodes = [[0] * 2 + [2] * 3, [0, 2, 3, 3, 3], [1, 1, 1, 1, 3], [0]]
    rows = [{"num_gpus": len(n), "nodes": n, "remaining": 5000, "model": "bert"} for n in nodes]
    seen = sj.make_observation(rows, scenario)
    seconds = jax.jit(lambda seen: forecast(seen, seen.gpu_job, seen.gpus).seconds)(seen)
    assert max(seen.speed[:3]) < 0.5
    np.testing.assert_allclose(1 / seconds[:4], seen.speed[:4], rtol=0.01)


def test_a_scattered_job_moves_to_an_idle_node_and_the_others_stay():
    first, *others = nodes_after(seen_with([0, 2], [0, 0, 0], [2, 2, 2]))
    assert first in ([1, 1], [3, 3]) and others == [[0, 0, 0], [2, 2, 2]]


def test_jobs_trade_places_on_a_full_cluster():
    jobs = [[0, 0, 2, 2], [0, 0, 2, 2], [1] * 4, [3] * 4]
    assert sorted(nodes_after(seen_with(*jobs))) == [[node] * 4 for node in range(4)]
    assert nodes_after(seen_with(*jobs))[2:] == jobs[2:]


def test_no_job_moves_unless_it_saves_more_than_the_pause():
    assert nodes_after(seen_with([0, 2], remaining=5)) == [[0, 2]]
    assert nodes_after(seen_with([0, 2]), migration_cost=1e5) == [[0, 2]]
    assert nodes_after(seen_with([0, 2]), migrations=0) == [[0, 2]]


def test_the_placer_keeps_a_new_job_off_a_busy_link():
    # The tightest fit shares a NIC with the first job, and the other rack has quiet ones.
    seen = seen_with([0, 1], [2], [3], 6)
    assert set(nodes_after(seen, placer="pack", migrations=0)[3]) == {0, 1}
    assert set(nodes_after(seen, placer="forecaster", migrations=0)[3]) == {2, 3}


def test_jobs_with_parameter_servers_cannot_migrate():
    with pytest.raises(sj.InputError, match="cannot migrate"):
        sj.compare("parameter_server", {"it": sj.make_policy("optimus", migrations=1)})
