"""Launching through a real Slurm, and reading what its own commands print."""

import socket
import sys
from pathlib import Path

import pytest
from matrix import exhaustive
from real_slurm import (
    GPUS_PER_NODE,
    HAS_ACCOUNTING,
    IS_AVAILABLE,
    MULTIFACTOR,
    free_ports,
    running_slurm,
)

import sched_jax as sj
from sched_jax.io.formats.sacct_fields import COMMAND

pytestmark = [
    pytest.mark.slow,
    exhaustive,
    pytest.mark.skipif(not IS_AVAILABLE, reason="needs root, slurmctld, slurmd and sbatch"),
]
SCHED_JAX = Path(sys.executable).with_name("sched-jax")
SMALL = ["policy=fifo", "physics=ideal", "workload.jobs=16", "replicas=64", "report=false"]


@pytest.fixture(scope="module")
def slurm():
    # JAX takes the first node's name for its coordinator's address, and this one is on loopback.
    host = socket.gethostname().split(".")[0]
    with running_slurm([host, f"{host}-b"], accounting=HAS_ACCOUNTING, **MULTIFACTOR) as running:
        yield running


@pytest.mark.parametrize(
    "command",
    [
        ("scontrol", "show", "node"),
        ("scontrol", "-o", "show", "node"),
        ("sinfo", "-N", "-o", "%N %c %m %G"),
        ("sinfo", "-N", "-O", "NodeList,CPUs,Memory,Gres"),
        None,
    ],
)
def test_its_own_words_describe_the_cluster(slurm, tmp_path, command):
    text = slurm.run(*command) if command else (slurm.home / "slurm.conf").read_text()
    (tmp_path / "cluster.txt").write_text(text)
    scenario = sj.make_scenario(cluster={"file": tmp_path / "cluster.txt"})
    assert scenario.cluster.build().has_gpu.sum(axis=1).tolist() == [GPUS_PER_NODE] * 2
    assert command or sj.make_policy("slurm", scenario).max_age == 600


@pytest.mark.skipif(not HAS_ACCOUNTING, reason="needs slurmdbd and mariadb-server")
def test_the_output_of_sacct_replays(slurm, tmp_path):
    slurm.run("sbatch", "--wait", "--gpus=3", "-t2", "-o/dev/null", "--wrap=sleep 2")
    slurm.wait_for(lambda: "COMPLETED" in slurm.run(*COMMAND.split()), 30)
    (tmp_path / "sacct.txt").write_text(slurm.run(*COMMAND.split()))
    job = sj.make_scenario(trace=tmp_path / "sacct.txt").trace.jobs.iloc[-1]
    assert (job["num_gpus"], job["time_limit"]) == (3, 120) and 2 <= job["duration"] <= 4
    assert job["real_wait"] < 10


def test_submitit_runs_a_sweep(slurm, tmp_path):
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.partition=gpu"]
    slurm.run(SCHED_JAX, "simulate", "-m", *SMALL, "load=0.5,0.6", *launcher, "out=s", cwd=tmp_path)
    assert sorted(sj.load_runs(tmp_path / "s")["load"].unique()) == [0.5, 0.6]
    assert sum(job["Name"] != "wrap" for job in slurm.completed()) >= 2


def test_hosts_auto_shares_a_run_under_srun(slurm, tmp_path):
    (port,) = free_ports(1)
    loopback = {
        "JAX_COORDINATOR_PORT": str(port),
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    command = ["srun", "--nodes=2", "--ntasks-per-node=1", SCHED_JAX, "simulate", *SMALL]
    slurm.run(*command, "hosts=auto", "out=both", cwd=tmp_path, env=slurm.environment | loopback)
    shared = sj.load_results(tmp_path / "both")
    alone = sj.compare(
        sj.make_scenario(physics="ideal", workload={"jobs": 16}), ["fifo"], replicas=64
    )
    assert shared.run["device"]["hosts"] == 2 and shared.replicas.equals(alone.replicas)
