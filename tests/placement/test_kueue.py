"""The placer `kueue`, and the levels, pods and slices that jobs ask for."""

import json
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.backend import lanes
from sched_jax.cluster.domains import WHOLE_CLUSTER
from sched_jax.placement.limits import Limits
from sched_jax.scenario.matching import build_for
from sched_jax.workload.jobs import LevelRequest, NodeRequest

pytestmark = pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")
NODES, BAYS = 8, 48
TREE = {"nodes": NODES, "gpus_per_node": 4, "nodes_per_rack": 2, "racks_per_block": 2}
init, step = jax.jit(sj.Sim.init), jax.jit(sj.Sim.step)


def padded(case):
    """Gives a case its leaves, and arrays of one shape. Each pod is one GPU."""
    room, names = Counter(), case["levels"][::-1]
    for path, pods in case["nodes"]:
        room[tuple(path)] += pods
    leaves = sorted(room)
    paths = pd.Series(leaves + [("spare",)] * (NODES - len(leaves)))
    above = [paths.map(lambda path, n=n: path[:-n]).factorize()[0] for n in (1, 2)]
    links = np.array([np.arange(NODES), *above]) + NODES * np.arange(3)[:, None]
    free = [room[path] for path in paths]

    def level(key, default):
        return names.index(case[key]) if key in case else default

    levels = [level(key, WHOLE_CLUSTER) for key in ("required", "preferred")]
    knobs = [*levels, 1, level("slice_level", 0), case.get("slice_size", 1)]
    return leaves, (links, free, case["pods"], knobs)


@pytest.mark.slow
def test_kueue_s_own_cases(shared):
    lines = (shared / "data/kueue_tas/cases.jsonl").read_text().splitlines()
    cases = [c for c in map(json.loads, lines) if not c["gates"].get("TASBalancedPlacement")]
    leaves, arrays = zip(*map(padded, cases), strict=True)
    scenario = sj.make_scenario(cluster=TREE | {"gpus_per_node": BAYS})
    seen = sj.make_observation([{"num_gpus": 1, "remaining": 9}] * 2, scenario)

    def place(links, free, pods, knobs):
        # Job 0 holds all the GPUs that are not to be free. Job 1 is the case's.
        gpu_job = jnp.where(jnp.arange(BAYS) < free[:, None], -1, 0)
        held = jnp.zeros_like(seen.gpus).at[0].set(jnp.sum(gpu_job == 0))
        gpus = held.at[1].set(pods)
        own = seen.replace(
            cluster=seen.cluster.replace(topology=seen.cluster.topology.replace(link_above=links)),
            request=seen.request.replace(gpus=gpus, min_gpus=gpus, max_gpus=gpus),
            gpu_job=gpu_job,
            gpus=held,
        )
        return jnp.sum(sj.place(own, gpus, sj.Kueue(*knobs)) == 1, axis=1)

    columns = [np.array(column, np.int32) for column in zip(*arrays, strict=True)]
    placed = np.asarray(jax.jit(jax.vmap(place))(*columns))
    assert len(cases) == 42
    for case, paths, counts in zip(cases, leaves, placed, strict=True):
        names = [path[-1] if case["levels"][-1] == "host" else "/".join(path) for path in paths]
        found = {names[node]: counts[node] for node in np.flatnonzero(counts)}
        assert found == (case["expected"] or {}), case["name"]


def scenario_of(jobs):
    """All these traces have one shape, so that each policy is compiled once."""
    late = {"submit_time": 1e6, "num_gpus": 1, "duration": 1, "preferred_level": "node"}
    trace = pd.DataFrame([*jobs, *[late] * (12 - len(jobs))]).rename_axis("job_id").reset_index()
    return sj.make_scenario(trace=trace, cluster=TREE, physics="ideal")


def job(submit, gpus, duration, **more):
    return {"submit_time": submit, "num_gpus": gpus, "duration": duration, **more}


def starts(policy, jobs):
    """Gives each job's start, and its GPUs on each node then."""
    sim, found = sj.make_sim(scenario_of(jobs)), {}
    with lanes.serial():
        episode = init(sim, policy, jax.random.key(0))
        while len(found) < len(jobs):
            before = float(episode.state.now.high)
            state = jax.device_get((episode := step(sim, policy, episode)).state)
            assert not state.fault and before < 1e6
            for slot in np.unique(state.gpu_job[state.gpu_job >= 0]):
                start = float(state.slots.account.start.high[slot])
                own = (state.gpu_job == slot).sum(axis=1).tolist()
                found.setdefault(int(state.slots.facts.index[slot]), (start, own))
    return [found[index] for index in range(len(jobs))]


# They leave three GPUs free in each rack, until the last of them ends at 50.
RACK_FILLERS = [job(n, 5, 100 if n < 3 else 47, required_level="rack") for n in range(4)]


