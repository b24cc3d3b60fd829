"""Launching through a real Slurm, and reading what its own commands print."""

import socket
import sys
from pathlib import Path

import pytest
from real_slurm import (
    HAS_ACCOUNTING,
    IS_AVAILABLE,
    free_ports,
    running_slurm,
)

import sched_jax as sj
from sched_jax.io.clusters import describe
from sched_jax.io.formats.sacct_fields import COMMAND

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not IS_AVAILABLE, reason="needs root, slurmctld, slurmd and sbatch"),
]
SCHED_JAX = Path(sys.executable).with_name("sched-jax")
GPUS_PER_NODE = 4
SETTINGS = [
    "SelectType=select/cons_tres",
    "SelectTypeParameters=CR_Core",
    "PriorityType=priority/multifactor",
    "PriorityMaxAge=0:10:00",
    "SchedulerParameters=batch_sched_delay=0",
    "PartitionName=gpu Nodes=ALL Default=YES",
]
ACCOUNTS = [
    "add account science fairshare=3",
    "add account physics parent=science fairshare=2",
    "add user daemon account=physics fairshare=5",
    "add qos low",
    "modify qos normal set Priority=7 Preempt=low",
]
SMALL = ["policy=fifo", "physics=ideal", "workload.jobs=16", "replicas=64", "report=false"]


@pytest.fixture(scope="module")
def slurm():
    # JAX takes the first node's name for its coordinator's address, and this one is on loopback.
    host = socket.gethostname().split(".")[0]
    nodes = dict.fromkeys([host, f"{host}-b"], GPUS_PER_NODE)
    with running_slurm(nodes, SETTINGS, ACCOUNTS if HAS_ACCOUNTING else None) as running:
        yield running


@pytest.mark.parametrize(
    "command",
    [
        ("scontrol", "show", "node"),
        ("scontrol", "-o", "show", "node"),
        ("sinfo", "-N", "-o", "%N %c %m %G"),
        ("sinfo", "-N", "-O", "NodeList,CPUs,Memory,Gres"),
        ("sinfo", "--json"),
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
    for options in (["--gpus=3"], ["--gpus-per-node=1", "--exclusive"]):
        slurm.run("sbatch", *options, "-t2", "-o/dev/null", "--wrap=sleep 2")
    slurm.wait_for(lambda: slurm.run(*COMMAND.split()).count("COMPLETED") >= 2, 30)
    for command in (COMMAND, "sacct -a --json"):
        (tmp_path / "sacct.txt").write_text(slurm.run(*command.split()))
        jobs = sj.make_scenario(trace=tmp_path / "sacct.txt").trace.jobs.iloc[-2:]
        assert jobs["num_gpus"].tolist() == [3, 4] and (jobs["exclusive"] == 1).tolist() == [0, 1]
        assert (jobs["time_limit"] == 120).all() and jobs["duration"].between(2, 8).all()
        assert (jobs["real_wait"] < 20).all() and (jobs["tenant"] == "root").all()


@pytest.mark.skipif(not HAS_ACCOUNTING, reason="needs slurmdbd and mariadb-server")
@pytest.mark.parametrize(
    "command",
    [
        "sshare -a",
        "sshare -alP",
        "sacctmgr show assoc tree",
        "sacctmgr -p show account withassoc",
        "sacctmgr -P show assoc format=Account,User,ParentName,Share",
        "sacctmgr dump pretend file=shares.txt",
    ],
)
def test_its_own_words_give_the_shares(slurm, tmp_path, command):
    text = slurm.run(*command.split(), cwd=tmp_path)
    if "dump" not in command:
        (tmp_path / "shares.txt").write_text(text)
    assert describe(tmp_path / "shares.txt").rules.associations == {
        ("root", "root"): ("root", 1),
        ("science", ""): ("root", 3),
        ("physics", ""): ("science", 2),
        ("physics", "daemon"): ("physics", 5),
    }


@pytest.mark.skipif(not HAS_ACCOUNTING, reason="needs slurmdbd and mariadb-server")
@pytest.mark.parametrize("command", ["sacctmgr show qos", "sacctmgr -P show qos"])
def test_its_own_words_give_the_qos(slurm, tmp_path, command):
    (tmp_path / "qos.txt").write_text(slurm.run(*command.split()))
    described = describe(tmp_path / "qos.txt")
    assert described.rules.qos == {"normal": (7, ("low",), True), "low": (0, (), True)}
    assert not described.notes


def test_submitit_runs_a_sweep(slurm, tmp_path):
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.partition=gpu"]
    slurm.run(SCHED_JAX, "simulate", "-m", *SMALL, "load=0.5,0.6", *launcher, "out=s", cwd=tmp_path)
    assert sorted(sj.load_runs(tmp_path / "s")["load"].unique()) == [0.5, 0.6]
    slurm.wait_for(lambda: sum(job["Name"] != "wrap" for job in slurm.completed()) >= 2, 30)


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
