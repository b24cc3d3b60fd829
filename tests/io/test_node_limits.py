"""From traces and clusters' files to the nodes that each job may use."""

import json

import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.scenario.simulator import build

SITE = """
NodeName=a[1-2] CPUs=32 Gres=gpu:a100_40gb:4 Features=ib,Rack1
NodeName=b1 CPUs=64 Gres=gpu:a100_80gb:8 Feature=ib,rack2
NodeName=v[1-2] CPUs=32 Gres=gpu:v100:4 Features=rack2
NodeName=c1 CPUs=32
PartitionName=ampere Nodes=a[1-2],b1
PartitionName=volta Nodes=v[1-2] Default=YES
PartitionName=whole Nodes=v2 OverSubscribe=EXCLUSIVE
PartitionName=everything Nodes=ALL
"""
NAMES = np.array(["a1", "a2", "b1", "v1", "v2", "c1"])
ALL = " ".join(NAMES)


@pytest.fixture
def built(tmp_path):
    def built(trace, site=SITE, read=None, **cluster):
        if isinstance(trace, str):
            (tmp_path / "trace").write_text(trace)
            trace = tmp_path / "trace"
        else:
            plain = {"submit_time": 0, "num_gpus": 2, "duration": 60}
            trace = pd.DataFrame([plain | job | {"job_id": at} for at, job in enumerate(trace)])
        if site:
            (tmp_path / "site").write_text(site)
            cluster["file"] = tmp_path / "site"
        world, workload = build(sj.make_scenario(trace=trace, cluster=cluster, read=read))
        return world.cluster, workload.table.request, workload

    return built


def choices(cluster, request):
    rows = np.asarray(cluster.node_sets)[np.asarray(request.nodes.sets)]
    return [[*dict.fromkeys(" ".join(NAMES[: len(own)][own]) for own in job)] for job in rows]


def test_partitions_types_and_constraints_give_each_job_its_nodes(built):
    jobs = [
        ({"partition": "ampere"}, ["a1 a2 b1"]),
        ({"partition": ""}, ["v1 v2"]),
        ({"partition": "volta,ampere"}, ["v1 v2", "a1 a2 b1"]),
        ({"partition": "amp+"}, ["a1 a2 b1"]),
        ({"gpu_type": "A100_80GB"}, ["b1"]),
        ({"gpu_type": "a100"}, ["a1 a2 b1"]),
        ({"gpu_type": "Tesla V100|a100_40gb"}, ["a1 a2 v1 v2"]),
        ({"constraint": "ib&rack2"}, ["b1"]),
        ({"constraint": "rack1|rack2&ib"}, ["a1 a2 b1"]),
        ({"constraint": "rack2|(rack1&v100)"}, ["b1 v1 v2"]),
        ({"constraint": "[rack1|rack2]&ib"}, ["a1 a2", "b1"]),
        ({"constraint": "rack1|h200"}, ["a1 a2"]),
        ({"constraint": "rack1&nvme"}, ["a1 a2"]),
        ({"constraint": "ib*2"}, [ALL]),
        ({"constraint": "ib&(rack1"}, [ALL]),
        ({"partition": "gone", "gpu_type": "k80"}, [ALL]),
    ]
    cluster, request, workload = built([{"partition": "everything"} | job for job, _ in jobs])
    assert choices(cluster, request) == [nodes for _, nodes in jobs]
    assert [workload.names.partitions[at] for at in request.partition[2]] == ["volta", "ampere"]
    assert request.partition[-1, 0] == -1
    for names in ("run: gone.", "run: k80.", "run: h200, nvme.", "run: ib*2, ib&(rack1."):
        assert names in " ".join(workload.notes)


def test_node_counts_and_whole_nodes(built):
    jobs = [
        ({"num_gpus": 8, "num_nodes": 2}, (2, 4, False)),
        ({"num_gpus": 7, "num_nodes": 3}, (3, 3, False)),
        ({"num_gpus": 12, "num_nodes": 2}, (2, 8, False)),
        ({"num_gpus": 2, "num_nodes": 4}, (2, 1, False)),
        ({"num_gpus": 8, "num_nodes": 1, "partition": "volta"}, (0, 8, False)),
        ({"num_nodes": 2, "min_gpus": 1, "max_gpus": 64, "partition": "volta"}, (0, 8, False)),
        ({"exclusive": True}, (0, 8, True)),
        ({"partition": "whole"}, (0, 8, True)),
    ]
    _, request, workload = built([{"partition": "ampere"} | job for job, _ in jobs])
    found = (request.nodes.count, request.nodes.gpus_per_node, request.nodes.exclusive)
    assert list(zip(*(own.tolist() for own in found), strict=True)) == [own for _, own in jobs]
    assert request.max_gpus[5] == 8
    assert "such as 4, do not fit on their own number" in " ".join(workload.notes)


