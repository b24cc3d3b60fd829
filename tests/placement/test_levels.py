"""Trees with levels above the racks."""

import jax
import numpy as np
import pytest

import sched_jax as sj

TREE = {"nodes": 16, "gpus_per_node": 4, "nodes_per_rack": 2, "racks_per_block": [2, 2]}


def test_keys_give_the_levels_and_their_bandwidths():
    keys = TREE | {"nic_gbps": 80, "uplink_gbps": [40, 16, 8]}
    gbps = sj.make_scenario(cluster=keys).cluster.build().topology.bandwidth / 1.25e8
    assert np.asarray(gbps)[0, [1, 2, 4, 8]].tolist() == pytest.approx([80, 40, 16, 8])


@pytest.mark.parametrize("counts", [0, "two", [2] * 8])
def test_bad_counts_are_refused(counts):
    with pytest.raises(sj.InputError, match="racks_per_block"):
        sj.make_scenario(cluster={"racks_per_block": counts}).cluster.build()


def test_topology_takes_the_lowest_domain_that_holds_a_job():
    scenario = sj.make_scenario(cluster=TREE)
    place = jax.jit(lambda seen: sj.place(seen, seen.request.gpus, "topology"))

    def nodes_taken(busy, gpus):
        jobs = [{"num_gpus": 4 * len(busy), "remaining": 9, "nodes": np.repeat(busy, 4).tolist()}]
        seen = sj.make_observation([*jobs, {"num_gpus": gpus, "remaining": 9}], scenario)
        return np.flatnonzero((np.asarray(place(seen)) == 1).any(axis=1)).tolist()

    # Free racks lie in the first three blocks, but only the last has three free nodes.
    assert nodes_taken([2, 3, 6, 7, 10, 11, 15], 12) == [12, 13, 14]
    # No block holds the job, and only the second half of the cluster does.
    assert nodes_taken([4, 5, 6, 7, 11, 15], 20) == [8, 9, 10, 12, 13]


@pytest.mark.slow
def test_the_bytes_across_each_level_are_counted(tmp_path):
    (tmp_path / "jobs.csv").write_text("job_id,submit_time,num_gpus,duration\na,0,64,100\n")
    scenario = sj.make_scenario("pollux", trace=tmp_path / "jobs.csv", cluster=TREE)
    sent = sj.compare(scenario, ["fifo"]).summary.set_index("metric")["mean"]
    names = [f"cross_{level}_bytes" for level in ("node", "rack", "block", "level_3")]
    # The ring enters each of the 16 nodes, 8 racks, 4 blocks and 2 halves once.
    assert (sent[names] / sent[names[-1]]).tolist() == pytest.approx([8, 4, 2, 1])
