"""Schedules of jobs that may run only on some nodes, worked out by hand.

All traces here are padded to one shape, so that each kind of policy is compiled once.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.placement.limits import Limits
from sched_jax.workload.jobs import NodeRequest

pytestmark = pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")
SITE = """
NodeName=a[0-1] Gres=gpu:t4:4
NodeName=b[2-3] Gres=gpu:t4:4
NodeName=big Gres=gpu:t4:8
PartitionName=a Nodes=a[0-1]
PartitionName=b Nodes=b[2-3]
PartitionName=all Nodes=ALL
"""
JOBS, LATE = 24, 1e6
init, step = jax.jit(sj.Sim.init), jax.jit(sj.Sim.step)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    (path := tmp_path_factory.mktemp("site") / "slurm.conf").write_text(SITE)
    return {"file": path}


def job(submit, gpus, duration, partition="all", **more):
    times = {"submit_time": submit, "duration": duration}
    return times | {"num_gpus": gpus, "partition": partition} | more


def scenario_of(jobs, cluster, **keys):
    padding = (job(LATE, 1, 1, "a,b", tenant=name) for name in itertools.cycle("xy"))
    trace = pd.DataFrame([*itertools.islice(itertools.chain(jobs, padding), JOBS)])
    trace = trace.assign(job_id=trace.index)
    return sj.make_scenario(trace=trace, cluster=cluster, physics="ideal", **keys)


def schedule(policy, jobs, cluster, **keys):
    """Gives each job's end, and its GPUs on each node when it first had any."""
    sim = sj.make_sim(scenario_of(jobs, cluster, **keys))
    policy = sj.make_policy(policy) if isinstance(policy, str) else policy
    episode, places = init(sim, policy, jax.random.key(0)), {}
    while np.asarray(episode.state.ended) < JOBS:
        episode = step(sim, policy, episode)
        state = jax.device_get(episode.state)
        assert not state.fault
        for slot in np.unique(state.gpu_job[state.gpu_job >= 0]):
            own = (state.gpu_job == slot).sum(axis=1).tolist()
            places.setdefault(int(state.slots.facts.index[slot]), own)
    return state.end.to_float64()[: len(jobs)].round(2).tolist(), places


def by_counts(policy, jobs, gpus):
    """Works out the ends on a plain pool of GPUs."""
    left, held, ends, now = [own["duration"] for own in jobs], set(), {}, 0
    while len(ends) < len(jobs):
        present = [n for n, own in enumerate(jobs) if own["submit_time"] <= now and n not in ends]
        if policy == "srtf":
            present, held = sorted(present, key=left.__getitem__), set()
        for n in [n for n in present if n not in held]:
            if sum(jobs[other]["num_gpus"] for other in {*held, n}) <= gpus:
                held.add(n)
            elif policy == "fifo":
                break
        now += 1
        for n in sorted(held):
            left[n] -= 1
            if not left[n]:
                ends[n] = now
                held.remove(n)
    return [ends[n] for n in range(len(jobs))]


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["fifo", "fifo_skip", "srtf"])
@pytest.mark.parametrize("seed", range(4))
def test_disjoint_partitions_are_separate_clusters(site, policy, seed):
    rng = np.random.default_rng(seed)
    columns = (np.arange(22) * 7, rng.integers(1, 9, 22), rng.integers(5, 120, 22))
    jobs = [job(*row, rng.choice(["a", "b"])) for row in np.transpose(columns).tolist()]
    ends = np.array(schedule(policy, jobs, site)[0])
    for name in "ab":
        is_own = np.array([own["partition"] == name for own in jobs])
        assert ends[is_own].tolist() == by_counts(policy, [*itertools.compress(jobs, is_own)], 8)


