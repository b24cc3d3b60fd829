"""Failures, checkpoints and energy, against formulas and cases worked by hand."""

import json

import jax
import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.experiments.fitting.power import fit_power
from sched_jax.io.faults import read_faults
from sched_jax.scenario.simulator import build
from sched_jax.workload.catalog import shipped

pytestmark = pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")
CLUSTER = {"nodes": 2, "gpus_per_node": 4, "gpu_type": "v100"}
DAY = 86_400


def run(jobs, policies=("fifo",), replicas=1, pause=0, **sections):
    trace = pd.DataFrame(jobs, columns=["submit_time", "num_gpus", "duration"])
    scenario = sj.make_scenario(
        trace=trace.reset_index(names="job_id"),
        physics={"preset": "ideal", "pause": pause},
        cluster=CLUSTER,
        resample=False,
        **sections,
    )
    return sj.compare(scenario, policies, replicas=replicas)


@pytest.fixture
def faults(tmp_path):
    def write(*rows):
        lines = ["node,start,end", *(",".join(map(str, row)) for row in rows)]
        (tmp_path / "faults.csv").write_text("\n".join(lines))
        return str(tmp_path / "faults.csv")

    return write


@pytest.mark.slow
def test_one_job_takes_what_the_formula_of_young_and_daly_gives():
    work, interval, save, restart, between = 20_000, 500, 40, 100, 2500
    failures = {"rate": 1000 * DAY / between / 2, "repair": 0}  # it has both nodes
    failures |= {"checkpoint_interval": interval, "save_seconds": save}
    results = run([(0, 8, work)], ["fifo", "srtf"], 2048, restart, failures=failures)
    expected = between * np.exp(restart / between) * np.expm1((interval + save) / between)
    expected = expected * work / interval + between * np.expm1(restart / between)
    jct = results.summary.query("metric == 'mean_jct'").iloc[0]
    assert jct["ci_low"] < expected < jct["ci_high"] < 1.005 * expected
    fifo, srtf = (rows["mean_jct"].to_numpy() for _, rows in results.replicas.groupby("policy"))
    np.testing.assert_array_equal(fifo, srtf)  # both met the same faults
    assert len(set(fifo)) > 2000


def test_a_job_goes_back_to_its_checkpoint(faults):
    """It fails 50 s past its second checkpoint, and again 30 s after the repair."""
    record = faults((1, 250, 400), (1, 300, 350), (0, 430, 430))
    results = run([(0, 8, 1000)], failures={"file": record, "checkpoint_interval": 100})
    row = results.replicas.iloc[0]
    assert row["mean_jct"] == pytest.approx(431 + 800, abs=0.01)
    assert row["lost_gpu_time"] == pytest.approx(8 * 80, abs=0.1) and row["job_failures"] == 2


@pytest.mark.parametrize(("loses", "end"), [(False, 1010), (True, 1060)])
def test_preemption_loses_work_only_if_asked(faults, loses, end):
    failures = {"file": faults((0, 9000, 9001)), "checkpoint_interval": 100}
    failures["preemption_loses_work"] = loses
    jobs = run([(0, 8, 1000), (250, 8, 10)], ["srtf"], failures=failures).jobs
    assert jobs["end_time"].tolist() == pytest.approx([end, 260], abs=0.01)


def test_a_job_in_a_used_slot_counts_its_checkpoints_from_zero(faults):
    failures = {"file": faults((0, 130, 131), (0, 1150, 1151)), "checkpoint_interval": 100}
    jobs = run([(0, 8, 300), (1000, 8, 300)], failures=failures).jobs
    assert jobs["end_time"].tolist() == pytest.approx([331, 1351], abs=0.01)


def test_the_infinitehbd_record_has_its_published_totals(shared):
    path = shared / "data/failures_infinitehbd/fault_trace.json"
    record = read_faults(path)
    assert (len(record), record["node"].nunique()) == (584, 231)
    assert (record["end"] - record["start"]).mean() / DAY == pytest.approx(5.54, abs=0.01)
    scenario = sj.make_scenario(failures={"file": path}, cluster={"nodes": 400})
    effect = sj.make_sim(scenario).world.effects["failures.nodes"]
    assert len(set(np.asarray(effect.node[:-1]).tolist())) == 231
    down = np.zeros((len(effect.node), 400), int)
    down[np.arange(len(down)), effect.node] = effect.change
    assert (down.cumsum(axis=0) > 0).sum(axis=1).max() == 35


@pytest.mark.parametrize("nodes", [16, 128, 1000])
def test_the_infinitehbd_record_keeps_its_rate_on_any_cluster(shared, nodes):
    failures = {"file": shared / "data/failures_infinitehbd/fault_trace.json"}
    world, _ = build(sj.make_scenario(failures=failures, cluster={"nodes": nodes}))
    effect = world.effects["failures.nodes"]
    begins = effect.time.to_float64()[np.asarray(effect.change) > 0]
    assert len(begins) == pytest.approx(4.2 * 348 * nodes / 1000, rel=0.03, abs=3)
    assert np.unique(begins, return_counts=True)[1].max() <= 12  # as in the record itself