FIELDS = "JobID|User|Account|Partition|QOS|Submit|Elapsed|AllocTRES|ReqTRES|Constraints\n"
SACCT = FIELDS + "\n".join(
    f"{at}|{owners}|2025-05-12T09:00:0{at}|01:00:00|{got}|{asked}|{constraint}"
    for at, (owners, got, asked, constraint) in enumerate(
        [
            (
                "ana|bio|ampere|low",
                "cpu=8,gres/gpu:a100_40gb=4,gres/gpu=4,node=2",
                "gres/gpu=4",
                "",
            ),
            ("bob|art|ampere|high", "cpu=8,gres/gpu=2,node=1", "gres/gpu:a100_80gb=2", ""),
            ("ana|art|volta|low", "cpu=32,gres/gpu=1,node=1", "gres/gpu=1", "rack1|rack2"),
        ],
        1,
    )
)


def as_json(text):
    def resources(listed):
        pairs = (item.split("=") for item in listed.split(","))
        return [
            {"type": key.partition("/")[0], "name": key.partition("/")[2], "count": int(count)}
            for key, count in pairs
        ]

    keys = ("user", "account", "partition", "qos")
    jobs = [
        {"job_id": int(row[0]), **dict(zip(keys, row[1:5], strict=True)), "constraints": row[9]}
        | {"time": {"submission": 1_747_040_400 + int(row[0]), "elapsed": 3600}}
        | {"tres": {"allocated": resources(row[7]), "requested": resources(row[8])}}
        for row in (line.split("|", 9) for line in text.splitlines()[1:])
    ]
    return json.dumps({"jobs": jobs})


@pytest.mark.parametrize("text", [SACCT, as_json(SACCT)], ids=["text", "json"])
def test_sacct_gives_nodes_and_owners(built, text):
    cluster, request, workload = built(text)
    assert choices(cluster, request) == [["a1 a2 b1"], ["b1"], ["v1 v2"]]
    assert request.nodes.count.tolist() == [2, 1, 0]
    assert request.nodes.exclusive.tolist() == [False, False, True]  # it had all the CPUs
    names = workload.names
    assert [names.users[at] for at in request.user] == ["ana", "bob", "ana"]
    assert [names.accounts[at] for at in request.account] == ["bio", "art", "art"]
    assert [names.qos[at] for at in request.qos] == ["low", "high", "low"]


@pytest.mark.parametrize(
    "site",
    [
        "NODELIST|PARTITION|GRES|AVAIL_FEATURES\na[1-2]|p*|gpu:4|ib,x\nb1|q|gpu:4|(null)\n",
        "NodeName=a1 CPUTot=8 AvailableFeatures=ib Gres=gpu:4 Partitions=p\n"
        "NodeName=a2 CPUTot=8 AvailableFeatures=x,ib Gres=gpu:4 Partitions=p\n"
        "NodeName=b1 CPUTot=8 AvailableFeatures=(null) Gres=gpu:4 Partitions=q\n",
        'node,gpus,partition,features\na[1-2],4,p,"ib,x"\nb1,4,q,\n',
        "nodes:\n- {name: 'a[1-2]', gpus: 4, partition: p, features: ib}\n"
        "- {name: b1, gpus: 4, partition: q}\n",
        json.dumps(
            {
                "meta": {},
                "nodes": [
                    {"name": name, "gres": "gpu:4", "partitions": [own], "features": features}
                    for name, own, features in [
                        ("a1", "p", "x,ib"),
                        ("a2", "p", ["ib"]),
                        ("b1", "q", []),
                    ]
                ],
            }
        ),
    ],
    ids=["sinfo", "scontrol", "table", "yaml", "json"],
)
def test_each_kind_of_cluster_file_gives_partitions_and_features(built, site):
    jobs = [{"partition": "q"}, {"partition": "q,p", "constraint": "ib"}]
    assert choices(*built(jobs, site)[:2]) == [["b1"], ["", "a1 a2"]]


def test_a_job_that_fits_on_none_of_its_nodes_is_named(built):
    jobs = [{"partition": "volta"}, {"partition": "volta", "num_gpus": 12}]
    with pytest.raises(sj.InputError, match=r"job '1' needs 12 GPUs, but the nodes of .* have 8"):
        built(jobs)
    assert built(jobs, read={"ignore": ["partition"]})[1].nodes is None


def test_limits_that_hold_back_no_job_cost_nothing(built):
    jobs = [{"partition": "everything", "num_gpus": 1, "num_nodes": 1, "exclusive": "no"}]
    cluster, request, _ = built(jobs)
    assert cluster.node_sets is None and request.nodes is None


def test_the_default_cluster_takes_a_trace_of_any_other(built):
    job = {"partition": "x", "gpu_type": "h100", "num_gpus": 8, "num_nodes": 1}
    job["constraint"] = f"[{'|'.join(f'rack{n}' for n in range(40))}]"
    _, request, workload = built([job, {"num_nodes": "2-4"}], site=None)
    assert request.nodes is None and request.partition is None
    assert "cells of num_nodes cannot be read" in " ".join(workload.notes)


def test_a_scaled_cluster_keeps_its_jobs_on_the_copies_of_their_nodes(built):
    cluster, request, _ = built(
        [{"partition": "volta"}, {"constraint": "ib", "partition": "*"}], scale=2
    )
    gpus = np.asarray(cluster.node_sets) @ np.asarray(cluster.has_gpu).sum(axis=1)
    assert gpus[request.nodes.sets[:, 0]].tolist() == [16, 32]