@pytest.mark.slow
@pytest.mark.parametrize("own", [True, False])
def test_a_job_waits_for_its_required_level_and_holds_up_the_queue(own):
    policy = sj.make_policy("fifo", placer=f"kueue:required={'none' if own else 'rack'}")
    jobs = [*RACK_FILLERS, job(10, 4, 99, required_level="rack" if own else ""), job(11, 1, 99)]
    waiter, follower = starts(policy, jobs)[-2:]
    assert waiter == (50, [0, 0, 0, 0, 0, 0, 4, 0]) and follower[0] == 50


@pytest.mark.slow
def test_what_a_job_asks_for_goes_before_the_knobs():
    policy = sj.make_policy("fifo", placer="kueue:required=rack")
    placed = starts(policy, [*RACK_FILLERS, job(10, 4, 99, preferred_level="rack")])[-1]
    assert placed == (10, [0, 3, 0, 1, 0, 0, 0, 0])


@pytest.mark.slow
def test_any_placer_keeps_a_job_s_level_pods_and_slices():
    jobs = [
        job(0, 6, 99, required_level="block", gpus_per_pod=3),
        job(1, 12, 99, slice_level="rack", slice_size=3, gpus_per_pod=2),
        job(2, 4, 99, required_level="rack", num_nodes=2),
    ]
    (_, pods), (_, sliced), (_, counted) = starts(sj.make_policy("fifo", placer="spread"), jobs)
    assert pods == [3, 3, 0, 0, 0, 0, 0, 0]
    assert sorted(np.reshape(sliced, (4, 2)).sum(axis=1)) == [0, 0, 6, 6]
    assert not np.any(np.array(sliced) % 2)
    assert sorted(np.reshape(counted, (4, 2)).tolist()) == [[0, 0]] * 3 + [[2, 2]]


def test_a_job_is_drawn_in_whole_pods_and_slices_just_if_it_fits():
    rng, count = np.random.default_rng(0), 500
    cluster = (
        sj.make_scenario(cluster=TREE).cluster.build().with_node_sets(np.ones((1, NODES), bool))
    )
    free, order = rng.integers(0, 5, (2, count, NODES), np.int32)
    required, level, pod, size, slices = rng.integers(
        [0, 0, 1, 1, 1], [4, 3, 3, 4, 4], (count, 5)
    ).T
    gpus = pod * size * slices
    levels = LevelRequest.of(np, gpus, True, (required, required, level), pod, size)

    def draw(levels, free, gpus, order):
        request = NodeRequest(
            jnp.zeros(1, int), jnp.int32(0), jnp.int32(4), jnp.array(False), levels
        )
        return Limits.of_request(cluster, request).draw(free, gpus, lambda _: [order])

    drawn = np.asarray(jax.jit(jax.vmap(draw))(levels, free, np.int32(gpus), order))
    for n, taken in enumerate(drawn):
        shape = (NODES >> required[n], -1, 2 ** min(level[n], required[n]))
        room = ((free[n] // pod[n]).reshape(shape).sum(axis=2) // size[n]).sum(axis=1)
        assert taken.sum() == gpus[n] * (room.max() >= slices[n]) and (taken <= free[n]).all()
        by_slice = taken.reshape(shape).sum(axis=2)
        assert not (taken % pod[n]).any() and not (by_slice % (pod[n] * size[n])).any()
        assert by_slice.any(axis=1).sum() <= 1
    assert 0.2 < drawn.any(axis=1).mean() < 0.8


def test_the_engine_refuses_a_job_across_its_required_level():
    across = {"num_gpus": 2, "remaining": 9, "nodes": [1, 2], "required_level": "rack"}
    with pytest.raises(sj.InputError, match="required_level"):
        sj.make_observation([across], sj.make_scenario(cluster=TREE))


def test_a_job_that_no_domain_can_hold_is_refused():
    with pytest.raises(sj.InputError, match=r"needs 9 GPUs, but its required level.* leave it 8"):
        sj.make_sim(scenario_of([job(0, 9, 5, required_level="rack")]))
    policy = sj.make_policy("fifo", placer="kueue:required=node")
    with pytest.raises(sj.InputError, match=r"needs 9 GPUs, but kueue's .* leave it 4"):
        build_for(scenario_of([job(0, 9, 5)]), {"fifo": policy})


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ("require=rack", "did you mean 'required'"),
        ("required=racks", "unknown level 'racks'"),
        ("slice_size=0", "slice_size"),
        ("slice_level=rack", "needs a slice_size"),
        ("required=rack:preferred=node", "not both"),
    ],
)
def test_bad_knobs(knobs, message):
    with pytest.raises(sj.InputError, match=message):
        sj.make_policy("fifo", placer=f"kueue:{knobs}")
