"""Shares of a GPU, CPUs and memory, as traces give them."""

import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.io.formats.records import ReadSpec
from sched_jax.io.traces import read_trace
from sched_jax.scenario.inspection import inspect

NEEDS = ["num_gpus", "gpu_share", "cpus", "memory_gb"]
OWN = """job_id,submit_time,num_gpus,duration,cpus,memory_gb
a,0,0.25,100,2,8
b,1,0,100,4,1.5
c,2,4,100,32,256
d,3,1.5,100,1,1
e,4,0,100,,
"""


def read(tmp_path, text, name="jobs.txt", **keys):
    (tmp_path / name).write_text(text)
    return read_trace(tmp_path / name, ReadSpec.of(keys))


def needs_of(trace):
    return trace.jobs[NEEDS].to_numpy().tolist()


def sacct(*resources):
    rows = [f"{n}|2024-01-31T08:00:0{n}|00:10:00|{own}\n" for n, own in enumerate(resources, 1)]
    return "JobID|Submit|Elapsed|AllocTRES\n" + "".join(rows)


def test_our_own_table(tmp_path):
    with_gpus = [[1, 0.25, 2, 8], [4, 1, 32, 256], [2, 1, 1, 1]]
    assert needs_of(read(tmp_path, OWN)) == with_gpus
    trace = read(tmp_path, OWN, cpu_only=True)
    assert needs_of(trace) == [with_gpus[0], [0, 0, 4, 1.5], *with_gpus[1:]]
    assert trace.skipped == {"no GPUs, CPUs or memory": 1}
    for frame in (pd.read_csv(tmp_path / "jobs.txt"), trace.jobs):
        assert needs_of(read_trace(frame, ReadSpec(cpu_only=True))) == needs_of(trace)


def test_needs_that_no_job_has_get_no_column(tmp_path):
    plain = read(tmp_path, "job_id,submit_time,num_gpus,duration,cpus\na,0,2,5,\n")
    for trace in (plain, read(tmp_path, OWN, ignore=NEEDS[1:])):
        assert list(trace.jobs.columns.intersection(NEEDS)) == ["num_gpus"]


def test_a_negative_need_is_refused(tmp_path):
    with pytest.raises(sj.InputError, match="line 2: cpus must not be negative"):
        read(tmp_path, OWN.replace("100,2,8", "100,-2,8"))


def test_the_workers_of_alibaba_s_2020_jobs_are_added_up(tmp_path):
    table = "job_id,num_inst,submit_time,num_cpu,num_gpu,duration\n0,2,0,6,0.25,9\n"
    assert read(tmp_path, table).jobs[NEEDS[:3]].to_numpy().tolist() == [[1, 0.5, 12]]
    (tmp_path / "pai_job_table.csv").write_text("a,i,u,Terminated,0.0,9.0\n")
    tasks = "a,ps,1.0,Terminated,5,50,400,2,,\na,worker,3.0,Terminated,7,50,600,10,25.0,T4\n"
    assert needs_of(read(tmp_path, tasks, "pai_task_table.csv")) == [[1, 0.75, 22, 32]]


def test_sacct_s_shards_mps_and_slices(tmp_path):
    text = sacct(
        "cpu=2,gres/shard=2,mem=512M,node=1",
        "cpu=4,gres/mps=30,mem=1.5G,node=1",
        "cpu=8,gres/gpu:a100_3g.20gb=1,gres/gpu=1,mem=1T,node=1",
        "cpu=8,gres/gpu:1g.6gb=2,gres/gpu=2,mem=2048,node=1",
        "cpu=2,gres/shard=2,mem=4G,node=2",
    )
    expected = [[1, 0.25, 2, 0.5], [1, 0.3, 4, 1.5], [1, 3 / 7, 8, 1024], [1, 0.5, 8, 2]]
    trace = read(tmp_path, text, shards_per_gpu=8, mps_per_gpu=100)
    np.testing.assert_allclose(needs_of(trace), [*expected, [2, 1, 2, 4]])
    unknown = read(tmp_path, text, mig="whole")
    assert unknown.gpus.tolist() == [1, 1, 1, 2, 2]
    assert all(f"read.{key}_per_gpu" in " ".join(unknown.notes) for key in ("shards", "mps"))


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        (["gpu:4,shard:32", "gpu:2,shard:16"], [0.25, 3 / 7]),
        (["gpu:4,shard:32", "gpu:2,shard:32"], [1, 3 / 7]),
        (["gpu:4,shard:16", "gpu:3g.20gb:4"], [0.5, 1]),
    ],
)
def test_the_cluster_s_file_says_how_its_gpus_are_shared(tmp_path, gres, gpus):
    (tmp_path / "jobs").write_text(sacct("gres/shard=2,node=1", "gres/gpu:3g.20gb=1,gres/gpu=1"))
    (tmp_path / "conf").write_text(f"NodeName=a Gres={gres[0]}\nNodeName=b Gres={gres[1]}\n")
    scenario = sj.make_scenario(trace=tmp_path / "jobs", cluster={"file": tmp_path / "conf"})
    np.testing.assert_allclose(scenario.trace.gpus, gpus)


def test_alibaba_s_pods_fit_its_nodes(shared):
    folder = shared / "data/alibaba_gpu_2023"
    files = [folder / f"openb_{name}.csv" for name in ("pod_list_gpuspec33", "node_list_gpu_node")]
    scenario = sj.make_scenario(trace=files[0], cluster={"file": files[1]})
    facts = inspect(scenario).facts
    assert facts["trace"]["gpu_seconds"] == pytest.approx(185294426.97, rel=1e-9)
    assert not any(word in note for note in facts["notes"] for word in ("not have", "cannot run"))
    pods = pd.read_csv(files[0], index_col="name").loc[scenario.trace.jobs["job_id"]]
    np.testing.assert_allclose(scenario.trace.numbers("cpus"), pods["cpu_milli"] / 1000)
    np.testing.assert_allclose(scenario.trace.numbers("memory_gb"), pods["memory_mib"] / 1024)
    assert (scenario.trace.numbers("num_nodes") == 1).all()
    nodes, cluster = pd.read_csv(files[1]), scenario.cluster.build()
    np.testing.assert_allclose(cluster.cpus, nodes["cpu_milli"] / 1000)
    np.testing.assert_allclose(cluster.memory_gb, nodes["memory_mib"] / 1024)
    for name, has_type in scenario.cluster.layout.labels.gpu_names.items():
        assert has_type.tolist() == (nodes["model"] == name).tolist()
