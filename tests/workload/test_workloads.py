import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib import resources

import jax
import numpy as np
import pytest

import sched_jax as sj
from sched_jax.experiments.fitting.catalog import fit_catalog
from sched_jax.experiments.fitting.pollux import MODELS as POLLUX_MODELS
from sched_jax.scenario.simulator import build
from sched_jax.sim.programs import draw


def drawn(replicas, seed=0, **settings):
    source = build(sj.make_scenario(**settings))[1].source
    return jax.jit(draw)(source, seed, np.array(replicas, np.int32))


def gaps(jobs):
    return np.diff(jobs.submit.to_float64())


@pytest.mark.parametrize(
    "workload",
    [
        {"sizes": "pollux", "arrivals": "poisson"},
        {"sizes": "lognormal", "arrivals": "daily"},
        {"sizes": "pareto", "pareto_shape": 2.5, "arrivals": "bursty"},
        {"sizes": "parameter_server", "sigma": 0.8},
    ],
)
def test_the_offered_load_is_the_target(workload):
    jobs = drawn(range(16), load=0.6, workload={"jobs": 20_000, **workload})
    work = (np.asarray(jobs.duration, float) * jobs.request.gpus).sum()
    assert work / (64 * gaps(jobs).sum()) == pytest.approx(0.6, rel=0.03)
    assert (gaps(jobs) >= 0).all() and (jobs.submit.high[:, 0] == 0).all()


def test_bursty_gaps_vary_more_than_poisson_ones():
    steady, bursty = (
        gaps(drawn([0], workload={"jobs": 20_000, "arrivals": kind}))
        for kind in ("poisson", "bursty")
    )
    assert steady.std() / steady.mean() == pytest.approx(1, abs=0.03)
    assert bursty.std() / bursty.mean() > 3


def test_daily_arrivals_swing_with_the_time_of_day():
    workload = {"jobs": 20_000, "arrivals": "daily", "daily_swing": 0.8}
    times = drawn([0], workload=workload).submit.to_float64()
    assert 2 * abs(np.exp(2j * np.pi * times / 86_400).mean()) == pytest.approx(0.8, abs=0.03)


def test_pareto_durations_have_their_tail():
    durations = np.asarray(drawn([0], workload={"jobs": 20_000, "sizes": "pareto"}).duration)
    assert 1 / np.log(durations / durations.min()).mean() == pytest.approx(1.5, rel=0.03)


def test_a_replica_depends_on_the_seed_and_its_number_alone():
    batch, alone, reseeded = drawn([0, 1, 2]), drawn([2]), drawn([2], seed=1)
    np.testing.assert_array_equal(batch.duration[2], alone.duration[0])
    np.testing.assert_allclose(gaps(batch)[2], gaps(alone)[0], rtol=1e-6)
    assert not np.array_equal(alone.duration, reseeded.duration)


