"""Several devices, and several processes on loopback, give what one does."""

import os
import socket
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.backend import hosts
from sched_jax.learn.episodes import EpisodePlan, Episodes, stacked
from sched_jax.learn.resume import read_resume
from sched_jax.run.comparison import Comparison

SCENARIO = {"physics": "ideal", "load": 3.0, "workload": {"jobs": 32, "sizes": "lognormal"}}
KEYS = ["physics=ideal", "load=3", "workload.jobs=32", "workload.sizes=lognormal", "replicas=70"]


class Weighted(sj.Policy):
    params: jax.Array

    def decide(self, memory, seen, key):
        score = self.params[0] * jnp.log1p(seen.remaining) + self.params[1] * seen.request.gpus
        first = seen.present & (score == jnp.where(seen.present, score, jnp.inf).min())
        return memory, sj.Decision(sj.place(seen, first * seen.request.gpus))


def episodes(**options):
    return Episodes(sj.make_sim(sj.make_scenario(**SCENARIO), window=32), **options)


def train(folder):
    recipe = {"episodes": 40, "batch": 20, "rate": 0.1, "spread": 0.3, "validations": 1}
    start, scenario = Weighted(jnp.array([0.1, 1.0])), sj.make_scenario(**SCENARIO)
    sj.train(start, scenario, folder, recipe=recipe | {"teacher": "srtf"}, replicas=8)


def as_a_host(rank, address):
    from pathlib import Path

    from jaxlib import _jax

    from sched_jax import cli

    # Gloo would listen on the address of this machine's name.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    joining = [f"hosts.coordinator={address}", "hosts.count=2", f"hosts.rank={rank}"]
    sys.argv = ["sched-jax", "simulate", "policy=srtf", *KEYS, *joining, f"out=run{rank}"]
    cli.main()
    train(Path(f"training{rank}"))
    with pytest.raises(sj.InputError, match="different settings for seed"):
        sj.compare(sj.make_scenario(**SCENARIO), ["srtf"], seed=int(rank))
    with pytest.raises(ZeroDivisionError):  # on both, though only one divides by zero
        hosts.gathered(lambda: 1 / int(rank))
    hosts._BYTES_AT_A_TIME = 64
    assert hosts.gathered(lambda: "ab" * 99 * (1 + int(rank))) == ["ab" * 99, "ab" * 198]


def on_two_devices():
    run = Comparison(sj.make_scenario(**SCENARIO), ["srtf"], replicas=5)
    run.run(vectorised=True, first_window=8).jobs.to_parquet("jobs.parquet")
    policies = stacked(Weighted(np.ones(2)), 3)
    np.save(
        "jct", episodes(vectorised=True).run(EpisodePlan.of(policies, 1, np.arange(3))).mean_jct
    )
    from sched_jax.sim.runner import Runner

    jobs = Runner(run.world, run.workload.source, 0, vectorised=True).draw(np.arange(6))
    assert [shard.data.shape[0] for shard in jobs.duration.addressable_shards] == [3, 3]


def start(folder, *arguments, **variables):
    return subprocess.Popen(
        [sys.executable, __file__, *arguments],
        cwd=folder,
        env=os.environ | {"JAX_PLATFORMS": "cpu", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), [err for _, err in outputs]
    return [out for out, _ in outputs]


@pytest.mark.slow
def test_two_processes_simulate_and_train_as_one_does(command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    first, second = finish(*(start(tmp_path, "as_a_host", rank, address) for rank in "01"))
    assert "mean JCT" in first and "mean JCT" not in second
    assert sorted(os.listdir(tmp_path)) == ["run0", "training0"]

    assert command("simulate", "policy=srtf", *KEYS, "out=alone")[0] == 0
    alone, together = (sj.load_results(tmp_path / name) for name in ("alone", "run0"))
    assert together.run["device"]["hosts"] == 2
    for table in ("replicas", "jobs", "allocation"):
        pd.testing.assert_frame_equal(getattr(together, table), getattr(alone, table), rtol=0)
    train(tmp_path / "trained")
    ours, theirs = (read_resume(tmp_path / name)[1] for name in ("trained", "training0"))
    assert abs(ours["0/params"] - [0.1, 1]).min() > 0.01
    for name in ours:
        np.testing.assert_allclose(theirs[name], ours[name], rtol=1e-6)


@pytest.mark.slow
def test_two_devices_share_a_batch(tmp_path):
    finish(start(tmp_path, "on_two_devices", JAX_NUM_CPU_DEVICES="2"))
    expected = Comparison(sj.make_scenario(**SCENARIO), ["srtf"], replicas=5).run().jobs
    ends = pd.read_parquet(tmp_path / "jobs.parquet")["end_time"]
    np.testing.assert_allclose(ends, expected["end_time"], rtol=1e-5)
    played = episodes().run(EpisodePlan.of(stacked(Weighted(np.ones(2)), 3), 1, np.arange(3)))
    np.testing.assert_allclose(np.load(tmp_path / "jct.npy"), played.mean_jct, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "bound"),
    [("first", "[::]"), ("1.lab", "[::]"), *((x, x) for x in ("localhost", "127.0.0.1", "[::1]"))],
)
def test_a_coordinator_listens_on_every_interface_only_if_given_by_name(name, bound, monkeypatch):
    asked = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **keys: asked.update(keys))
    hosts.join({"coordinator": f"{name}:7000", "count": 2, "rank": 0})
    assert asked["coordinator_bind_address"] == f"{bound}:7000"


def test_only_some_replicas_keep_their_jobs():
    run = lambda **keys: Comparison(sj.make_scenario(**SCENARIO), ["srtf", "fifo"], **keys).run()  # noqa: E731
    every, some = run(replicas=70), run(replicas=70, job_replicas=33)
    assert some.replicas.equals(every.replicas)
    assert some.jobs.equals(every.jobs.query("replica < 33").reset_index(drop=True))
    with pytest.raises(sj.InputError, match="job_replicas=N"):
        Comparison("pollux", ["fifo"], replicas=10**6)
    assert Comparison("pollux", ["fifo"], replicas=10**6, job_replicas=1).job_replicas == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("hosts=2", "give hosts=auto"),
        ("hosts.count=2", "give hosts=auto"),
        ("hosts.cout=2", "did you mean 'count'"),
        ("hosts.count=2 hosts.rank=0 hosts.coordinator=127.0.0.1", "NAME:PORT"),
        ("hosts.count=2 hosts.rank=2 hosts.coordinator=127.0.0.1:9", "between 0 and 1"),
        ("job_replicas=0", "job_replicas must be between"),
    ],
)
def test_bad_input(command, keys, message):
    status, _, err = command("simulate", *keys.split())
    assert status == 1 and message in err


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
