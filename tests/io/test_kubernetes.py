"""Kubernetes's lists of pods and of nodes."""

import json

import numpy as np
import pytest

import sched_jax as sj
from sched_jax.io.formats.kubernetes import quantity
from sched_jax.io.formats.records import ReadSpec
from sched_jax.io.traces import read_trace

GPU, PRODUCT = "nvidia.com/gpu", "nvidia.com/gpu.product"
BLOCK, RACK = "cloud.provider.com/topology-block", "cloud.provider.com/topology-rack"


def at(minute):
    return f"2025-03-01T08:{minute:02}:00Z"


def container(asked, kind="requests", **more):
    return {"name": "c", "resources": {kind: asked}, **more}


def pod(name, asked, times=(0, 1, 11), phase="Succeeded", about=None, **spec):
    """`times` are the minutes of its creation, its start and its end."""
    created, *run = map(at, times)
    status = {"phase": phase} | ({"startTime": run[0]} if run else {})
    status["containerStatuses"] = [{"state": {"terminated": {"finishedAt": t}}} for t in run[1:]]
    volume = {"configMap": {"items": [{"key": "ca.crt", "path": "ca.crt"}]}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": "ml",
            "creationTimestamp": created,
            **(about or {}),
        },
        "spec": {"containers": [container(asked)], "volumes": [volume], **spec},
        "status": status,
    }


def node(name, gpus, labels=None, spec=None, **has):
    has = {"cpu": "63500m", "memory": "268435456Ki", GPU: str(gpus), **has}
    about = {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}}
    return {"kind": "Node", "metadata": about, "spec": spec or {}, "status": {"allocatable": has}}


def listed(objects):
    return json.dumps({"apiVersion": "v1", "items": objects, "kind": "List"}, indent=4)


def saved(tmp_path, content, name="file"):
    (tmp_path / name).write_text(content if isinstance(content, str) else listed(content))
    return tmp_path / name


def read(tmp_path, content, **keys):
    return read_trace(saved(tmp_path, content), ReadSpec.of(keys))


def cluster_of(tmp_path, nodes):
    return sj.make_scenario(cluster={"file": saved(tmp_path, nodes)}).cluster


TRAIN = {
    "ownerReferences": [{"kind": "Job", "name": "train"}],
    "annotations": {"kueue.x-k8s.io/podset-required-topology": RACK},
}
WORKER = {GPU: "4", "cpu": "7500m", "memory": "16Gi"}
PODS = [
    pod("train-0", WORKER, (0, 1, 11), "Failed", TRAIN),
    pod("train-1", WORKER, (0, 2, 12), "Succeeded", TRAIN),
    pod("train-2", WORKER, (12, 13, 30), "Succeeded", TRAIN),
    pod("serve", {GPU: 1}, (3, 5), "Running", {"namespace": "web"}, nodeSelector={PRODUCT: "T4"}),
    pod("waits", WORKER, (40,), "Pending"),
    pod("dns", {"cpu": "100m"}, (4, 4), "Running"),
]
NODES = [
    node("c", 8, {BLOCK: "b2", RACK: "r1", PRODUCT: "Tesla-T4"}),
    node("b", 8, {BLOCK: "b1", RACK: "r2", PRODUCT: "NVIDIA-A100-SXM4-80GB"}),
    node("a", 4, {BLOCK: "b1", RACK: "r1", PRODUCT: "NVIDIA-A100-SXM4-80GB"}),
    node("cordoned", 8, {BLOCK: "b1", RACK: "r1"}, {"unschedulable": True}),
    node("head", 0, None, {"taints": [{"key": "node-role.kubernetes.io/control-plane"}]}),
]
FORMS = {
    "kubectl": listed,
    "the API": lambda pods: json.dumps(
        {"kind": "PodList", "items": [p | {"kind": None} for p in pods]}
    ),
    "jq .items": json.dumps,
    "jq .items[]": lambda pods: "\n".join(map(json.dumps, pods)),
    "after a warning": lambda pods: "Warning: v1 is old\n" + listed(pods),
    "joined": lambda pods: listed(pods[:2]) + "\n" + listed(pods),
    "with nodes": lambda pods: listed(NODES + pods),
}


