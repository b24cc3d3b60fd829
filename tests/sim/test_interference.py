"""Jobs that share a node, the scenario's tasks, and the placers that need no training."""

import json

import jax
import numpy as np
import pytest
from observations import decide, observation

import sched_jax as sj
from sched_jax.experiments.fitting.gavel import fit_types
from sched_jax.methods.meta.placers import Greedy, Network, initial_params
from sched_jax.methods.meta.slowdown import SlowdownModel
from sched_jax.scenario.simulator import build
from sched_jax.sim.effects.base import crowding
from sched_jax.workload import catalog, tasks

TABLE = catalog.shipped()["slowdowns"]
TYPES = tuple(TABLE)
HEAVY, FRAIL, HARDY = "resnet50_b16", "transformer_b16", "resnet18_b16"


def test_crowding_is_that_of_the_worst_node():
    cluster = build(sj.make_scenario(cluster={"nodes": 2}))[0].cluster
    excess = np.float32([[9, 2, 1], [0.4, 9, 9], [0.8, 9, 0.2]])
    gpu_job = np.int32([[0, 1, 1, -1], [0, 2, 2, 3]])
    crowded = jax.jit(crowding)(excess, cluster, gpu_job, np.int32([0, 1, 2, 2, 0]))
    np.testing.assert_allclose(crowded, [2 / 4 * 2, 0.4 / 4, 1 / 4, 1.2 / 4, 0], rtol=1e-6)


@pytest.mark.parametrize("strength", [0, 1, 2])
def test_two_jobs_on_a_node_end_as_worked_by_hand(trace_file, strength):
    rows = [("frail", 0, 2, 100, FRAIL), ("heavy", 0, 4, 5000, HEAVY)]
    scenario = sj.make_scenario(
        "interference",
        trace=trace_file(rows, "job_id,submit_time,num_gpus,duration,model"),
        physics={"interference": strength, "pause": 0},
    )
    together = 100 * (1 + strength * 4 / 8 * (TABLE[FRAIL][HEAVY] - 1))
    done_meanwhile = together / (1 + strength * 2 / 8 * (TABLE[HEAVY][FRAIL] - 1))
    ends = sj.compare(scenario, ["bin_pack"]).jobs["end_time"]
    np.testing.assert_allclose(ends, [together, together + 5000 - done_meanwhile], rtol=1e-5)


def test_other_scenarios_have_no_table():
    assert build(sj.make_scenario("genai"))[0].excess is None
    assert sj.make_scenario("interference", physics="ideal").physics.interference == 0


def test_the_table_is_gavel_s(shared):
    path = shared / "data/gavel/simulation_throughputs.json"
    tables = fit_types(path)[1]
    assert tables["slowdowns"] == TABLE and tables.items() <= catalog.shipped().items()
    own = json.loads(path.read_text())["v100"]["('Transformer (batch size 16)', 1)"]
    ratio = own["null"] / own["('ResNet-50 (batch size 16)', 1)"][0]
    assert TABLE[FRAIL][HEAVY] == pytest.approx(ratio, abs=0.005)


def test_some_types_appear_only_in_test_tasks():
    def types(first):
        return {name for number in range(first, first + 100) for name in tasks.task(number).shares}

    assert types(0) - types(tasks.FIRST_TRAINING_TASK) == set(tasks.TEST_ONLY)
    for number in (0, 3):
        scenario, task = (
            sj.make_scenario("interference", workload={"task": number}),
            tasks.task(number),
        )
        world, workload = build(scenario)
        drawn = np.asarray(workload.table.request.model)[np.asarray(workload.source.shares) > 0]
        assert {world.models[model] for model in drawn} == task.shares.keys()
        assert scenario.load == task.load
    assert sj.make_scenario("interference", load=0.3).load == 0.3


def beside(new, *types, held, gpus=2):
    """A job of type `new` arrives at two nodes, on which the others run."""
    requested = [*map(sum, held), gpus]
    seen = observation(
        requested,
        held=held,
        scenario="interference",
        cluster={"nodes": 2},
        traffic=[5e9] * len(requested),
    )
    models = [seen.models.index(name) for name in (*types, new)]
    model = seen.request.model.at[: len(models)].set(np.int32(models))
    return seen.replace(request=seen.request.replace(model=model))


def by_node(policy, seen):
    return (np.asarray(decide(policy, seen).gpu_job) == int(seen.present.sum()) - 1).sum(1).tolist()


@pytest.mark.parametrize(
    ("name", "expected"),
    [("bin_pack", [4, 0]), ("load_balance", [2, 2]), ("tetris", [0, 4]), ("oracle_greedy", [0, 4])],
)
def test_where_each_baseline_puts_a_frail_job(name, expected):
    seen = beside(FRAIL, HEAVY, HARDY, held=[(4, 0), (0, 3)], gpus=4)
    assert by_node(sj.make_policy(name, "interference"), seen) == expected


def test_tetris_keeps_the_order_of_arrival_here():
    seen = observation([12, 8], scenario="interference", cluster={"nodes": 2}, remaining=[9e4, 1])
    assert np.asarray(decide(sj.make_policy("tetris", "interference"), seen).gpu_job).max() == 0
    assert np.asarray(decide(sj.make_policy("tetris"), seen).gpu_job).max() == 1


def test_a_model_goes_by_the_names_of_types():
    model = SlowdownModel.shaped([HARDY, FRAIL], 1, gated=False)
    model.excess[0, 1, 0], model.weights[0] = 5, 1  # the reverse of the truth
    policy = sj.make_policy("fifo_skip", placer=Greedy(model))
    assert by_node(policy, beside(FRAIL, HEAVY, HARDY, held=[(4, 0), (0, 4)])) == [2, 0]
    assert by_node(policy, beside(FRAIL, HARDY, HEAVY, held=[(4, 0), (0, 4)])) == [0, 2]


@pytest.mark.parametrize("scale", [100, np.nan])
def test_any_network_places_only_on_free_gpus(scale):
    seen = beside(FRAIL, HEAVY, HARDY, held=[(7, 0), (0, 5)], gpus=4)
    params = jax.tree.map(lambda array: scale * array, initial_params(jax.random.key(0)))
    placer = Network(SlowdownModel.shaped(TYPES, 2, gated=True), params=params)
    assert by_node(sj.make_policy("fifo_skip", placer=placer), seen) == [1, 3]


def test_a_learned_placer_serves_any_allocator():
    meta = sj.make_policy("meta", "interference")
    lent = sj.make_policy("srtf", "interference", placer="meta").placer
    assert str(lent) == str(meta.placer.trusting())
    ours, theirs = sj.make_policy("meta", "genai"), sj.make_policy("waterfill", "genai")
    assert ours.rank_exponent == theirs.rank_exponent and ours.services() == theirs.services()
    assert str(ours.placer.prior.mean) == str(meta.placer.prior.mean)  # one checkpoint serves all
    with pytest.raises(sj.InputError, match="does not place parameter servers"):
        sj.compare("parameter_server", {"it": sj.make_policy("optimus", placer="meta")})
