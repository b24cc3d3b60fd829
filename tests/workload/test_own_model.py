import itertools
import json

import pytest
from paths import STORED

import sched_jax as sj
from sched_jax.experiments.fitting.catalog import fit_own_model
from sched_jax.scenario.simulator import build

HEADER = "gpus,nodes,local_batch,step_time"
HARDWARE = {"name": "mine", "gpu_type": "t4", "inside_node_gbps": 16, "nic_gbps": 4.5}
PROFILES = STORED / "profiles_v1.json"


def step_time(gpus, nodes, local_batch):
    bandwidth = (4.5 if nodes > 1 else 16) * 1.25e8
    return 0.05 + 0.01 * local_batch + 2 * (gpus - 1) / gpus * 2e8 / bandwidth


ROWS = [
    (gpus, nodes, batch, step_time(gpus, nodes, batch))
    for (gpus, nodes), batch in itertools.product(
        [(1, 1), (2, 1), (4, 1), (4, 4), (16, 4)], [8, 32, 64]
    )
]


def test_the_fit_recovers_a_known_model(trace_file):
    fitted = fit_own_model(trace_file(ROWS, HEADER), **HARDWARE)
    assert fitted["models"]["mine"]["gradient_bytes"] == pytest.approx(2e8, rel=0.02)
    assert fitted["errors"]["mine"]["step_time"] < 0.01
    noisy = [(*row[:3], row[3] * (1.3 if i % 2 else 0.7)) for i, row in enumerate(ROWS)]
    assert fit_own_model(trace_file(noisy, HEADER), **HARDWARE)["errors"]["mine"]["step_time"] > 0.2


def test_a_stored_profile_sets_how_much_spreading_costs(trace_file):
    trace = trace_file(
        [("a", 0, 4, 100, "mine", 128)], "job_id,submit_time,num_gpus,duration,model,batch_size"
    )
    scenario = sj.make_scenario(trace=trace, workload={"profiles": PROFILES}, physics={"pause": 0})
    end = sj.compare(scenario, {"fifo": sj.make_policy("fifo", placer="spread")}).jobs.end_time[0]
    assert end == pytest.approx(100 * step_time(4, 4, 32) / step_time(4, 1, 32), rel=0.01)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS[:3], "at least 8 different"),
        (ROWS[:9], "more than one node"),
        ([*ROWS, (2, 3, 8, 1)], "line 17: nodes must not exceed gpus"),
        ([*ROWS, (2, 1, 8, 0)], "line 17: step_time must be from"),
    ],
)
def test_bad_measurements(trace_file, rows, message):
    with pytest.raises(sj.InputError, match=message):
        fit_own_model(trace_file(rows, HEADER), **HARDWARE)


def test_a_bad_profile_is_named(tmp_path):
    content = json.loads(PROFILES.read_text())
    content["models"]["mine"]["overlap"] = "high"
    (tmp_path / "p.json").write_text(json.dumps(content))
    with pytest.raises(sj.InputError, match=r"p\.json: mine\.overlap must be a number"):
        build(sj.make_scenario(workload={"profiles": tmp_path / "p.json"}))