@pytest.mark.parametrize("form", FORMS)
def test_pods_that_ran_together_are_one_job(tmp_path, form):
    trace = read(tmp_path, FORMS[form](PODS))
    columns = ["job_id", "submit_time", "duration", "real_wait", "num_gpus", "cpus", "memory_gb"]
    columns += ["num_nodes", "gpus_per_pod", "tenant", "gpu_type", "required_level"]
    assert trace.jobs[columns].fillna(0).to_numpy().tolist() == [
        ["ml/train", 0, 660, 60, 8, 15, 32, 0, 4, "ml", "", RACK],
        ["web/serve", 180, 2100, 120, 1, 0, 0, 1, 0, "web", "T4", ""],
        ["ml/train#2", 720, 1020, 60, 4, 7.5, 16, 1, 0, "ml", "", RACK],
    ]
    assert trace.labels["state"] == {"Failed": 1, "Running": 1, "Succeeded": 1}
    reasons = ("a pod that has not started", "a further pod of a job", "no GPUs")
    assert [trace.skipped[reason] for reason in reasons] == [1, 1, 1]


def test_a_job_needs_what_its_pods_held_at_one_time(tmp_path):
    group = {"labels": {"kueue.x-k8s.io/pod-group-name": "sweep"}}
    pods = [pod(f"p{n}", {GPU: 2}, (0, n, n + 2), about=group) for n in range(6)]
    assert read(tmp_path, pods).jobs[["num_gpus", "duration"]].to_numpy().tolist() == [[4, 420]]


def test_containers_add_up_as_kubernetes_adds_them(tmp_path):
    starters = [
        container({"cpu": 1, "memory": "1Gi"}, restartPolicy="Always"),
        container({"cpu": 8, "memory": "1Gi"}),
    ]
    both = [container({GPU: 1, "cpu": 2, "memory": "4Gi"}, "limits"), container({GPU: 2, "cpu": 1})]
    one = pod("p", {}, containers=both, initContainers=starters, overhead={"cpu": "250m"})
    jobs = read(tmp_path, [one]).jobs
    assert jobs[["num_gpus", "cpus", "memory_gb"]].to_numpy().tolist() == [[3, 9.25, 5]]


@pytest.mark.parametrize(
    ("asked", "annotations", "gpus"),
    [
        ({"nvidia.com/mig-3g.20gb": 1}, {}, 3 / 7),
        ({"nvidia.com/gpu.shared": 1}, {}, 0.25),
        ({GPU: 1, "nvidia.com/gpucores": 30, "nvidia.com/gpumem": "3k"}, {}, 0.3),
        ({GPU: 2, "nvidia.com/gpucores": 30}, {}, 2),
        ({"koordinator.sh/gpu-core": 50}, {}, 0.5),
        ({"aliyun.com/gpu-mem": 3}, {}, 1),
        ({}, {"gpu-fraction": "0.2"}, 0.2),
        ({"amd.com/gpu": 8}, {}, 8),
    ],
)
def test_shares_of_a_gpu(tmp_path, asked, annotations, gpus):
    trace = read(tmp_path, [pod("p", asked, about={"annotations": annotations})], shards_per_gpu=4)
    assert trace.gpus.tolist() == pytest.approx([gpus])
    assert any("GPU memory" in note for note in trace.notes) == ("aliyun.com/gpu-mem" in asked)


