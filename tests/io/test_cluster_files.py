"""Clusters from files."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_formats import ENCODINGS, delimited

import sched_jax as sj
from sched_jax.io.clusters import describe
from sched_jax.io.topologies.slurm import expand_hosts
from sched_jax.scenario.inspection import inspect

TREE = """# two pods
SwitchName=top Switches=pod[0-1]
switchname=pod0 Switches=s0,\\
   s1
SwitchName=pod1 Switches=s2 LinkSpeed=100
SwitchName=s0 Nodes=n[08-09]
SwitchName=s2 Nodes=m1  # alone
SwitchName=s1 Nodes=n10
"""
SAMPLES = {
    "slurm_topology": TREE,
    "host_switches": "host,spine,rack\nn[08-09],a,x\nm1,b,x\nn10,a,y\n",
    "node_list": "node,gpus,gpu_type,cpus\nm1,2,Tesla V100-SXM2,1.5\nn[08-10],8,T4,8\n",
    "bandwidth_matrix": ",m1,n08,n09,n10\nm1,99,2.5,3,4\nn08,2.5,99,5,6\n"
    "n09,3,5,99,7\nn10,1,6,7,99\n",
    "nvidia_smi": "\tGPU0\tGPU1\tGPU2\tCPU Affinity\nGPU0\t X \tNV2\tSYS\t0-7\n"
    "GPU1\tNV2\t X \tPHB\t0-7\nGPU2\tSYS\tPHB\t X \t8-15\n\nLegend:\n  X = Self\n",
    "yaml": "nic_gbps: 1e2\nnodes:\n  - {name: 'n[08-10]', gpus: 8, rack: 010}\n"
    "  - {name: m1, gpus: 2, rack: 10}\n",
    "slurm_conf": "NodeName=DEFAULT CPUs=8\nNodeName=n[08-10] Gres=gpu:t4:8\n"
    "NodeName=m1 Gres=gpu:2 RealMemory=2048\nPartitionName=all Nodes=ALL\n",
    "scontrol_nodes": "NodeName=m1 Arch=x86_64\n   CPUTot=8\n   Gres=gpu:v100:2(S:0)\n\n"
    "NodeName=n08 Arch=x86_64\n   CPUTot=8\n   Gres=gpu:t4:8(S:0-1)\n",
    "sinfo": "NODELIST   NODES CPUS GRES\nn[08-10]       3 8    gpu:t4:8\n"
    "m1             1 8    gpu:2\n",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("clusters")


def cluster(folder, *contents, **keys):
    paths = [folder / f"file {number}" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return sj.make_scenario(cluster={"file": paths, **keys}).cluster.build()


def gbps(built):
    return (np.asarray(built.topology.bandwidth) / 1.25e8).round(3).tolist()


def facts(built):
    return np.asarray(built.has_gpu).sum(axis=1).tolist(), built.rack.tolist(), gbps(built)


@pytest.mark.parametrize("kind", ["slurm_topology", "host_switches"])
def test_a_tree_of_switches(folder, kind):
    built = cluster(folder, SAMPLES[kind], nic_gbps=50, uplink_gbps=[20, 10])
    assert built.rack.tolist() == [0, 0, 1, 2]
    assert gbps(built)[0] == [16, 50, 20, 10]
    capacities = np.asarray(cluster(folder, SAMPLES[kind]).topology.capacity) / 1.25e8
    assert capacities == pytest.approx([4.5] * 4 + [9] * 3 + [18, 9])


def test_files_are_joined_by_the_names_of_nodes(folder):
    built = cluster(folder, TREE, SAMPLES["node_list"], SAMPLES["bandwidth_matrix"])
    assert facts(built) == (
        [8, 8, 8, 2],
        [0, 0, 1, 2],
        [[99, 5, 6, 2.5], [5, 99, 7, 3], [6, 7, 99, 1], [2.5, 3, 1, 99]],
    )
    assert [built.gpu_types[kind] for kind in built.gpu_type] == ["t4"] * 3 + ["v100"]
    assert facts(cluster(folder, TREE, SAMPLES["nvidia_smi"]))[0] == [3] * 4
    assert gbps(cluster(folder, SAMPLES["nvidia_smi"]))[0][0] == 80
    assert facts(cluster(folder, SAMPLES["yaml"]))[:2] == ([8, 8, 8, 2], [0, 0, 0, 1])
    assert gbps(cluster(folder, "-\t3\n2\t-\n")) == [[16, 2], [2, 16]]


@pytest.mark.parametrize("kind", SAMPLES)
def test_each_kind_reads_alike_however_it_was_saved(folder, kind):
    clean, forms = facts(cluster(folder, SAMPLES[kind])), list(ENCODINGS.values())
    assert describe(folder / "file 0").format == kind
    if kind in ("host_switches", "node_list", "bandwidth_matrix"):
        forms += [lambda text: delimited(text, ";", ","), lambda text: delimited(text, "\t")]
        forms += [lambda text: "Our cluster\n# as of May\n" + text.replace("gpus", "GPUs")]
    forms += [lambda text: f"```text\n\x1b[4m{text}\x1b[0m\n```\n"]
    for form in forms:
        assert facts(cluster(folder, form(SAMPLES[kind].replace("\\\n", "")))) == clean


@pytest.mark.parametrize(
    "content",
    [
        "gpu_card_num,Server ID\n8,1\n2,2\n",
        "Host Name;# GPUs;GPU memory (GB)\na;8;80\nb;2;40\n",
        "machineId,nGPUs,gpus_used\na,8,1\nb,2,0\n",
        "node,GPU,GPUCount\na,A100,8\nb,T4,2\n",
        "hostname GPUs/node\na 8\nb 2\n",
        "NAME,nvidia.com/gpu\na,8\nb,2\n",
        "id,accelerators,count\na,8,1\nb,2,1\n",
        "node,gpu_node,num_gpu\na,1,8\nb,1,2\n",
        'node,gres\na,"gpu:a100:8,shard:64"\nb,gpu:2\n',
        "NODELIST,STATE,gpus\na,idle,8\nb,idle,2\n",
        "node_id,gpus\n1,8\n2,2\n",
        "m31,8, 24GB\nm7,2, 12GB\n",
        f"{'a' * 24},V100,96,512,8\n{'b' * 24},T4,96,512,2\n",
        f"machine,gpu_type,cap_gpu,cap_cpu,cap_mem\n{'a' * 24},T4,8,9,9\n{'b' * 24},T4,2,9,9\n",
    ],
)
def test_the_count_of_gpus_is_found_under_its_many_names(folder, content):
    assert facts(cluster(folder, content))[0] == [8, 2]


@pytest.mark.parametrize(
    "content",
    [
        "NAME   GPU\ncp-1   <none>\ncp-2   <none>\ncp-3   <none>\nw-1    8\nw-2    2\n",
        "NAME,GPU_TYPE,GPUS\na,<none>,<none>\nb,<none>,<none>\nc,<none>,0\nd,T4,8\ne,T4,2\n",
        "node;gres\na;<none>\nb;(null)\nc;None\nd;gpu:8\ne;gpu:2\n",
    ],
)
def test_none_is_a_node_without_gpus(folder, content):
    assert facts(cluster(folder, content))[0] == [0, 0, 0, 8, 2]


@pytest.mark.parametrize("content", ["node,gpus,gpu_type\na,8,H100\nb,4,T4\n", "gpu_type: mi300\n"])
def test_a_cluster_is_inspected_though_the_scenarios_jobs_cannot_run_on_it(folder, content):
    built = cluster(folder, content)
    keys = {"file": folder / "file 0"}
    found = inspect(sj.make_scenario(cluster=keys))
    assert (found.facts["cluster"]["gpus"], found.facts["trace"]["jobs"]) == (built.num_gpus, 0)
    assert str(found).startswith("Cluster: ")
    with pytest.raises(sj.InputError, match=r"unknown workload\.model"):
        inspect(sj.make_scenario(cluster=keys, workload={"model": "absent"}))


def test_other_names_for_a_nodes_type_cpus_and_memory(folder):
    built = cluster(folder, "node,model,GPU,gpu_num,cpu_num,RAM (MiB)\na,R750,A100,2,96,2048\n")
    assert (built.gpu_types, built.cpus[0], built.memory_gb[0]) == (("a100",), 96, 2)
    assert cluster(folder, "node,gpus,cpu\na,2,Xeon\n").cpus[0] == 48


@pytest.mark.parametrize(
    "content",
    [
        "nic_gbps,a,b\na,9,1\nb,4,9\n",
        "a,b\n9,1\n4,9\n",
        "GPUs\n9 1\n4 9\n",
        "nodes: [{name: a, gpus: 1}, {name: b, gpus: 1}]\nbandwidth_gbps: [[9, 1], [4, 9]]\n",
    ],
)
def test_a_lopsided_matrix_is_still_a_matrix(folder, content):
    assert gbps(cluster(folder, content)) == [[9, 1], [1, 9]]


def test_a_matrix_without_names_says_how_it_was_read(folder):
    cluster(folder, "5,5\n5,5\n")
    assert describe(folder / "file 0").notes == ["file 0 is read as Gb/s between 2 nodes."]


def test_host_ranges():
    assert expand_hosts("r[1-2]n[09-10,3],cpu1", "") == [
        *("r1n09", "r1n10", "r1n3", "r2n09", "r2n10", "r2n3", "cpu1")
    ]


@pytest.mark.parametrize(
    ("contents", "keys", "message"),
    [
        (["SwitchName=s Nodes=n[1-999999999999]"], {}, "line 1: .* more than the limit of 131,072"),
        (["SwitchName=s Nodes=n[1-999]r[1-999]c[1-999]"], {}, "more than the limit"),
        (["SwitchName=s Nodes=n[5-2]"], {}, "must run upwards"),
        (["SwitchName=s Nodes=n[1-2"], {}, "cannot read the host list"),
        (["SwitchName=s Nodes=n1 n2"], {}, "expected only Key=Value"),
        ([TREE.replace("SwitchName=s1", "SwichName=s1")], {}, "line 8: expected SwitchName="),
        ([TREE.replace("=s2 L", "=s3 L")], {}, "line 5: the switch 's3' is never defined"),
        ([TREE.replace("=s2 L", "=s2,top L")], {}, "form a loop"),
        ([TREE, "node,gpus\nn08,8\n"], {}, "the node 'm1' is in .*file 0, but not in"),
        ([TREE], {"nodes": 9}, "cannot change the 4 nodes"),
        (["node,gpus\nn1,8\nn[1-2],8\n"], {}, "line 3: node must differ"),
        (["node,gpus\nn1,8\nTotal,8\n"], {}, "line 3: node must name a node"),
        (["a,b\n9,1\n-4,9\n"], {}, "line 3: a bandwidth must be a positive number"),
        ([SAMPLES["nvidia_smi"].replace("SYS\tPHB", "SYS\tPIX")], {}, "differs from its mirror"),
        (["nodes: 4\ngpus_per_nod: 8\n"], {}, "did you mean 'gpus_per_node'"),
        (["nodes: [[[1]]]\n"], {}, "each entry of nodes"),
        (["node,gpus,cpus\na,8,64\nb,8,\nc,4,32\n"], {}, "line 3: cpus must be a number"),
        (["node gpus cpus\na 8 64\nb 8 x\nc 4 32\n"], {}, "line 3: cpus must be a number"),
        (["Knoten,gpus,cpus\n1,8,64\n2,8,64\n3,4,32\n"], {}, "line 1: missing column node"),
        (["Knoten,Karten,Kerne\n1,8,64\n2,8,64\n3,4,32\n"], {}, "could be a table of nodes or a"),
        (["a,8,64,512\nb,8,64,512\nc,0,32,256\n"], {}, "could be a table of nodes or a"),
        (["1,8,64\n2,8,64\n3,4,32\n"], {}, "could be a table of nodes or a"),
        (["node,cpus,gpus_free\na,64,8\n"], {}, "column gpus_free may hold the number"),
        (["node,gpu_type\na,A100\n", "host,cpus,H100s\na,8,8\n"], {}, "h100s may hold"),
        (["node,GPU\na,8x A100\n"], {}, "line 2: gpu must be a number"),
        (["node,gpu_num,gpu_count\na,8,8\nb,8,4\n"], {}, "line 3: gpu_count must equal gpu_num"),
        (["name,nodes,gpus\npool,16,8\n"], {}, "line 2: nodes must be the number of nodes"),
        (["node,total_gpus\nn[1-4],32\n"], {}, "of each or of all"),
        (["job_id,node,gpus\n1,a,8\n"], {}, "holds jobs"),
        (["nodes: 3\nbandwidth_gbps: [[0, 1], [1, 0]]\n"], {}, "has 2 rows for 3 nodes"),
        (["bandwidth_gbps: [[0, 1], [1]]\n"], {}, "must be a square of numbers"),
        (["#DIV/0!,2,3\n2,9,4\n3,4,9\n"], {}, "line 1: .* but is '#DIV/0!'"),
        (["5,0,4\n3,4,0\n"], {}, "a matrix must be square"),
        (["gpu_type,gpus,node\nT4,8,1\nT4,8,2\nTotal,16,3\n"], {}, "line 4: .* not a sum"),
        (["hello\n"], {}, "A cluster's file is a topology.conf"),
    ],
)
def test_bad_files(folder, contents, keys, message):
    with pytest.raises(sj.InputError, match=message):
        cluster(folder, *contents, **keys)


@pytest.mark.parametrize("kind", SAMPLES)
@settings(max_examples=40)
@given(st.lists(st.tuples(st.floats(0, 1), st.text(',;"\n\t-.:=[]09 {', max_size=2)), max_size=3))
def test_damage_gives_a_cluster_or_a_message(folder, kind, edits):
    content = SAMPLES[kind]
    for share, replacement in edits:
        at = int(share * len(content))
        content = content[:at] + replacement + content[at + 1 :]
    with contextlib.suppress(sj.InputError):
        built = cluster(folder, content)
        assert built.num_gpus > 0 and (np.asarray(built.topology.capacity) > 0).all()


# As the data's READMEs give them.
PUBLISHED = {
    "slurm_topology/superpod_circe.conf": (79, 5, {"switches": 5, "node_mentions": 80}),
    "slurm_topology/nstda_tara.conf": (10, 4, {"switches": 5, "node_mentions": 10}),
    "slurm_topology/topograph_tree.conf": (96, 12, {"switches": 19, "node_mentions": 96}),
    "slurm_topology/topograph_block.conf": (96, 12, {"switches": 12, "node_mentions": 96}),
    "alibaba_lingjun_topology/topo.csv": (847, 119, {}),
}
GPUS = {
    "alibaba_gpu_2023/openb_node_list_all_node.csv": (1523, 6212, {}),
    "alibaba_gpu_2023/openb_node_list_gpu_node.csv": (1213, 6212, {}),
    "tiresias/n32g4.csv": (32, 128, {}),
    "tiresias/cluster_spec.csv": (16, 64, {}),
    "nvidia_smi_topo/dgx1_v100.txt": (16, 16 * 8, {"SYS": 12, "NV1": 8, "NV2": 8}),
    "nvidia_smi_topo/2gpu_nvlink.txt": (16, 16 * 2, {"NV2": 1}),
    "nvidia_smi_topo/2gpu_pcie.txt": (16, 16 * 2, {"PHB": 1}),
    "nvidia_smi_topo/8xa100.txt": (16, 16 * 8, {"NV12": 28}),
    "nvidia_smi_topo/8xh100.txt": (16, 16 * 8, {"NV18": 28}),
    "nvidia_smi_topo/4gpu_pcie.txt": (16, 16 * 4, {"SYS": 4, "PXB": 1, "PIX": 1}),
}


@pytest.mark.parametrize("name", PUBLISHED | GPUS)
def test_published_totals(shared, name):
    built = sj.make_scenario(cluster={"file": shared / "data" / name}).cluster.build()
    count = built.num_racks if name in PUBLISHED else built.num_gpus
    assert (built.num_nodes, count, describe(shared / "data" / name).counts) == (PUBLISHED | GPUS)[
        name
    ]


def test_published_types(shared):
    path = shared / "data/alibaba_gpu_2023/openb_node_list_all_node.csv"
    built = sj.make_scenario(cluster={"file": path}).cluster.build()
    gpus = np.bincount(built.gpu_type, np.asarray(built.has_gpu).sum(axis=1))
    assert gpus[built.gpu_types.index("v100")] == 195 + 204
