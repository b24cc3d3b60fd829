"""A site's accounts, QOS and rules, from its files to the arrays that `slurm` reads."""

import gzip

import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.io.clusters import describe
from sched_jax.scenario.simulator import build

TREE = {
    ("science", ""): ("root", 3),
    ("physics", ""): ("science", 2),
    ("physics", "ann"): ("physics", 5),
    ("arts", ""): ("root", 1),
    ("arts", "bob"): ("arts", None),
}
SSHARE = """\
Account|User|RawShares|NormShares|FairShare
root|||1.000000|0.5
 science||3|0.75|
  physics||2|0.75|
   physics|ann|5|0.75|1.0
 arts||1|0.25|
  arts|bob|parent|0.25|0.5
"""
PARENTS = """\
Cluster|Account|User|Par Name|Share|
c|root|||1|
c|physics|ann||5|
c|physics||science|2|
c|science||root|3|
c|arts||root|1|
c|arts|bob||parent|
"""
LAYOUTS = {
    "sshare -P": SSHARE,
    "sacctmgr -p": PARENTS,
    "a spreadsheet": "Shares in May\r\n\r\n" + PARENTS.replace("|", ";").replace("\n", "\r\n"),
    "edited by hand": PARENTS.replace("||science", "||Science") + "Total||||11|\n",
    "a prompt": "$ sshare -aP --delimiter=,\n" + SSHARE.replace("|", ","),
    "sshare": """\
Account          User  RawShares
---------- ---------- ----------
root
 science                       3
  physics                      2
   physics        ann          5
 arts                          1
  arts            bob     parent
""",
    "sacctmgr dump": """\
# Lines like this one: Account - 'cs':Fairshare=399
Cluster - 'c':Fairshare=1:QOS='normal'
Parent - 'root'
Account - 'science':Description='a: b':Fairshare=3
Account - 'arts'
Parent - 'science'
Account - 'physics':Fairshare=2
Parent - 'physics'
User - 'ann':DefaultAccount='physics':Fairshare=5
Parent - 'arts'
User - 'bob':Fairshare=2147483647
""",
}
NODES = "NodeName=n[1-4] Gres=gpu:4\n"
JOBS = {"submit_time": 0, "num_gpus": 1, "duration": 9, "user": ["ann", "bob"]}
JOBS |= {"tenant": ["physics", "arts"], "qos": ["low", "high"], "partition": ["a", "b"]}


@pytest.fixture
def site(tmp_path):
    def site(*texts, jobs=JOBS):
        files = [tmp_path / f"file{n}" for n in range(len(texts))]
        for path, text in zip(files, texts, strict=True):
            path.write_text(text)
        world, workload = build(
            sj.make_scenario(
                trace=pd.DataFrame(jobs).reset_index(names="job_id"), cluster={"file": files}
            )
        )
        return world.cluster.site, " ".join(workload.notes)

    return site


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_tree(tmp_path, layout):
    (tmp_path / "shares").write_bytes(gzip.compress(LAYOUTS[layout].encode()))
    described = describe(tmp_path / "shares")
    assert described.rules.associations == TREE and not described.notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SSHARE.replace("science", "scien+"), "'scien\\+' is cut short"),
        (SSHARE.replace("|5|", "|many|"), "line 5: rawshares must be a whole number"),
        (SSHARE[:-12], "line 7: expected 5 cells"),
        (PARENTS.replace("c|arts", "d|arts"), "accounts of 2 clusters"),
        (PARENTS.replace("science||root", "science||physics"), "loop"),
        ("Account|Share\nphysics|2\nphysics|5\n", "line 3: 'physics' is listed again"),
        ("Name|Priority\n", "no rows"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused(site, text, message):
    with pytest.raises(sj.InputError, match=message):
        site(NODES, text)


def test_each_user_in_each_account_has_a_leaf_of_its_own(site):
    accounts = site(NODES, SSHARE)[0].accounts
    assert accounts.share[:, :2].T.tolist() == [[0.75, 1, 1], [0.25, 1, 1]]
    assert accounts.branch[:, :2].T.tolist() == [[0, 0, 0], [1, -1, -1]]
    many = JOBS | {key: "x" for key in ("user", "qos", "partition")}
    accounts = site(NODES, jobs=many | {"tenant": [f"lab{n}" for n in range(700)]})[0].accounts
    assert len(np.unique(accounts.branch[0][accounts.is_real])) == 700


def test_what_is_assumed_or_left_out_is_said(site):
    conf = NODES + "PriorityWeightFairshare=1\nPriorityWeightQOS=1\nTopologyPlugin=topology/block\n"
    notes = site(conf)[1]
    assert all(name in notes for name in ("sshare -aP", "show qos", "topology.conf"))
    qos = "Name|Priority|MaxTRESPU|GraceTime|PreemptMode\nlow|1|gres/gpu=4|00:00:00|cancel\n"
    notes = site(conf, "Account|User|Share\nphysics||2\n", qos, "BlockName=b Nodes=n[1-4]")[1]
    assert "file2: MaxTRESPU, PreemptMode." in notes and "have priority 0: high." in notes
    assert "which account is under which" in notes and "under root: 1, such as arts" in notes
    assert "to cluster.file" not in notes


def test_a_higher_tier_preempts_only_where_the_site_says_so(site):
    conf = NODES + "PartitionName=a Nodes=ALL\nPartitionName=b Nodes=n1 Priority=5\n"
    plain = site(conf)[0]
    assert plain.preemption is None and plain.partitions.tier.tolist() == [0, 1, 0]
    assert plain.partitions.factor[:2].tolist() == pytest.approx([0.2, 1])
    conf += "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\n"
    assert site(conf)[0].preemption.may_stop[:2, :2].tolist() == [[False, False], [True, False]]
    assert site(conf.replace("ALL", "ALL PreemptMode=OFF"))[0].preemption is None


def test_blocks_and_weights_follow_their_nodes(site):
    nodes = "NodeName=n[1-2] Gres=gpu:4 Weight=9\nNodeName=n[3-4] Gres=gpu:4\n"
    found = site(nodes, "BlockName=x Nodes=n[3-4]\nBlockName=y Nodes=n[1-2]\n")[0]
    pairs = zip(found.blocks.base.tolist(), found.node_rank.tolist(), strict=True)
    assert sorted(pairs) == [(0, 0), (0, 0), (1, 1), (1, 1)] and found.blocks.sizes == (2, 4)


def test_a_cluster_without_rules_has_no_site():
    assert build(sj.make_scenario("pollux"))[0].cluster.site is None
