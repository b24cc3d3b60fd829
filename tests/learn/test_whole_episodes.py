"""No part of an episode goes unrecorded, and cutting one short never pays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_own_network import sizer

import sched_jax as sj
from sched_jax.backend.compiler import guarded_jit
from sched_jax.learn.advantages import Critics, advantages
from sched_jax.learn.buffer import record_loop
from sched_jax.learn.episodes import EpisodePlan, Episodes, Totals, Variant, stacked
from sched_jax.learn.experience import Experience, Steps
from sched_jax.learn.goals import Goal
from sched_jax.learn.recipe import Recipe
from sched_jax.learn.unfinished import ranked_last, validation_losses

IN_ROUNDS = sj.make_scenario("pollux_paper", workload={"jobs": 16})


def test_a_loop_of_any_length_fits_its_rows():
    def record(count):
        found = record_loop(
            lambda now: now < count,
            lambda now, step, active: (now + active, (step, jnp.int32(1))),
            jnp.int32(0),
            merge=lambda first, second: (first[0], first[1] + second[1]),
            like=(jnp.int32(0), jnp.int32(0)),
            length=4,
        )
        return found.closed_by((-1, 0))

    firsts, sizes = jax.vmap(record)(jnp.array([0, 4, 5, 13]))
    assert firsts.tolist() == [[-1] * 5, [0, 1, 2, 3, -1], [0, 2, 4, -1, -1], [0, 4, 8, 12, -1]]
    assert sizes.tolist() == [[0] * 5, [1, 1, 1, 1, 0], [2, 2, 1, 0, 0], [4, 4, 4, 1, 0]]


@pytest.mark.slow
def test_ppo_records_the_whole_of_an_episode_with_rounds():
    trainer, key = sj.make_trainer(sizer(), IN_ROUNDS, {"window": 16}), jax.random.key(0)
    plans = guarded_jit(trainer.plan)(trainer.init(sizer().params, key), key)
    played = Episodes(trainer.sim).run(plans, trainer.recorder)
    assert played.totals.finished.all()
    floor = (played.totals.mean_jct - played.steps.costs[..., 0].sum(axis=1) / 16).reshape(4, 4)
    np.testing.assert_allclose(floor, floor[:, :1].repeat(4, axis=1), rtol=5e-3)
    (sample,), last = played.samples, np.isfinite(played.steps.time).sum(axis=1) - 1
    latest = np.where(sample.weight > 0, sample.step, 0).max(axis=1)
    assert (latest < last).all() and (latest / last).mean() > 0.8


def small_sim(duration):
    workload = {"jobs": 16, "sizes": "lognormal", "mean_duration": duration}
    return sj.make_sim(sj.make_scenario(physics="ideal", workload=workload), window=16)


def plans_of(replicas):
    return EpisodePlan.of(stacked(sj.make_policy("srtf"), len(replicas)), 7, np.array(replicas))


def test_an_episode_is_the_replica_of_that_number_with_the_metrics_of_reports():
    scenario = sj.make_scenario(workload={"jobs": 32})
    played = Episodes(sj.make_sim(scenario)).run(plans_of(range(5)))
    report = sj.compare(scenario, {"srtf": sj.make_policy("srtf")}, replicas=5, seed=7).replicas
    for name in ("mean_jct", "utility", "cross_node_bytes", "cross_rack_bytes"):
        assert report[name].max() > 0
        np.testing.assert_allclose(getattr(played, name), report[name], rtol=1e-4)


@pytest.mark.slow
def test_each_replica_runs_in_its_variant_side_by_side_as_in_turn():
    sims, plans = [small_sim(duration) for duration in (100, 600)], plans_of([4, 5, 7])
    apart = np.array([Episodes(sim).run(plans).mean_jct for sim in sims])
    assert (apart[0] < apart[1]).all()
    for way in (False, True):
        episodes = Episodes(sims[0], variants=[Variant(sim, {}) for sim in sims], vectorised=way)
        np.testing.assert_allclose(episodes.run(plans).mean_jct, apart[[0, 1, 1], [0, 1, 2]], 1e-5)


def totals_of(ended_share):
    share, ones = np.float32(ended_share), np.ones(len(ended_share), np.float32)
    return Totals(ones, ones, ones, ones, share == 1, 0 * ones, 10 * ones, share)


def test_an_unfinished_episode_has_a_higher_loss_than_any_that_finished():
    totals, losses = totals_of([1, 1, 0.9, 0.1]), np.float32([50, 900, 0, -np.inf])
    for scored in (ranked_last, validation_losses):
        assert (np.diff(scored(losses, totals)) > 0).all()


@pytest.mark.parametrize("goal", [(0, 0), (1, 0), (0, 1)], ids=["jct", "utility", "bytes"])
def test_a_step_that_cuts_an_episode_short_is_worse_than_going_on(goal):
    time = jnp.array([[0, 10, 20, 30], [0, 10, jnp.inf, jnp.inf]])
    costs = jnp.float32([[1, 1, 1, 0], [1, 0, 0, 0]])[..., None] * jnp.array([50, 1, 1e12])
    features, backlog = jnp.zeros((2, 4, 35)), jnp.zeros((2, 4, 2))
    totals = totals_of([1, 0.5]).replace(cross_rack_bytes=costs[..., 2].sum(axis=1))
    played = Experience(
        Steps(time, features, backlog, backlog, costs), (), totals, jnp.array([0, 5])
    )
    goals = Goal(*(jnp.full(2, value, jnp.float32) for value in goal))
    gains, _ = guarded_jit(advantages, static_argnums=3)(
        Critics.empty(), played, goals, Recipe(group=2)
    )
    assert gains[1, 0] < 0 < gains[0, 0]


def test_the_default_window_and_horizon_fit_the_workload(trace_file):
    trace = trace_file([(job, 0, 1, 64 * 4096) for job in range(200)])
    trainer = sj.make_trainer(sizer(), sj.make_scenario(trace=trace))
    assert trainer.sim.window >= 200 and trainer.recipe.horizon == 64 * 1500
