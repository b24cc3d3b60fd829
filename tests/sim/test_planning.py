"""`Sim.init_from` and `Sim.apply`. tests/docs runs the manual's planner in `compare`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import sched_jax as sj

KEY = sj.replica_key(3, 0)


def sim_of(name="pollux", **changes):
    return sj.make_sim(sj.make_scenario(name, workload={"jobs": 32}, **changes), window=32)


def after(sim, policy, steps, state):
    return lax.fori_loop(0, steps, lambda _, state: sim.step(policy, state), state)


@jax.jit
def seen_and_rebuilt(sim, policy, key):
    seen = sim.observe(after(sim, policy, 30, sim.init(policy, KEY)))
    state = sim.init_from(seen, policy, key)
    return seen, state, sim.observe(state)


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        ("pollux", "optimus"),
        pytest.param("parameter_server", "drf", marks=pytest.mark.slow),
        pytest.param("pipeline", "fifo", marks=pytest.mark.slow),
        pytest.param("production", "fifo", marks=pytest.mark.slow),
    ],
)
def test_the_state_shows_what_was_observed(name, policy):
    sim = sim_of(name, load=3, knowledge="oracle")
    seen, _, again = jax.device_get(seen_and_rebuilt(sim, sj.make_policy(policy), KEY))
    here = seen.present
    assert here.sum() > 2 and (again.present == here).all() and again.is_new[here].all()
    order = [np.argsort(each.arrival_rank[here]) for each in (seen, again)]
    np.testing.assert_array_equal(*order)
    # Speeds and loads date from before the last event, and are worked out anew.
    others = dict.fromkeys(("is_new", "arrival_rank", "speed", "link_load", "cluster"))
    pairs = (jax.tree.leaves_with_path(each.replace(**others)) for each in (seen, again))
    for (path, one), (_, other) in zip(*pairs, strict=True):
        rows = here if np.shape(one)[:1] == here.shape else ...
        np.testing.assert_allclose(np.float64(one)[rows], other[rows], 1e-4, 0.1, err_msg=str(path))


def test_the_future_is_drawn_and_is_not_the_trace_s(trace_file):
    rows = [(job, 100 * job, 1 + job % 3, 1000 + job) for job in range(64)]
    scenario = sj.make_scenario(trace=trace_file(rows), resample=False, knowledge="online")
    sim, fifo = sj.make_sim(scenario, window=32), sj.make_policy("fifo")
    (seen, one, _), (_, other, _) = (
        jax.device_get(seen_and_rebuilt(sim, fifo, key)) for key in (KEY, jax.random.key(1))
    )
    count, first = seen.present.sum(), seen.arrival_rank[seen.present].min()
    assert (one.jobs.submit.high[:count] <= seen.now).all()
    assert (one.jobs.submit.high[count:] > seen.now).all() and (
        np.diff(one.jobs.submit.high) >= 0
    ).all()
    for state in (one, other):
        later = state.jobs.duration[count:]
        assert set(later) <= {row[3] for row in rows} and (np.diff(later) != 1).any()
        assert not np.isclose(state.jobs.duration[:count], 1000 + first + np.arange(count)).any()
    assert (one.jobs.duration != other.jobs.duration).mean() > 0.5


@pytest.mark.slow
def test_planning_foresees_the_drain_and_apply_is_a_step():
    sim, optimus = sim_of(load=5), sj.make_policy("optimus")

    def ends(sim):
        real = lax.while_loop(
            lambda state: state.state.arrived < 32,
            lambda state: sim.step(optimus, state),
            sim.init(optimus, KEY),
        )
        seen = sim.observe(real)
        quiet = sim.replace(source=sim.source.replace(mean_gap=1e7))
        planned = quiet.apply(quiet.init_from(seen, optimus, KEY), sj.decide(optimus, seen))
        both = jax.tree.map(lambda *each: jnp.stack(each), sim.step(optimus, real), planned)
        steps = seen.present.sum() - 1
        return steps, lax.map(lambda state: after(sim, optimus, steps, state).now, both)

    steps, (real, planned) = jax.device_get(jax.jit(ends)(sim))
    assert steps > 3 and planned == pytest.approx(real, rel=1e-4)


def test_a_wrong_argument_is_named():
    sim, fifo = sim_of(), sj.make_policy("fifo")
    state = jax.eval_shape(sim.init, fifo, KEY)
    seen = jax.eval_shape(sim.observe, state)
    with pytest.raises(sj.InputError, match="the nodes and the models"):
        jax.eval_shape(sim_of(cluster={"nodes": 20}).init_from, seen, fifo, KEY)
    with pytest.raises(sj.InputError, match="takes one Observation"):
        sim.init_from(None, fifo, KEY)
    with pytest.raises(sj.InputError, match="takes a Decision"):
        sim.apply(state, fifo)
