"""Clusters from Slurm's own files and commands."""

import json

import numpy as np
import pytest

import sched_jax as sj


@pytest.fixture
def read(tmp_path):
    """Gives the cluster of some files' contents, and its notes as one text."""

    def cluster(*contents, **keys):
        paths = [tmp_path / f"file{number}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_text(content)
        spec = sj.make_scenario(cluster={"file": paths, **keys}).cluster
        return spec.build(), " ".join(spec.layout.notes)

    return cluster


def gpus(built):
    return np.asarray(built.has_gpu).sum(axis=1).tolist()


def levels(built):
    """Numbers each node's rack, and each switch above it."""
    return [(level - level.min()).tolist() for level in np.asarray(built.topology.link_above)[1:]]


# Each has two nodes of 8 A100, one of 16 V100, and one without GPUs.
NODES = {
    "slurm.conf": """ClusterName=lab  # NodeName=old Gres=gpu:4
SwitchType=switch/none
nodename=default Sockets=2 CoresPerSocket=16 ThreadsPerCore=2 RealMemory=524288
NodeName=g[1,3] Feature="ib, nvlink"\\
    Gres=gpu:nvidia_a100-sxm4-80gb:8,shard:64,gpumem:no_consume:80G
#NodeName=g2 Gres=gpu:a100:8
NodeName=DEFAULT Procs=32 RealMemory=262144
NodeName=v1 Gres=mps:1600,gpu:v100:16 State=DRAIN Reason="bad fan, CPUTot=31"
NodeName=login
NodeName=soon[1-4] Gres=gpu:h100:8 State=FUTURE
PartitionName=gpu Nodes=g[1,3],v1 Default=YES
PartitionName=cpu Nodes=login
# As scontrol has it: NodeName=g1 Arch=x86_64 CPUTot=64 CfgTRES=cpu=64
""",
    "scontrol show node": "".join(
        f"NodeName={name} Arch=x86_64 CoresPerSocket=16\n   CPUAlloc=4 CPUTot={cpus}\n"
        f"   Gres={gres}\n   GresUsed=gpu:1\n   OS=Linux 5.14 #1 SMP Tue Jan 2\n"
        f"   RealMemory={8192 * cpus} AllocMem=0\n   State=MIXED\n   AllocTRES=gres/gpu=1\n"
        "   Reason=was Gres=gpu:2 [root]\n\n"
        for name, cpus, gres in [
            ("g1", 64, "gpu:a100:8(S:0,1),shard:a100:64(S:0-1)"),
            ("g3", 64, "gpu:a100:4(S:0),gpu:a100:4(S:1)"),
            ("v1", 32, "gpu:v100:16"),
            ("login", 32, "(null)"),
        ]
    ),
    "sinfo by node": """Sat Jan 13 09:00:00 2024
NODELIST PARTITION CPUS MEMORY REASON GRES
g1 gpu* 64 524288 none gpu:a100:8(S:0-1)
g1 long 64 524288 none gpu:a100:8(S:0-1)
g3 gpu* 64 524288 Not responding gpu:a100:8(S:0-1)
v1 gpu* 32 262144 none gpu:v100:16
login cpu 32 262144 none (null)
""",
    "sinfo by partition": """\
PARTITION  NODELIST       NODES CPUS  MEMORY   GRES
gpu*       g[1,3]             2 64    524288   gpu:a100:8
long       g3                 1 64    524288   gpu:a100:8
old        v1                 1 32    262144   gpu:v100:16
cpu        login              1 32+   262144+  (null)
empty                         0 0     0        (null)
""",
    "sinfo with bars": """CPUS|MEMORY|HOSTNAMES|NODES(A/I/O/T) |GRES |NODELIST |STATE |STATE
64|524288|x|0/2/0/2 |gpu:a100:8,shard:8 |g[1,3] |idle |idle
32|262144|x|0/1/0/1 |gpu:v100:16 |v1 |idle |idle
32|262144|x|0/1/0/1 |(null) |login |idle |idle
0|0||0/0/0/0 |(null) | |n/a |n/a
""",
    "sinfo with commas": "NodeList,Gres,CPUs,Memory\ng[1,3],gpu:a100:8(S:0,1),64,524288\n"
    "v1,gpu:v100:16,32,262144\nlogin,(null),32,262144\n",
}
NODES["scontrol -o show node"] = NODES["scontrol show node"].replace("\n   ", " ")
GROUPS = [(["g1", "g3"], 64, "gpu:a100:8(S:0-1)"), (["v1"], 32, "gpu:v100:16"), (["login"], 32, "")]
NODES["sinfo --json"] = "Welcome to the lab\n" + json.dumps(
    {
        "sinfo": [
            {
                "node": {"state": ["IDLE"]},
                "nodes": {"total": len(names), "nodes": names},
                "cpus": {"total": cpus * len(names), "minimum": cpus},
                "memory": {"minimum": 8192 * cpus},
                "gres": {"total": gres, "used": "gpu:0"},
                "partition": {"name": name, "maximums": {"time": {"set": True, "number": 90}}},
            }
            for name in ("short", "long")
            for names, cpus, gres in GROUPS
        ]
    },
    indent=2,
)
NODES["scontrol show nodes --json"] = json.dumps(
    {
        "nodes": [
            {"name": name, "cpus": cpus, "real_memory": 8192 * cpus, "gres": gres, "state": "idle"}
            for names, cpus, gres in GROUPS
            for name in names
        ]
    }
)


@pytest.mark.parametrize("kind", NODES)
def test_nodes(read, kind):
    built, notes = read(NODES[kind])
    assert gpus(built) == [8, 8, 16, 0]
    assert [built.gpu_types[index] for index in built.gpu_type[:3]] == ["a100", "a100", "v100"]
    assert built.cpus.tolist() == [64, 64, 32, 32]
    assert built.memory_gb.tolist() == [512, 512, 256, 256]
    assert "MIG" not in notes and "cut" not in notes


@pytest.mark.parametrize(
    ("content", "expected", "note"),
    [
        ("NodeName=a Gres=gpu:a100:2,gpu:a100_3g.20gb:4", [6], "MIG slices count as whole GPUs: 4"),
        ("NODELIST GRES\na[1-2] gpu:1g.10gb:7", [7, 7], "MIG slices count as whole GPUs: 14"),
        ("node,gpus,gpu_type\na,7,A100-MIG-1g.5gb", [7], "MIG slices count as whole GPUs: 7"),
        ("NodeName=a Gres=gpu:t4:1,gpu:v100:2", [3], "several GPU types run as their commonest"),
        ("NodeName=a Gres=gpu\nNodeName=b Gres=gpu:2080ti:2", [1, 2], "run as t4: (unnamed)."),
        ("NodeName=a Gres=gpu:1 CPUs=4\nNodeName=b", [1, 0], "own cpus_per_node have 48: 1"),
        ("NODELIST STATE GRES\na down* gpu:4\nb idle gpu:2", [4, 2], "count as working: 1"),
        ("NODELIST GRES       CPUS\na        gpu:a100:8 4", [8], "GRES fills its column"),
        ("NodeName=a CfgTRES=cpu=4,gres/gpu=2,gres/gpu:t4=2", [2], "cluster.gpu_type=t4"),
    ],
)
def test_what_is_assumed_of_nodes_is_noted(read, content, expected, note):
    built, notes = read(content)
    assert gpus(built) == expected and note in notes


def test_included_files_are_found_beside_a_copy(read, tmp_path):
    (tmp_path / "nodes.conf").write_text("NodeName=b[1-2]\n")
    (tmp_path / "empty.conf").write_text("")
    content = "NodeName=DEFAULT Gres=gpu:2\nInclude /slurm/etc/nodes.conf\ninclude empty.conf\n"
    assert gpus(read(content + "NodeName=a Gres=gpu:4")[0]) == [2, 2, 4]


@pytest.mark.parametrize("name", ["Lab", "lab"])
def test_an_include_may_use_the_clusters_name(read, tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / f"nodes-{name}.conf").write_text("NodeName=b[1-2] Gres=gpu:2\n")
    (tmp_path / "name.conf").write_text('clustername = "Lab"\n')
    content = "Include name.conf\nInclude %c/nodes-%c.conf\nPartitionName=p Nodes=ALL\n"
    assert gpus(read(content)[0]) == [2, 2]


SITE = "NodeName=a Gres=gpu:1 Features=ib,new\nNodeName=b Gres=gpu:2\nNodeName=c Gres=gpu:4\n"


@pytest.mark.parametrize(
    "content",
    [
        SITE + "PartitionName=x Nodes=a\nPartitionName=y Nodes=c\n#PartitionName=z Nodes=b",
        SITE + 'PartitionName=DEFAULT Nodes=a,c\nPartitionName=x\nPartitionName=y Nodes=""',
        "NodeSet=fast Feature=new Nodes=c\n" + SITE + "partitionname=x nodes=fast",
        "NodeName=a CPUTot=4\n Gres=gpu:1\n Partitions=x,y\nNodeName=b CPUTot=4\n Gres=gpu:2\n"
        "NodeName=c CPUTot=4\n Gres=gpu:4\n Partitions=y\n",
        '{"errors": [], "nodes": [{"name": "a", "gres": "gpu:1", "partitions": ["x"]},'
        '{"name": "b", "gres": "gpu:2", "partitions": []},'
        '{"name": "c", "gres": "gpu:4", "partitions": ["x"]}]}',
    ],
)
def test_nodes_in_no_partition_are_left_out_of_every_file(read, content):
    built, notes = read(content)
    assert gpus(built) == [1, 4] and "left out: 1, such as b, with 2 GPUs" in notes
    matrix = ",a,b,c\na,9,1,2\nb,1,9,3\nc,2,3,9\n"
    assert gpus(read("SwitchName=s Nodes=a,b,c", content, matrix)[0]) == [1, 4]


PARTITIONS = """PartitionName=DEFAULT Nodes=ALL MaxTime=1-0
PartitionName=main Default=YES DefaultTime=59:30
PartitionName=debug MaxTime=30
PartitionName=long MaxTime=INFINITE
"""


def limits(tmp_path, cluster, jobs):
    (tmp_path / "cluster").write_text(cluster)
    (tmp_path / "jobs").write_text(jobs)
    scenario = sj.make_scenario(trace=tmp_path / "jobs", cluster={"file": tmp_path / "cluster"})
    return scenario.trace.jobs["time_limit"].fillna(0).tolist()


@pytest.mark.parametrize(
    "cluster",
    [
        SITE + PARTITIONS,
        "PARTITION TIMELIMIT NODELIST GRES\nmain* 1-00:00:00 a gpu:1\ndebug 30:00 a gpu:1\n"
        "long infinite a gpu:1\n",
    ],
)
def test_partition_limit_is_the_partitions_max_time(tmp_path, cluster):
    rows = [("main", 60, "Partition_Limit"), ("debug", 1830, "Partition_Limit")]
    rows += [("debug", 60, "00:05:00"), ("debug", 9000, "UNLIMITED"), ("long", 60, "UNLIMITED")]
    log = "Partition|ElapsedRaw|Timelimit|JobID|Submit|AllocTRES\n" + "".join(
        "|".join(map(str, row)) + f"|{number}|2025-01-01T09:00:00|gres/gpu=1\n"
        for number, row in enumerate(rows)
    )
    assert limits(tmp_path, cluster, log) == [86_400, 1800, 300, 0, 0]


def test_a_job_that_names_no_limit_gets_its_partitions_default(tmp_path):
    jobs = "job_id,submit_time,num_gpus,duration,vc\na,0,1,60,\nb,0,1,9000,main\nc,0,1,60,debug\n"
    assert limits(tmp_path, SITE + PARTITIONS, jobs) == [3600, 86_400, 1800]
    assert limits(tmp_path, NODES["sinfo --json"], jobs.replace("debug", "long")) == [0, 0, 5400]


def test_every_scheduling_key_that_is_left_out_is_named(read):
    modelled = SITE + PARTITIONS + "SchedulerType=sched/backfill\nSelectType=select/cons_tres\n"
    modelled += "PriorityWeightAge=10\nPreemptMode=OFF\nSlurmdPort=6818\nPriorityWeightAssoc=0\n"
    modelled += "PartitionName=open State=UP AllowGroups=ALL MaxNodes=UNLIMITED PriorityTier=1\n"
    assert "leaves out" not in read(modelled)[1]
    others = "SchedulerParameters=bf_window=60,bf_interval=30,defer\nPriorityFlags=MAX_TRES\n"
    others += "AccountingStorageEnforce=all\nPriorityMaxAge=soon\nNodeName=d Weight=5\n"
    others += "PartitionName=low Nodes=a PriorityTier=0 OverSubscribe=EXCLUSIVE MaxNodes=2\n"
    others += "PartitionName=two Nodes=a OverSubscribe=FORCE:2\nPreemptMode=REQUEUE,GANG\n"
    others += "PreemptType=preempt/qos\nPriorityWeightTRES=GRES/gpu=9\nPriorityCalcPeriod=1\n"
    notes = read(modelled + others)[1]
    assert (
        "file0: defer, PriorityFlags=MAX_TRES, AccountingStorageEnforce, PriorityMaxAge, "
        "MaxNodes, OverSubscribe, PreemptMode=GANG, PriorityWeightTRES."
    ) in notes


def test_plain_sinfo_names_the_nodes_for_gpus_given_elsewhere(read):
    plain = "PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST\n"
    plain += "gpu*         up   infinite      3   idle a[1-2],b\nlong up infinite 1 idle b\n"
    assert gpus(read(plain, gpus_per_node=2)[0]) == [2, 2, 2]
    assert gpus(read(plain, "node,gpus\nb,1\na[1-2],3\n")[0]) == [3, 3, 1]
    with pytest.raises(sj.InputError, match=r"no column GRES.*set cluster\.gpus_per_node"):
        read(plain)


def test_nodes_without_gpus_need_not_be_in_the_topology(read):
    built, notes = read(NODES["slurm.conf"], "BlockName=x Nodes=g1,v1\nBlockName=y Nodes=g3\n")
    assert (gpus(built), levels(built)) == ([8, 16, 8], [[0, 0, 1]])
    assert "not every file names are left out: 1" in notes


TREES = {
    "scontrol": """SwitchName=top Level=2 LinkSpeed=1 Nodes=n[1-4] Switches=p[0-1]
SwitchName=p0 Level=1 LinkSpeed=1 Nodes=n[1-3] Switches=a,b
SwitchName=a Level=0 LinkSpeed=1 Nodes=n[1-2] Switches=(null)
SwitchName=b Level=0 LinkSpeed=1 Nodes=n3
SwitchName=p1 Level=1 LinkSpeed=1 Nodes=n4 Switches=c
SwitchName=c Level=0 LinkSpeed=1 Nodes=n4
""",
    "yaml": """- topology: none
  flat: true
- topology: nvlink
  block: {blocks: [{block: all, nodes: "n[1-4]"}]}
- topology: ib
  cluster_default: True
  tree:
    switches:
    - {switch: a, nodes: [n1, n2]}
    - {switch: b, nodes: n3}
    - {switch: c, nodes: n4}
    - switch: p0
      children: a,b
    - {switch: p1, children: c}
    - switch: top
      children: p[0-1]
""",
}


@pytest.mark.parametrize("kind", TREES)
def test_trees(read, kind):
    built, notes = read(TREES[kind])
    assert levels(built) == [[0, 0, 1, 2], [0, 0, 0, 1]]
    assert "fabrics" not in notes and "named again" not in notes
    assert ("ignored topologies: none, nvlink" in notes) == (kind == "yaml")


@pytest.mark.parametrize(
    "content",
    [
        "BlockSizes=1,2,4,8\n" + "".join(f"BlockName=b{i} Nodes=n{i}\n" for i in range(6)),
        "".join(f"BlockName=b{i} BlockIndex={i} Nodes=n{i} BlockSize=1\n" for i in range(6))
        + "AggregatedBlock=b[0-1] BlockIndex=6 Nodes=n[0-1] BlockSize=2\n"
        + "AggregatedBlock=b[0-3] BlockIndex=9 Nodes=n[0-3] BlockSize=4\n",
        "- topology: t\n  block:\n    block_sizes: [1, 2, 4]\n    blocks:\n"
        + "".join(f"    - {{block: b{i}, nodes: n{i}}}\n" for i in range(6)),
    ],
    ids=["conf", "scontrol", "yaml"],
)
def test_block_sizes_are_levels(read, content):
    built, notes = read(content)
    assert levels(built) == [[0, 1, 2, 3, 4, 5], [0, 0, 1, 1, 2, 2], [0, 0, 0, 0, 1, 1]]
    assert "fabrics" not in notes


def test_published_blocks_and_fabrics(read, shared):
    folder = shared / "data/slurm_topology"
    built = read((folder / "topograph_block.conf").read_text())[0]
    assert [max(level) + 1 for level in levels(built)] == [12, 6, 3]
    assert "keeps 5 fabrics apart" in read((folder / "superpod_circe.conf").read_text())[1]


def test_fabrics_that_slurm_keeps_apart_are_noted(read):
    leaves = "SwitchName=a Nodes=n1\nSwitchName=b Nodes=n2\nSwitchName=c Nodes=n3\n"
    apart = leaves + "SwitchName=ib Switches=a,b\n"
    assert "Slurm keeps 2 fabrics apart (ib, c)" in read(apart)[1]
    assert "fabrics" not in read(apart + "SwitchName=eth Switches=a,b,c\n")[1]
    by_partition = "- {topology: x, tree: {switches: [{switch: s, nodes: n1}]}}\n"
    built, notes = read(by_partition + by_partition.replace("x", "y").replace("n1", "n2"))
    assert built.num_racks == 2 and "2 fabrics apart (x, y)" in notes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ClusterName=a\nPartitionName=b Nodes=ALL", "names no nodes"),
        ("NodeName=a CPUs=4", "no node has a GRES"),
        ("NodeName=a Gres=gpu:4\nInclude absent.conf", "line 2: cannot find the included"),
        ("NodeName=a Gres=gpu:4\nInclude file0", "line 2: includes a file twice"),
        ("NodeName=a Gres=gpu:4\nNodeNmae=b Gres=gpu:4", "line 2: .* must begin with NodeName="),
        ("NodeName=a Gres=gpu:4\nNodeName=a Gres=gpu:2", "line 2: the node 'a' has other GPUs"),
        ("NodeName=a Gres=gpu:a100:eight", "expected GPUs such as gpu:a100:8"),
        ("NodeName=a Gres=gpu:99999", "limit of 4,096 GPUs"),
        ("NodeName=a Gres=gpu:4 RealMemory=1T", "realmemory must be a whole number"),
        ("NodeName=a[1-9000]\nNodeName=b[1-125000]", "line 2: past the limit of 131,072 nodes"),
        ("NodeName=a Name=gpu File=/dev/nvidia[0-3]", "this is gres.conf"),
        ("NodeName=a CPUTot=4\n Gres=gpu:1\nNodeName=b CPUTot=4", "line 3: .* cut short"),
        ("NODELIST GRES\na gpu:tesla_", "line 2: GRES may be cut short"),
        ("NODELIST GRES\na gpu:t4:2,gp", "line 2: GRES may be cut short"),
        ("NODELIST GRES      \na        gpu:v100:1", "GRES may be cut short"),
        ("NODELIST       GRES\na        gpu:v100:1", "GRES may be cut short"),
        ("NODELIST|GRES      |CPUS\na|gpu:v100:1|4", "GRES may be cut short"),
        ("NODELIST   GRES\ngpu[01-04, gpu:4", "line 2: NODELIST is cut short"),
        ("NODELIST   NODES GRES\ngpu[01-04] 6     gpu:4", "line 2: NODELIST is cut short"),
        ("NODELIST   GRES\ngpu-node-0 gpu:4\ngpu-node-0 gpu:4", "line 3: NODELIST is cut short"),
        ("NODELIST  CPUS GRES\ngpu-node-064   gpu:4", "line 2: 2 values under 3 columns"),
        ("NODELIST,GRES\na,b,gpu:4", "line 2: 3 values under 2 columns"),
        ("NODELIST|GRES\na|gpu:4\nTotal|", "line 3: must name nodes, not a sum"),
        ("NODELIST|GRES\na|gpu:4\nb|**gpu:4**", "line 3: expected GRES such as"),
        ('NodeName=a Gres=gpu:4\nNodeName="b Gres=gpu:4"', "line 2: expected only Key=Value"),
        ('{"meta": {},\n "nodes": [{"name": "a"}]}', "line 2: JSON, but not a node .* no 'gres'"),
        ('{"sinfo": [{"gres": {"total": ""}, "nodes": {"nodes": "a"}}]}', "not a list of names"),
        ("meta: {}\nnodes: [{name: a}]", "with --json, not --yaml"),
        ("NodeName=a Gres=gpu:4\nInclude %c.conf", "line 2: %c stands for the ClusterName"),
        ("NodeName=a Gres=gpu:4\nPartitionName=p Nodes=b", "none of its nodes is in a partition"),
        ("NodeName=a Gres=gpu:4\nPartitonName=p Nodes=a", "line 2: .* with PartitionName="),
        ("NodeName=a Gres=gpu:4\nPartitionName=p Nodes=a MaxTime=2d", "line 2: maxtime must be"),
        ("BlockName=a Nodes=n1\nBlockSizes=4,6", "line 2: block sizes must be"),
        ("- {topology: a, flat: true}", "names no nodes in a tree or in blocks"),
        ("- {topology: a, tree: {switches: [{switch: s, node: n}]}}", "did you mean 'nodes'"),
        ("- {topology: a, tree: {switches: [{switch: s, children: t}]}}", "never defined"),
        ("- {topology: a, tree: [s]}", "tree must hold a list of switches"),
    ],
)
def test_bad_files(read, content, message):
    with pytest.raises(sj.InputError, match=message):
        read(content)
