"""Two jobs on the same GPUs: their speeds, their accounts, and the pairs that are refused."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

import sched_jax as sj
from sched_jax.scenario.simulator import build
from sched_jax.workload import catalog

SPEED = catalog.shipped()["pair_speeds"]["v100"]
HEAVY, FRAIL, HUGE = "resnet50_b16", "transformer_b16", "resnet50_b128"
HEADER = "job_id,submit_time,num_gpus,duration,model"


class Fixed(sj.Policy):
    """Gives each job that is present the places that name its number, on a node of two GPUs."""

    first: np.ndarray
    second: np.ndarray

    def services(self):
        return sj.Services(pairs=True, max_pair_gpus=2)

    def decide(self, memory, seen, key):
        def slots(jobs):
            is_it = seen.present & (seen.arrival_rank == jobs[:, None])
            return jnp.where(is_it, jnp.arange(seen.num_slots), -1).max(axis=1)[None]

        return memory, sj.Decision(slots(self.first), gpu_partner=slots(self.second))


def fixed(first, second):
    return {"fixed": Fixed(np.int32(first), np.int32(second))}


@pytest.fixture
def two_gpus(trace_file):
    def make(rows, **keys):
        physics = {"pause": 10, "interference": 0} | keys.pop("physics", {})
        cluster = {"nodes": 1, "gpus_per_node": 2, "inside_node_gbps": 1e6}
        trace = trace_file([(f"j{n}", *row) for n, row in enumerate(rows)], HEADER)
        return sj.make_scenario(
            "interference", trace=trace, cluster=cluster, physics=physics, **keys
        )

    return make


@pytest.mark.parametrize(
    ("gpus", "first", "second"),
    [(1, [0, 2], [1, -1]), (1, [1, -1], [0, 2]), (2, [0, 1], [1, 0])],
)
def test_a_pair_ends_as_worked_by_hand(two_gpus, gpus, first, second):
    """The first job ends first. The second then goes on alone, with no pause."""
    rows = [(0, gpus, 100, FRAIL), (50, gpus, 1000, HEAVY), (9000, 1, 10, HUGE)]
    if gpus == 2:
        rows = rows[:2]
    results = sj.compare(two_gpus(rows), fixed(first, second))
    parted = 50 + 60 / SPEED[FRAIL][HEAVY]
    last = parted + 1000 - (parted - 60) * SPEED[HEAVY][FRAIL]
    np.testing.assert_allclose(results.jobs["end_time"][:2], [parted, last], rtol=1e-5)
    half = (parted - 50) / 2
    charged = gpus * np.array([50 + half, half + last - parted])
    np.testing.assert_allclose(results.jobs["gpu_time"][:2], charged, rtol=1e-5)
    assert results.replicas["restarts"].item() == 0
    spells = results.allocation.query("gpu == 0").sort_values("job")
    np.testing.assert_allclose(spells[["start", "end"]], [[0, parted], [50, last]], rtol=1e-5)


def test_each_job_of_a_pair_is_half_a_neighbour(two_gpus):
    rows = [(0, 1, 1e4, FRAIL), (0, 1, 1e4, HEAVY), (0, 1, 100, FRAIL)]
    scenario = two_gpus(rows, physics={"interference": 1, "pause": 0})
    slowdown = catalog.shipped()["slowdowns"][FRAIL]
    excess = (slowdown[FRAIL] + slowdown[HEAVY]) / 2 - 1
    end = sj.compare(scenario, fixed([0, 2], [1, -1])).jobs["end_time"][2]
    assert end == pytest.approx(100 * (1 + excess / 2), rel=1e-5)


@pytest.mark.parametrize(
    ("jobs", "first", "second"),
    [
        ([(1, HUGE), (1, HUGE)], [0, -1], [1, -1]),  # they do not fit
        ([(1, FRAIL), (1, "bert")], [0, -1], [1, -1]),  # one was not measured
        ([(2, FRAIL), (1, HEAVY)], [0, 0], [1, -1]),  # they have other GPUs
        ([(2, FRAIL), (1, HEAVY)], [1, 0], [0, -1]),
        ([(2, FRAIL), (1, HEAVY)], [0, -1], [0, -1]),  # a job is its own partner
    ],
)
def test_a_wrong_pair_is_refused(two_gpus, jobs, first, second):
    rows = [(0, gpus, 100, model) for gpus, model in jobs] + [(9000, 1, 10, HEAVY)]
    with pytest.raises(sj.PolicyError, match="a partner that"):
        sj.compare(two_gpus(rows), fixed(first, second))


def test_the_bound_refuses_a_policy_that_pairs(two_gpus):
    with pytest.raises(sj.InputError, match="policy fixed may put two jobs on one GPU"):
        sj.compare(two_gpus([(0, 1, 100, FRAIL)]), fixed([0, -1], [-1, -1]), bound=True)


def test_jobs_that_were_not_measured_have_no_pairs():
    assert build(sj.make_scenario("genai"))[0].pairing is None


@pytest.mark.parametrize("gpu", ["v100", "p100", "k80"])
def test_the_speeds_are_gavel_s(shared, gpu):
    table = json.loads((shared / "data/gavel/simulation_throughputs.json").read_text())[gpu]
    world, _ = build(sj.make_scenario("interference", physics={"slowdowns": gpu}))
    families = {"resnet18": "ResNet-18", "resnet50": "ResNet-50", "transformer": "Transformer"}

    def key(name):
        family, batch = name.split("_b")
        return str((f"{families.get(family, 'LM')} (batch size {batch})", 1))

    rows = [world.models.index(name) for name in SPEED]
    expected = [[table[key(a)][key(b)][0] / table[key(a)]["null"] for b in SPEED] for a in SPEED]
    speed = np.asarray(world.pairing.speed[0])
    np.testing.assert_allclose(speed[np.ix_(rows, rows)], expected, atol=6e-5)
    assert np.count_nonzero(speed) == np.count_nonzero(expected)