def test_an_affinity_lists_types(tmp_path):
    term = {"matchExpressions": [{"key": PRODUCT, "operator": "In", "values": ["T4", "A10"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    trace = read(tmp_path, [pod("p", {GPU: 1}, affinity={"nodeAffinity": required})])
    assert trace.jobs["gpu_type"].tolist() == ["T4|A10"]


def test_quantities():
    amounts = {"500m": 0.5, "16Gi": 2**34, "2k": 2e3, "1.5M": 1.5e6, "12e3": 12e3, "1E": 1e18, 3: 3}
    assert {text: quantity("cpu", text) for text in amounts} == amounts


def test_nodes_and_their_tree(tmp_path):
    spec = cluster_of(tmp_path, NODES)
    cluster = spec.build()
    assert spec.layout.names == ("a", "b", "c") and spec.gpu_type == ("a100", "a100", "t4")
    assert np.asarray(cluster.has_gpu).sum(axis=1).tolist() == [4, 8, 8]
    assert (cluster.cpus[0], cluster.memory_gb[0]) == (63.5, 256)
    assert spec.layout.switches.tolist() == [[0, 1, 2], [0, 0, 1]]
    assert spec.layout.labels.levels == {"kubernetes.io/hostname": 0, RACK: 1, BLOCK: 2}
    assert "left out: 2, with 8 GPUs" in " ".join(spec.notes)


@pytest.mark.parametrize(
    "keys",
    [
        [f"cloud.google.com/gce-topology-{word}" for word in ("block", "subblock", "host")],
        [f"topology.k8s.aws/network-node-layer-{n}" for n in (1, 2)],
        [f"network.topology.nvidia.com/{word}" for word in ("spine", "leaf")],
        [f"oci.oraclecloud.com/rdma.{word}_block_id" for word in ("network", "local")],
        ["topology.kubernetes.io/zone", "example.com/rack"],
        ["hall", "aisle"],
    ],
)
def test_the_clouds_labels_and_kueue_s_topology(tmp_path, keys):
    paths = [(n // 4, n // 2, n) for n in range(8)]
    nodes = [node(f"n{path[2]}", 8, dict(zip(keys, path, strict=False))) for path in paths]
    if "hall" in keys:
        nodes.append({"kind": "Topology", "spec": {"levels": [{"nodeLabel": k} for k in keys]}})
    switches = cluster_of(tmp_path, nodes[::-1]).layout.switches
    assert switches.tolist() == [[n // 2 for n in range(8)], [n // 4 for n in range(8)]]


def test_nodes_that_offer_slices(tmp_path):
    nodes = [
        node("a", 0, {"nvidia.com/gpu.replicas": "4"}, **{"nvidia.com/gpu.shared": "8"}),
        node("b", 1, **{"nvidia.com/mig-1g.5gb": "7"}),
    ]
    pods = [pod("p", {"nvidia.com/gpu.shared": 1}), pod("q", {"nvidia.com/mig-1g.5gb": 1})]
    both = saved(tmp_path, nodes + pods)
    scenario = sj.make_scenario(trace=both, cluster={"file": both})
    assert scenario.cluster.gpus_per_node == (2, 8) and scenario.trace.gpus.tolist() == [0.25, 1]


def test_a_pod_s_annotation_names_a_level_of_the_nodes(tmp_path):
    both = saved(tmp_path, NODES + PODS)
    sim = sj.make_sim(sj.make_scenario(trace=both, cluster={"file": both}))
    levels = sim.source.jobs.request.nodes.levels
    assert levels.required.tolist()[::2] == [1, 1] and levels.pod_gpus.tolist() == [4, 1, 1]


BAD_PODS = {
    "holds nodes; give it as cluster.file=": NODES,
    "lists no pod; run kubectl get pods": [],
    "YAML; run kubectl get pods -A -o json": "apiVersion: v1\nitems: []\nkind: List\n",
    "line 4: .*memory must be a quantity .*'16GB'": [pod("p", {"memory": "16GB"})],
    "cpu must be a quantity .*'-1'": [pod("p", {"cpu": "-1"})],
    "it has no 'spec'": [{"kind": "Pod", "metadata": {}}],
    "not a pod .*yesterday": [pod("p", {}, about={"creationTimestamp": "yesterday"})],
    "none of its pods has started": PODS[4:5],
    "broken JSON": listed(PODS)[:-200],
}
BAD_NODES = {
    "holds pods; give it as trace=": PODS,
    "no node has an allocatable GPU": [node("a", 0)],
    "all its nodes are unschedulable": NODES[3:],
    "GPUs must be a whole number": [node("a", "500m")],
    "it has no 'status'": [{"kind": "Node", "metadata": {"name": "a"}}],
}


@pytest.mark.parametrize("message", BAD_PODS | BAD_NODES)
def test_bad_input_gets_one_line(tmp_path, message):
    reader = read if message in BAD_PODS else cluster_of
    with pytest.raises(sj.InputError, match=message) as error:
        reader(tmp_path, (BAD_PODS | BAD_NODES)[message])
    assert "\n" not in str(error.value)
