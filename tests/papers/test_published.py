"""Against the results of the Pollux authors' simulator."""

import json

import numpy as np
import pytest

import sched_jax as sj

OPTIMISED = True


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")
@pytest.mark.parametrize(
    ("name", "margin"), [("tiresias", 0.1), ("optimus", 0.1), ("pollux", 0.15)]
)
def test_mean_jct_over_the_eight_workloads(shared, name, margin):
    folder = shared / "data/pollux"
    traces = (folder / f"workloads/workload-{number}.csv" for number in range(1, 9))
    runs = (sj.compare(sj.make_scenario("pollux_paper", trace=trace), [name]) for trace in traces)
    published = json.loads((folder / f"results-jobload/{name}-1.0/summary.json").read_text())
    ours = np.mean([results.replicas.mean_jct[0] for results in runs])
    assert ours == pytest.approx(published["mean"], rel=margin)
