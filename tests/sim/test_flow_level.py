"""The engine's contention against SimGrid's flows. docs/validation.md describes the cases.

`pytest -s` prints the errors that the page reports.
"""

import dataclasses
import json

import jax
import numpy as np
import pandas as pd
import pytest
from paths import ROOT
from test_network import TOY

import sched_jax as sj

NODES, BAYS, JOBS = 16, 8, 10


class Pinned(sj.Policy):
    gpu_job: jax.Array

    def decide(self, memory, observation, key):
        return memory, sj.Decision(self.gpu_job)


@jax.jit
def first_speeds(sim, policy):
    def speeds(contention):
        world = sim.world.replace(physics=sim.world.physics.replace(contention=contention))
        varied = sim.replace(world=world)
        start = varied.init(policy, jax.random.key(0))
        started = jax.lax.fori_loop(0, 2, lambda _, state: varied.step(policy, state), start)
        return started.state.rates.speed

    return jax.lax.map(speeds, np.float32([0, 1]))


def errors(case, folder, sharing):
    """Pins a ring of one GPU a node for each row, and compares the slowdowns with SimGrid's."""
    gpu_job, models, gpus = np.full((NODES, BAYS), -1, np.int32), {}, np.ones(JOBS, int)
    for slot in range(JOBS):  # the jobs that only pad the case are never started
        model = TOY
        if slot < len(case):
            row = case.iloc[slot]
            nodes = list(map(int, row.nodes.split()))
            gpus[slot] = len(nodes)
            gpu_job[nodes, (gpu_job[nodes] >= 0).sum(axis=1)] = slot
            model = dataclasses.replace(
                TOY,
                compute_fixed=row.compute_s,
                gradient_bytes=row.edge_gb * 1e9 * len(nodes) / (2 * len(nodes) - 2),
                overlap=float(row.overlap),
            )
        models[f"job{slot}"] = dataclasses.asdict(model) | {"compute_per_sample": 1e-12}
    (folder / "models.json").write_text(json.dumps({"format_version": 1, "models": models}))
    jobs = {"job_id": range(JOBS), "submit_time": 0, "num_gpus": gpus, "duration": 1e4}
    scenario = sj.make_scenario(
        trace=pd.DataFrame(jobs | {"model": list(models)}),
        workload={"profiles": folder / "models.json"},
        cluster={
            "nodes": NODES,
            "gpus_per_node": BAYS,
            "nodes_per_rack": case.nodes_per_rack.iloc[0],
            "nic_gbps": 8,
            "uplink_gbps": 8 * case.uplink_over_nic.iloc[0],
        },
        physics={"sharing": sharing},
    )
    alone, shared = np.asarray(first_speeds(sj.make_sim(scenario, window=JOBS), Pinned(gpu_job)))
    return abs(alone[: len(case)] / shared[: len(case)] / case.slowdown - 1)


def all_errors(table, folder, sharing):
    found = pd.concat([errors(case, folder, sharing) for _, case in table.groupby("case")])
    print(sharing, found.describe([0.95]).round(4).to_dict())
    return found


@pytest.mark.slow
def test_every_job_on_one_link_is_within_two_per_cent(shared, tmp_path):
    table = pd.read_csv(shared / "data/simgrid_one_link/one_link.csv")
    table = table.assign(
        nodes=[f"{job} {job + 8}" for job in table.job],
        nodes_per_rack=8,
        uplink_over_nic=1,
        edge_gb=table.send_s,
        overlap=1,
        slowdown=table.simgrid,
    )
    assert all_errors(table, tmp_path, "queue").max() < 0.02


@pytest.mark.slow
def test_rings_on_several_links_are_within_five_per_cent_on_average(tmp_path):
    table = pd.read_csv(ROOT / "tests/sim/simgrid_rings.csv")
    found = all_errors(table, tmp_path, "queue")
    by_kind = found.groupby([table.nodes_per_rack < NODES, table.overlap > 1]).mean()
    print(by_kind.round(4))
    assert len(by_kind) == 4 and by_kind.max() < 0.05
