"""With default settings, real traces keep their times and no baseline is a straw man."""

import numpy as np
import pytest

import sched_jax as sj
from sched_jax.run.comparison import Comparison
from sched_jax.scenario.simulator import build

pytestmark = pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")
OPTIMISED = True
TRACES = {  # and their nodes of 8 GPUs
    "philly/philly.csv.gz": 128,
    "helios/helios_venus_2vc_sept.csv": 22,
    "alibaba_gpu_2023/openb_pod_list_default.csv": 6,
    "swf/NASA-iPSC-1993-3.1-cln.swf.gz": 16,
}
ROWS = [(0, 0, 8, 1000), (1, 0, 2, 250)]


def real(shared, path, **settings):
    cluster = {"nodes": TRACES[path], "gpus_per_node": 8}
    return sj.make_scenario(trace=shared / "data" / path, cluster=cluster, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("path", TRACES)
def test_every_job_takes_its_recorded_time(shared, path):
    scenario = real(shared, path)
    jobs = sj.compare(scenario, ["fifo"]).jobs
    recorded = scenario.trace.jobs["duration"]
    np.testing.assert_allclose(jobs["end_time"] - jobs["start_time"], recorded, 1e-6, 2e-3)


@pytest.mark.slow
def test_tiresias_is_within_a_tenth_of_srsf_on_helios(shared):
    scenario = real(shared, "helios/helios_venus_2vc_sept.csv", knowledge="online")
    srsf, tiresias = sj.compare(scenario, ["srsf", "tiresias"]).replicas["mean_jct"]
    assert tiresias < 1.1 * srsf


@pytest.mark.parametrize(
    ("settings", "has_network"),
    [
        ({}, False),
        ({"cluster": {"nodes": 4}, "physics": {"pause": 5}}, False),
        ({"name": "pollux"}, True),
        ({"physics": "full"}, True),
        ({"physics": {"contention": 2}}, True),
        ({"cluster": {"uplink_gbps": 100}}, True),
        ({"cluster": {"bandwidth_gbps": [[0, 9], [9, 0]]}}, True),
    ],
)
def test_a_trace_gets_a_network_only_if_one_is_named(trace_file, settings, has_network):
    world, workload = build(sj.make_scenario(trace=trace_file(ROWS), **settings))
    assert world.physics.network == has_network
    said = "Placement slows jobs" if has_network else "Jobs run for their recorded durations"
    assert any(note.startswith(said) for note in workload.notes)


@pytest.mark.parametrize(("named", "network"), [((), "false"), (("scenario=pollux",), "true")])
def test_the_command_does_the_same(command, trace_file, named, network):
    _, out, _ = command("simulate", "policy=fifo", f"trace={trace_file(ROWS)}", *named, "--cfg=job")
    assert f"network: {network}" in out and "is_named" not in out


def test_varying_a_bandwidth_names_a_network(trace_file):
    scenario, vary = sj.make_scenario(trace=trace_file(ROWS)), {"cluster.nic_gbps": (1, 2)}
    assert Comparison(scenario, ["fifo"], vary=vary).world.physics.network
    with pytest.raises(sj.InputError, match="give the scenario physics=full"):
        sj.make_sim(scenario).with_settings({"cluster.nic_gbps": 5})


def test_knobs_with_a_unit_follow_the_jobs(trace_file):
    """The geometric means are 500 s and 2,000 GPU-seconds, so the time scale is an eighth."""
    ideal = sj.make_scenario(trace=trace_file(ROWS))
    assert sj.make_policy("tiresias", ideal).thresholds[:3] == (2048, 8192, 32768)
    assert sj.make_policy("themis", ideal).lease == 75
    assert sj.make_policy("pollux", ideal).restart_cost == 0
    pausing = sj.make_scenario(trace=trace_file(ROWS), physics={"pause": 60})
    assert sj.make_policy("themis", pausing).lease == 1200
    assert sj.make_policy("srtf", pausing).migration_cost == 120
    longer = sj.make_scenario("production", workload={"mean_duration": 2**20})
    assert sj.make_policy("gavel", longer).interval == 360 * 256