A_IS_FULL = job(0, 8, 100, "a")
CASES = {
    "a blocked job holds up only the nodes that it could use": (
        "fifo",
        [job(0, 1, 100, "a"), job(1, 8, 10, "a"), job(2, 1, 10, "a"), job(3, 16, 10)],
        [100, 110, 120, 13],
    ),
    "nodes that are too small for a blocked job stay open": (
        "fifo",
        [job(0, 8, 100, num_nodes=1), job(1, 8, 10, num_nodes=1), job(2, 16, 10)],
        [100, 110, 12],
    ),
    "a job takes the first of its partitions that has room, and never both": (
        "fifo_skip",
        [job(0, 4, 100, "a"), job(1, 6, 50, "a,b"), job(2, 6, 10, "a,b")],
        [100, 51, 61],
    ),
    "a job waits for its count of nodes, though enough GPUs are free": (
        "fifo_skip",
        [job(0, 2, 100, "a", num_nodes=2), job(1, 4, 10, "a", num_nodes=1), job(2, 6, 10, "a")],
        [100, 110, 12],
    ),
    "an exclusive job waits for an empty node, and keeps it": (
        "fifo_skip",
        [
            job(0, 2, 20, "a", num_nodes=2),
            job(1, 5, 100, "a", exclusive=True),
            job(30, 1, 10, "a"),
        ],
        [20, 120, 130],
    ),
    "a short job preempts only on its own nodes": (
        "srtf",
        [A_IS_FULL, job(1, 8, 900, "b"), job(2, 8, 800), job(3, 8, 10, "a")],
        [110, 901, 802, 13],
    ),
    "a job that cannot fit preempts nobody": (
        "srtf",
        [job(0, 1, 20, "a"), job(1, 7, 900, "a"), job(2, 8, 50, "a")],
        [20, 951, 70],
    ),
    "a preempted job moves to other nodes of its own": (
        "srtf",
        [job(0, 8, 100, "a,b"), job(1, 8, 10, "a")],
        [100, 11],
    ),
    "each partition has a reservation, and short jobs go ahead of it": (
        "easy",
        [
            *(job(0, 4, 100, name) for name in "ab"),
            *(job(1, 8, 10, name) for name in "ab"),
            *(job(2, 4, 500, name) for name in "ab"),
            *(job(3, 4, 50, name) for name in "ab"),
        ],
        [100, 100, 110, 110, 610, 610, 53, 53],
    ),
    "a long job backfills on the node that is not reserved": (
        "easy",
        [
            job(0, 3, 100, "a", num_nodes=1),
            job(0, 2, 900, "a", num_nodes=1),
            job(1, 4, 10, "a", num_nodes=1),
            job(2, 1, 500, "a"),
        ],
        [100, 900, 110, 502],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_by_hand(site, case):
    policy, jobs, ends = CASES[case]
    assert schedule(policy, jobs, site)[0] == ends


@pytest.mark.slow
@pytest.mark.parametrize("placer", ["pack", "spread", "emptiest", "topology", "least_loaded"])
def test_each_placer_keeps_a_count_of_nodes(site, placer):
    jobs = [job(0, 12, 50, num_nodes=2), job(1, 6, 50, num_nodes=3), job(60, 4, 9, exclusive=True)]
    places = schedule(sj.make_policy("fifo", placer=placer), [*jobs, job(61, 1, 1)], site)[1]
    assert [sorted(filter(None, places[n])) for n in range(3)] == [[4, 8], [2, 2, 2], [4]]


@pytest.mark.slow
def test_a_placer_that_would_leave_a_job_no_room_is_overruled(site):
    jobs = [job(0, 4, 50, "a"), job(0, 4, 50, "a", num_nodes=1), job(1, 1, 1)]
    assert schedule(sj.make_policy("fifo", placer="spread"), jobs, site)[0] == [50, 50, 2]


@pytest.mark.slow
def test_a_tenant_takes_its_quota_back_only_from_borrowers_on_its_nodes(site):
    borrowers = [A_IS_FULL, job(1, 8, 100, "b"), job(2, 8, 100)]
    jobs = [*(own | {"tenant": "x"} for own in borrowers), job(10, 8, 20, "a", tenant="y")]
    quotas = {"quotas": {"x": 0, "y": 8}}
    assert schedule("fifo", jobs, site, tenants=quotas)[0] == [120, 101, 102, 30]
    # Without borrowing, the policy still chooses among a tenant's jobs, on any of their nodes.
    jobs = [job(0, 8, 100, "a", tenant="y"), job(1, 8, 10, "b", tenant="y")]
    quotas = {"quotas": 8, "borrow": False}
    assert schedule("srtf", jobs, site, tenants=quotas)[0] == [110, 11]


def held(policy, jobs, site):
    seen = sj.make_observation(jobs, sj.make_scenario(cluster=site))
    gpu_job = np.asarray(sj.decide(policy, seen).gpu_job)
    return [(gpu_job == slot).sum(axis=1).tolist() for slot in range(len(jobs))]


@pytest.mark.slow
def test_an_elastic_policy_shares_out_each_partition(site):
    elastic = {"num_gpus": 1, "min_gpus": 1, "max_gpus": 24, "remaining": 1000}
    jobs = [elastic | {"partition": name} for name in ("a", "a", "a", "a", "b", "all")]
    assert [sum(own) for own in held("drf", jobs, site)] == [2, 2, 2, 2, 8, 8]


class Greedy(sj.Policy):
    """Written for a cluster without partitions: it counts GPUs, and calls `place`."""

    def decide(self, memory, seen, key):
        return memory, sj.Decision(sj.place(seen, seen.request.gpus, LastNode()))


class LastNode(sj.Placer):
    def score(self, observation, need):
        return jnp.arange(len(need.free))


@pytest.mark.slow
def test_place_keeps_a_users_policy_and_placer_to_each_jobs_nodes(site):
    rows = [("a", 6, {}), ("a", 4, {}), ("b", 10, {"num_gpus": 8}), ("a", 3, {"min_gpus": 1})]
    jobs = [{"partition": name, "num_gpus": n, "remaining": 9} | more for name, n, more in rows]
    assert held(Greedy(), jobs, site) == [
        [2, 4, 0, 0, 0],
        [0] * 5,
        [0, 0, 4, 4, 0],
        [2, 0, 0, 0, 0],
    ]
    jobs[0]["nodes"] = [0, 0, 0, 0, 1, 2]
    with pytest.raises(sj.InputError, match="job 0's nodes break its partition"):
        held(Greedy(), jobs, site)


class Fixed(sj.Policy):
    gpu_job: np.ndarray

    def decide(self, memory, seen, key):
        return memory, sj.Decision(jnp.asarray(self.gpu_job))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limits", "nodes", "message"),
    [
        ({"partition": "b"}, [1, 2], "job number 0 on nodes outside its partition"),
        ({"partition": "a,b"}, [1, 2], "job number 0 on nodes outside its partition"),
        ({"num_nodes": 2}, [1, 1], "job number 0 on another number of nodes"),
        ({"exclusive": True}, [4, 4], "on a node with another, though one is exclusive"),
    ],
)
def test_the_engine_refuses_a_decision_that_breaks_a_limit(site, limits, nodes, message):
    gpu_job = np.full((5, 8), -1, np.int32)
    gpu_job[nodes, [0, 1]], gpu_job[4, 2:4] = 0, [1, 2]
    jobs = [job(0, 2, 10) | limits, job(0, 1, 10), job(0, 1, 10)]
    with pytest.raises(sj.PolicyError, match=message):
        sj.compare(scenario_of(jobs, site), {"fixed": Fixed(gpu_job)})


def test_a_job_fits_just_where_some_split_of_it_does_and_is_then_drawn_so():
    rng, cases, size = np.random.default_rng(0), 400, np.array([4, 4, 2, 3], np.int32)
    free, allowed = rng.integers(0, size + 1, (cases, 4)), rng.random((cases, 2, 4)) < 0.7
    gpus, count, part = rng.integers([[1], [0], [1]], [[9], [4], [5]], (3, cases))
    count, exclusive, order = (
        np.minimum(count, gpus),
        rng.random(cases) < 0.3,
        rng.random(free.shape),
    )

    def draw(free, allowed, gpus, count, part, exclusive, order):
        request = NodeRequest(jnp.zeros(2, int), count, part, exclusive)
        return Limits(request, allowed, size, jnp.arange(1, 5)).draw(free, gpus, lambda _: [order])

    drawn = np.asarray(jax.jit(jax.vmap(draw))(free, allowed, gpus, count, part, exclusive, order))
    splits = np.array([*itertools.product(*map(range, size + 1))])
    for n, taken in enumerate(drawn):
        is_valid = (splits <= np.minimum(free[n], part[n])).all(axis=1) & (splits.sum(1) == gpus[n])
        is_valid &= ((splits > 0).sum(axis=1) == count[n]) | (count[n] == 0)
        is_valid &= ((splits == 0) | (free[n] == size) | ~exclusive[n]).all(axis=1)
        is_valid &= ((splits[:, None] == 0) | allowed[n]).all(axis=2).any(axis=1)
        assert taken.tolist() in (splits[is_valid].tolist() or [[0] * 4])
    assert 0.15 < drawn.any(axis=1).mean() < 0.85


def test_clusters_of_other_sizes_stack_with_their_sets_of_nodes():
    workload = {"jobs": 8, "partition_share": 1, "node_count_share": 0.5}
    small, large = (
        sj.make_sim(sj.make_scenario(cluster=cluster, workload=workload))
        for cluster in ({"nodes": nodes, "gpu_type": ["t4", "v100"]} for nodes in (2, 16))
    )
    stacked, key = sj.stack([small, large]), jax.random.key(0)
    alone = jax.jit(lambda source: source.draw(key, 0).request)
    padded = jax.tree.map(lambda array: array[0], stacked.source)
    np.testing.assert_equal(
        *(jax.device_get(jax.tree.leaves(alone(own))) for own in (padded, small.source))
    )
    sets = np.asarray(stacked.cluster.node_sets)
    assert sets.sum(axis=2).tolist() == [[2, 1, 1], [16, 8, 8]] and sets[0, 2, 1]
