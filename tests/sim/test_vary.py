"""Replicas that each have their own load, bandwidths, physics and knobs."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.run.comparison import Comparison
from sched_jax.sim import programs
from sched_jax.sim.core import draw_jobs
from sched_jax.sim.varying import draw_settings

FEW = {"jobs": 32}
VARY = {
    "load": (0.5, 0.95),
    "cluster.nic_gbps": (1, 20),
    "physics.pause": (0, 60),
    "policy.work_exponent": (0.0, 1.0),
}
VARY_SIM = {key: ends for key, ends in VARY.items() if not key.startswith("policy.")}
NETWORK = {"cluster.nic_gbps": 2.7, "cluster.uplink_gbps": 3.3, "cluster.inside_node_gbps": 41.1}
# Pollux's format has no durations, so they follow from the models and the network.
TRACE = pd.DataFrame(
    {
        "name": list("abcde"),
        "time": [0, 0, 1234567.891, 1234567.892, 3e7],
        "num_replicas": [1, 8, 32, 2, 4],
        "application": ["ncf", "bert", "imagenet", "cifar10", "yolov3"],
        "batch_size": [32768, 96, 3200, 256, 64],
    }
)


def scenario_with(values, name="pollux", **base):
    """The plain scenario that has these values."""
    for key, value in values.items():
        section, _, own = key.partition(".")
        if section != "policy":
            base[section] = base.get(section, {}) | {own: value} if own else value
    return sj.make_scenario(name, **base)


@pytest.fixture(scope="module")
def varied():
    scenario = sj.make_scenario(workload=FEW)
    return sj.compare(scenario, ["srtf", "waterfill"], replicas=40, seed=3, vary=VARY)


@pytest.mark.parametrize("replica", [0, 37])
def test_a_replica_is_a_plain_run_with_its_values(varied, replica):
    values = varied.replicas.loc[replica, list(VARY)].to_dict()
    scenario = scenario_with(values, workload=FEW)
    knob = values["policy.work_exponent"]
    policies = {
        "srtf": "srtf",
        "waterfill": sj.make_policy("waterfill", scenario, work_exponent=knob),
    }
    plain = sj.compare(scenario, policies, replicas=40, seed=3)
    own, expected = (r.jobs[r.jobs["replica"] == replica] for r in (varied, plain))
    pd.testing.assert_frame_equal(own, expected, rtol=1e-5)


@pytest.mark.slow
def test_vmap_gives_the_same_and_compiles_once(varied, monkeypatch):
    chex.clear_trace_counter()
    monkeypatch.setattr(programs, "advance", chex.assert_max_traces(programs.advance, n=1))
    scenario = sj.make_scenario(workload=FEW)
    both = sj.compare(scenario, ["waterfill"], replicas=8, seed=3, vary=VARY, batching="vmap")
    expected = varied.replicas.query("policy == 'waterfill'")[:8].reset_index(drop=True)
    columns = [*VARY, "mean_jct", "makespan"]
    pd.testing.assert_frame_equal(both.replicas[columns], expected[columns], rtol=1e-4)


@pytest.mark.slow
def test_replicas_keep_their_values_when_the_window_grows(varied):
    run = Comparison(sj.make_scenario(workload=FEW), ["srtf"], replicas=40, seed=3, vary=VARY_SIM)
    grown = run.run(first_window=4).replicas
    np.testing.assert_array_equal(grown["mean_jct"], varied.replicas["mean_jct"][:40])


def test_values_depend_only_on_the_seed_the_replica_and_the_key(varied):
    first, second = (rows[list(VARY)].to_numpy() for _, rows in varied.replicas.groupby("policy"))
    np.testing.assert_array_equal(first, second)
    for key, (low, high) in VARY.items():
        assert varied.replicas[key].between(low, high).all()
        assert np.ptp(varied.replicas[key]) > 0.7 * (high - low)
    assert np.abs(np.corrcoef(first.T) - np.eye(len(VARY))).max() < 0.5
    alone = {"load": VARY["load"]}
    np.testing.assert_array_equal(draw_settings(alone, 3, 5)["load"], first[:5, 0])
    assert not np.isin(draw_settings(alone, 4, 5)["load"], first).any()


def test_the_ranges_are_saved_and_plotted(varied, tmp_path):
    varied.save(tmp_path)
    loaded = sj.load_results(tmp_path)
    assert loaded.run["config"]["vary"] == {key: list(ends) for key, ends in VARY.items()}
    assert loaded.run["workload"]["offered_load"] is None
    assert "load from 0.5 to 0.95" in repr(loaded)
    assert not set(VARY) & set(loaded.summary["metric"])
    assert sj.load_runs(tmp_path)["load"].equals(varied.replicas["load"])
    assert len(list(tmp_path.glob("against_*.pdf"))) == len(VARY)
    other = Comparison(sj.make_scenario(workload=FEW), ["srtf", "waterfill"], replicas=40, seed=3)
    with pytest.raises(sj.InputError, match="holds other results"):
        other.run().save(tmp_path)


def test_a_sweep_may_set_a_key_that_some_of_its_runs_vary(varied, tmp_path):
    varied.save(tmp_path / "varied", report=False)
    plain = sj.compare(sj.make_scenario(workload=FEW, load=0.3), ["srtf"], replicas=40)
    plain.save(tmp_path / "plain", report=False)
    table = sj.load_runs(tmp_path).set_index("run")
    assert table.loc["varied", "load (drawn)"].tolist() == varied.replicas["load"].tolist()
    assert (table.loc["plain", "load"] == 0.3).all()


@pytest.mark.parametrize(
    ("base", "values"),
    [
        ({"workload": FEW}, {"load": 1.234567, **NETWORK, "physics.round": 45.0}),
        ({"trace": TRACE}, NETWORK),
        ({"trace": TRACE}, {"load": 0.00321}),
        ({"trace": TRACE, "load": 0.002}, NETWORK),
        ({"name": "pipeline", "knowledge": "oracle", "workload": FEW}, NETWORK),
        (
            {"name": "genai", "workload": FEW},
            {"workload.sigma": 1.1, "workload.burst_size": 3, "estimator.size_error": 0.4},
        ),
        ({"name": "parameter_server", "workload": FEW}, {"load": 0.3, "cluster.nic_gbps": 7}),
    ],
    ids=["generated", "trace", "trace-load", "trace-keeps-load", "pipeline", "genai", "servers"],
)
def test_with_settings_gives_the_world_and_jobs_of_that_scenario(base, values):
    changed = sj.make_sim(scenario_with({}, **base)).with_settings(values)
    expected = sj.make_sim(scenario_with(values, **base))
    chex.assert_trees_all_close(changed.world, expected.world, rtol=1e-6)
    draw = jax.jit(draw_jobs)
    for replica in (0, 1):
        own, theirs = (draw(s.source, sj.replica_key(0, replica)) for s in (changed, expected))
        chex.assert_trees_all_close(
            own.replace(submit=None), theirs.replace(submit=None), rtol=1e-6
        )
        gaps = (np.diff(jobs.submit.to_float64()) for jobs in (own, theirs))
        np.testing.assert_allclose(*gaps, rtol=1e-6, atol=1e-5)


def test_an_uplink_changes_the_levels_above_it_and_no_padding(tmp_path):
    lines = [f"SwitchName=r{i} Nodes=n[{2 * i}-{2 * i + 1}]" for i in range(4)]
    lines += ["SwitchName=a Switches=r[0-2]", "SwitchName=b Switches=r3"]
    (tmp_path / "topology.conf").write_text("\n".join([*lines, "SwitchName=t Switches=a,b"]))
    clusters = [{"file": tmp_path / "topology.conf"}, {"nodes": 5}]

    def stacked(values):
        scenarios = (scenario_with(values, cluster=own, workload=FEW) for own in clusters)
        return sj.stack([sj.make_sim(scenario) for scenario in scenarios])

    changed = jax.jit(jax.vmap(lambda sim: sim.with_settings(NETWORK)))(stacked({}))
    chex.assert_trees_all_close(changed.cluster, stacked(NETWORK).cluster, rtol=1e-6)


def test_a_user_can_vmap_over_loads():
    sim, loads = sj.make_sim(sj.make_scenario(workload=FEW)), jnp.array([0.25, 0.5, 2.0])

    def last_submission(load):
        return draw_jobs(sim.with_settings({"load": load}).source, jax.random.key(0)).submit.high[
            -1
        ]

    spans = jax.jit(jax.vmap(last_submission))(loads)
    np.testing.assert_allclose(spans * loads, spans[0] * loads[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"cluster.nodes": (4, 8)}, "choose from: load, cluster.inside_node_gbps, .*policy.keep_b"),
        ({"policy.by_type": (0, 1)}, "unknown setting to vary 'policy.by_type'"),
        ({"estimator.size_error": (0, 1)}, "unknown setting to vary"),
        ({"load": 0.5}, "must be two numbers"),
        ({"load": (1, 0.5)}, r"must be \[low, high\]"),
        ({"load": (0, 1)}, "load must be between"),
        ({"load": (1e-4, 1)}, "spreads the jobs over"),
        ({"physics.pause": (-1, "x")}, "physics.pause must be between 0"),
        ({"physics.pause": (1, float("nan"))}, "physics.pause must be between"),
        ({"policy.work_exponent": (0, 9)}, "policy.work_exponent must be between 0 and 4"),
        (["load"], "vary takes a range for each key"),
    ],
)
def test_bad_ranges_are_refused(vary, message):
    with pytest.raises(sj.InputError, match=message):
        Comparison(sj.make_scenario(workload={"jobs": 1000}), ["srtf", "waterfill"], vary=vary)


def test_what_cannot_follow_a_setting_is_refused():
    at_once = sj.make_sim(sj.make_scenario(trace=TRACE[:2]))
    with pytest.raises(sj.InputError, match="all jobs of the trace arrive at once"):
        at_once.with_settings({"load": 1})
    with pytest.raises(sj.InputError, match="must be a number"):
        at_once.with_settings({"physics.pause": np.ones(2)})
    predicted = sj.make_scenario("pipeline", estimator={"predictor": "mean"}, workload=FEW)
    with pytest.raises(sj.InputError, match="the predictor was fitted"):
        Comparison(predicted, ["asrpt"], vary={"cluster.nic_gbps": (1, 10)})


def test_a_range_that_reaches_past_full_load_warns():
    assert "reaches 1.50" in Comparison("pollux", ["srtf"], vary={"load": (0.5, 1.5)}).warning
    assert not Comparison(sj.make_scenario(load=2), ["srtf"], vary={"load": (0.5, 0.9)}).warning