def test_a_fault_hits_the_node_that_it_names(faults, tmp_path):
    def hit(names, *record):
        (tmp_path / "nodes.csv").write_text("\n".join(["node,gpus", *(f"{n},4" for n in names)]))
        cluster, failures = {"file": tmp_path / "nodes.csv"}, {"file": faults(*record)}
        effect = build(sj.make_scenario(cluster=cluster, failures=failures))[0].effects
        return effect["failures.nodes"].node[:-1].tolist()

    record = [("GPU-C.example.org", 1, 2), ("gpu-a", 3, 4), ("login", 5, 6)]
    assert hit(["gpu-b", "gpu-a", "gpu-d", "gpu-c"], *record) == [3, 3, 1, 1]
    assert hit(["7", "9", "2", "1"], (1, 1, 2), (9, 3, 4)) == [3, 3, 1, 1]
    with pytest.raises(sj.InputError, match="such as 'gpu-c', are not this cluster's"):
        hit(["a", "b"], *record)


def test_random_faults_start_in_their_steady_state():
    failures = {"rate": 1000, "repair": DAY / 4}
    sim = sj.make_sim(sj.make_scenario(failures=failures, cluster={"nodes": 2000}), window=4)
    state = jax.jit(sim.init)(sj.make_policy("fifo"), jax.random.key(0)).state
    assert state.effects["failures.nodes"].memory.is_down.mean() == pytest.approx(0.2, abs=0.03)


def test_energy_is_busy_time_and_idle_time_at_their_powers():
    results = run([(0, 2, 3600), (3600, 8, 1800)], energy={"idle_share": 0.1})
    power = shipped()["power"]["v100"]
    expected = (6 * power["imagenet"] + 6 * round(0.1 * power["mean"])) / 1000
    assert results.replicas["energy_kwh"][0] == pytest.approx(expected, rel=1e-5)
    assert "idle power is assumed." in str(results)
    notes = build(sj.make_scenario(energy={"measure": True}))[1].notes
    assert any("so is all power on t4" in note for note in notes)


def test_the_shipped_power_is_that_of_zeus(shared):
    assert fit_power(shared / "data/power_zeus") == shipped()["power"]


def test_what_is_off_adds_no_effect():
    off = {"failures": {"rate": 0}, "energy": {"measure": False}}
    world = sj.make_sim(sj.make_scenario(**off)).world
    assert not world.effects and world.quotas is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("node,start,end\n0,9,3\n", "line 2: end must not be before start"),
        ("node,start\n0,9\n", "missing column end"),
        (json.dumps([{"node_id": "a", "event_time": 1, "event_type": "fault_end"}]), "not begun"),
        (json.dumps([{"node_id": "a", "event_time": "x", "event_type": "fault_end"}]), "a number"),
        (json.dumps([{"node": "a"}]), "line 1: an event needs node_id"),
    ],
)
def test_a_bad_record_is_named(tmp_path, content, message):
    (tmp_path / "faults").write_text(content)
    with pytest.raises(sj.InputError, match=message):
        read_faults(tmp_path / "faults")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("failures.rate=-1", "failures.rate must be between"),
        ("failures.rat=1", "did you mean 'rate'"),
        ("failures.rate=1 failures.file=x", "give only one"),
        ("failures.file=none.json", "No such file"),
        ("failures.start=random", "only with failures.file"),
        ("energy.watts.h100=600", "unknown GPU type under energy.watts"),
        ("tenants.quotas=[8,8] tenants.shares=[1,1,1]", "lists 2 tenants, but there are 3"),
        ("tenants.quotas=[1,60] tenants.borrow=false", "or set tenants.borrow=true"),
        ("tenants.borrow=false", "does nothing without tenants.quotas"),
        ("failures.repair=60", "does nothing without failures.rate"),
        ("workload.burst_size=4", "does nothing without workload.arrivals=bursty"),
        ("workload.mean_duration=60", "does nothing without workload.sizes"),
        ("physics.kill_at_limit=true", "does nothing without workload.limit_accuracy"),
        ("tenants.by=user", "names a column of a trace"),
        ("shift.at=10", "a shift needs"),
        ("shift.at=10 shift.interference=2", "none of these jobs interfere"),
        ("cluster.scale=0.001", "cluster.nodes times cluster.scale"),
        ("physics.kill_at_limit=true workload.limit_accuracy=0.5 bound=true", "no lower bound"),
    ],
)
def test_bad_keys(command, tmp_path, arguments, message):
    status, _, err = command("simulate", "policy=fifo", *arguments.split())
    assert status == 1 and message in err and err.count("\n") == 1
    assert not list(tmp_path.iterdir())