@pytest.fixture
def bursts(trace_file):
    """Forty bursts of ten jobs; each job's duration gives away its row."""
    return trace_file([(i, i // 10 * 1000 + i % 10, 1, i + 1) for i in range(400)])


def test_resampling_keeps_bursts_and_replica_zero(bursts):
    jobs = drawn(range(20), trace=bursts)
    assert jobs.duration[0].tolist() == list(range(1, 401))
    assert jobs.submit.high[0, -1] == 39_009
    assert len({tuple(row.tolist()) for row in jobs.duration}) == 20
    np.testing.assert_array_equal(jobs.duration, jobs.origin + 1)
    assert (np.diff(jobs.origin[1:]) == 1).mean() > 0.9
    assert (np.abs(gaps(jobs)[1:] - 1) < 1e-3).mean() == pytest.approx(0.9, abs=0.01)


def test_without_resampling_every_replica_is_the_trace(bursts):
    jobs = drawn(range(3), trace=bursts, resample=False)
    assert (jobs.duration == jobs.duration[0]).all()


def test_load_rescales_a_trace(bursts):
    jobs = drawn([0], trace=bursts, load=0.5)
    assert jobs.duration.sum() / (64 * jobs.submit.high[0, -1]) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"load": 0}, "load must be between"),
        ({"load": float("nan")}, "load must be between"),
        ({"load": 0.001, "workload": {"jobs": 100_000}}, "past the limit"),
        ({"workload": {"jobs": 10**7}}, "workload.jobs"),
        ({"workload": {"sizes": "pareto", "gpus": [128]}}, "jobs of 128 GPUs"),
        ({"workload": {"sizes": "pareto", "gpu_shares": [1]}}, "a share for each"),
        ({"workload": {"model": "gpt"}}, "unknown workload.model"),
        ({"workload": {"jobs": 5}, "trace": "any.csv"}, "cannot go with trace"),
        ({"cluster": {"gpu_type": "k80"}}, "no speed on 'k80'"),
        ({"physics": {"pause": -1}}, "physics.pause"),
        ({"knowledge": "psychic"}, "unknown knowledge"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(sj.InputError, match=message):
        build(sj.make_scenario(**settings))


@pytest.mark.slow
def test_the_shipped_profiles_are_what_the_fit_gives(shared, monkeypatch):
    shipped = json.loads(
        resources.files("sched_jax.workload").joinpath("profiles.json").read_text()
    )
    # A parameter that the data hardly constrain depends on rounding, so compile as users do.
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        fitted = process.submit(fit_catalog, shared / "data").result()
    assert fitted["mix"] == shipped["mix"]
    for name, model in fitted["models"].items():
        assert model.pop("gpu_speed") == shipped["models"][name].pop("gpu_speed")
        assert model == pytest.approx(shipped["models"][name], rel=0.03, abs=1e-5)
    assert fitted["server_models"].keys() == shipped["server_models"].keys()
    for name, model in fitted["server_models"].items():
        assert model["costs"] == pytest.approx(shipped["server_models"][name]["costs"], rel=1e-3)
    for kind, costs in fitted["language_models"]["seconds"].items():
        assert costs == pytest.approx(shipped["language_models"]["seconds"][kind], rel=0.01, abs=0)
        assert fitted["errors"][f"llm_{kind}"]["step_time"] <= 0.15
    for name in POLLUX_MODELS:
        assert fitted["errors"][name]["step_time"] <= 0.10


def test_the_load_in_the_span_leaves_out_work_after_the_last_submission(trace_file):
    def loads(rows, **settings):
        workload = build(sj.make_scenario(trace=trace_file(rows), **settings))[1]
        return workload.offered_load, workload.load_in_span

    rows = [(0, 0, 16, 900), (1, 50, 32, 10), (2, 100, 8, 160)]
    assert loads(rows) == pytest.approx((2.5, (16 * 100 + 32 * 10) / 6400))
    assert loads(rows, load=1.25) == pytest.approx((1.25, (16 * 200 + 32 * 10) / 12_800))
    assert np.isnan(loads(rows[:1])).all()
    assert build(sj.make_scenario(load=0.3))[1].load_in_span == 0.3


def test_jobs_without_a_duration_are_marked_as_timed_by_their_model(trace_file):
    scenario = sj.make_scenario(
        trace=trace_file([(i, i, 1, 5) for i in range(3)]), workload={"history": 1}
    )
    scenario.trace.jobs.loc[1, ["model", "duration"]] = "bert", np.nan
    workload = build(scenario)[1]
    assert workload.timed_by_model.tolist() == [True, False]
    assert build(sj.make_scenario("pollux"))[1].timed_by_model.all()
    assert not build(sj.make_scenario("genai"))[1].timed_by_model.any()


def default_speeds(scenario):
    workload = build(scenario)[1]
    row = workload.models.index(scenario.workload.model)
    return np.asarray(workload.profiles.gpu_speed)[row], workload


@pytest.mark.parametrize(
    ("name", "gpu_type"),
    [("pollux", "h100"), ("pollux", "l40s"), ("genai", "t4"), ("interference", "h100")],
)
def test_a_job_known_by_its_duration_runs_on_any_type(trace_file, name, gpu_type):
    trace = trace_file([(0, 0, 2, 100)])
    speeds, workload = default_speeds(
        sj.make_scenario(name, trace=trace, cluster={"gpu_type": gpu_type})
    )
    assert speeds[0] > 0 and workload.table.duration.tolist() == [100]


def test_a_speed_that_was_not_measured_follows_the_other_models_and_is_noted():
    cluster = {"gpu_type": ["t4", "a100", "h100", "l40s"]}
    speeds, workload = default_speeds(
        sj.make_scenario(cluster=cluster, workload={"sizes": "lognormal"})
    )
    # Four models are 1.5 times as fast on H100 as on A100, and five about 2.23 times.
    h100 = 2.032 * (1.5**4 * 2.23**5) ** (1 / 9)
    assert speeds == pytest.approx([1, 2.032, h100, h100], rel=0.01)
    (note,) = workload.notes
    assert "imagenet was not measured on h100, l40s" in note
    assert "t4 0.26, a100 0.53, h100 1, l40s 1" in note


def test_no_duration_is_computed_from_an_assumed_speed(trace_file):
    trace = trace_file([(0, 0, 1, 5), (1, 1, 1, 5)])
    scenario = sj.make_scenario(trace=trace, cluster={"gpu_type": "h100"})
    scenario.trace.jobs.loc[1, ["model", "duration"]] = "imagenet", np.nan
    with pytest.raises(sj.InputError, match="imagenet has no speed on 'h100'"):
        build(scenario)
