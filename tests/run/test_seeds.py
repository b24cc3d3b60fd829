"""Several trainings of one method: their pooled row, and the band of their curves."""

import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.experiments.commands.compare import _with_seeds
from sched_jax.learn.checkpoints import write_network_file
from sched_jax.report import leaderboard, stats


def table(rng, training):
    """Three trainings, whose true mean is 0.9 of the rule's."""
    jobs = 100 + 10 * rng.normal(size=32)
    runs = {f"net#{k}": 0.9 * jobs + training * rng.normal() + rng.normal(size=32) for k in "123"}
    wide = pd.DataFrame({"rule": jobs, **runs}).rename_axis("replica").reset_index()
    return wide.melt("replica", var_name="policy", value_name="mean_jct")


@pytest.mark.parametrize("training", [0, 2])
def test_the_pooled_interval_covers_the_truth_with_or_without_chance_in_training(training):
    rng = np.random.default_rng(0)
    rows = pd.concat(stats.pair_with_first(stats.pooled(table(rng, training))) for _ in range(80))
    assert set(rows["policy"]) == {"net"}
    assert ((rows["change_low"] < -0.1) & (rows["change_high"] > -0.1)).mean() >= 0.88
    width = (rows["change_high"] - rows["change_low"]).median()
    assert 0.04 < width < 0.12 if training else width < 0.008


def test_a_leaderboard_has_one_row_for_a_pool():
    rows = table(np.random.default_rng(0), 2).assign(**dict.fromkeys(leaderboard._METRICS, 1.0))
    assert [row[:2] for row in leaderboard.ranked(rows)] == [["net", "32"], ["rule", "32"]]


def test_a_list_of_policies_shares_a_row():
    scenario, srtf = sj.make_scenario(workload={"jobs": 32}, load=0.9), sj.make_policy("srtf")
    members = [srtf, sj.make_policy("fifo")]
    results = sj.compare(scenario, {"rule": srtf, "mixed": members}, replicas=4)
    means = results.replicas.groupby("policy")["mean_jct"].mean()
    pooled = results.summary.query("metric == 'mean_jct'").set_index("policy")["mean"]
    assert list(pooled.index) == ["rule", "mixed"]
    assert pooled["mixed"] == pytest.approx(means[["mixed#1", "mixed#2"]].mean())
    assert "mixed#" not in str(results) and "chance in training" in str(results)


@pytest.fixture
def sweep(tmp_path):
    for rate, seed in np.ndindex(2, 3):
        config = {"policies": {"own": {"params": seed}}, "seed": seed, "train": {"rate": rate}}
        curve = [{"episodes": n, "loss": rate + seed - n, "mean_jct": 0.0} for n in (0, 8)]
        path = tmp_path / f"sweep/{rate}/{seed}/checkpoint.safetensors"
        path.parent.mkdir(parents=True)
        header = {"knobs": {}, "config": config, "curve": curve}
        write_network_file(path, "own", header, {"params": np.zeros(1)})
    return tmp_path / "sweep"


def test_report_draws_the_mean_and_band_of_a_sweep_of_trainings(sweep, command):
    status, out, err = command("report", f"runs={sweep}")
    assert status == 0 and "train.rate=1" in out, err
    bands = pd.read_csv(sweep / "curves.csv").query("metric == 'loss' and episodes == 8")
    assert list(bands["mean"]) == [-7, -6] and list(bands["seeds"]) == [3, 3]
    assert (bands["ci_high"] - bands["mean"]).tolist() == pytest.approx([4.3027 / 3**0.5] * 2, 1e-4)
    assert (sweep / "curves.pdf").exists() and command("report", f"runs={sweep}")[0] == 0


def test_a_folder_of_seeds_is_pooled_and_another_sweep_is_refused(sweep):
    configs = _with_seeds({"net": {"checkpoint": str(sweep / "0")}, "srtf": {}})
    assert list(configs) == ["net#1", "net#2", "net#3", "srtf"]
    with pytest.raises(sj.InputError, match=r"only in their seed, but holds train\.rate=0; "):
        _with_seeds({"net": {"checkpoint": str(sweep)}})
