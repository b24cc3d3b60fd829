import contextlib
import json
import re
import shutil

import numpy as np
import pandas as pd
import paths
import pytest
from scipy import stats

import sched_jax as sj
from sched_jax.report.stats import pair_with_first, summarise
from sched_jax.report.sweep import Sweep
from sched_jax.report.table import render
from sched_jax.run import results as results_module

STORED = paths.STORED / "results_v1"


def table(base, other):
    policies, count = np.repeat(["base", "other"], len(base)), np.tile(np.arange(len(base)), 2)
    return pd.DataFrame({"policy": policies, "replica": count, "x": np.append(base, other)})


def test_intervals_match_scipy():
    rng = np.random.default_rng(0)
    base = rng.gamma(5, 10, 30)
    other = 0.8 * base + rng.normal(0, 2, 30)
    mean, paired = (
        summarise(table(base, other)).iloc[0],
        pair_with_first(table(base, other)).iloc[0],
    )
    assert [mean.ci_low, mean.ci_high] == pytest.approx(
        list(stats.ttest_1samp(base, 0).confidence_interval())
    )
    assert [paired.ci_low, paired.ci_high] == pytest.approx(
        list(stats.ttest_rel(other, base).confidence_interval())
    )


def test_the_interval_of_the_change_covers_the_truth_95_times_in_100():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        base = rng.gamma(5, 10, 100)
        row = pair_with_first(table(base, 0.5 * base + rng.gamma(5, 2, 100))).iloc[0]
        covered += row.change_low < -0.3 < row.change_high
    assert 368 <= covered <= 392


def test_format_version_1_opens_whole(tmp_path):
    stored = sj.load_results(STORED)
    assert stored.run["format_version"] == 1
    assert len(stored.jobs) == 2 * 3 * 4
    assert list(stored.jobs.job_id[:4]) == ["007", "b", "c", "d"]
    pd.testing.assert_frame_equal(stored.summary, pd.read_csv(STORED / "summary.csv"))
    assert "against fifo" in repr(stored)
    stored.save(tmp_path / "copy")
    pd.testing.assert_frame_equal(sj.load_results(tmp_path / "copy").jobs, stored.jobs)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(sj.InputError, match="needs a newer sched_jax"):
        sj.load_results(tmp_path)


def test_other_results_are_replaced_only_when_asked(tmp_path):
    out = shutil.copytree(STORED, tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    same, reseeded, renumbered = (sj.load_results(STORED) for _ in range(3))
    reseeded.run["config"]["seed"] = 5
    renumbered.replicas["mean_jct"] += 1
    same.save(out)
    for other in (reseeded, renumbered):
        with pytest.raises(sj.InputError, match="overwrite=true"):
            other.save(out)
    reseeded.save(out, overwrite=True)
    assert json.loads((out / "run.json").read_text())["config"]["seed"] == 5
    assert (out / "notes.txt").read_text() == "mine"


def test_a_failed_save_leaves_nothing(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(results_module.Report, "write", full_disk)
    with pytest.raises(sj.InputError, match="No space left"):
        sj.load_results(STORED).save(tmp_path / "new" / "out")
    assert not list(tmp_path.iterdir())


def test_a_label_stays_text(tmp_path):
    label, results = r"=1+[bold]$\nope$", sj.load_results(STORED)
    for rows in (results.replicas, results.jobs):
        rows["policy"] = rows["policy"].mask(rows["policy"] == "srtf", label)
    policies = results.run["config"]["policies"]
    policies[label] = policies.pop("srtf")
    results.save(tmp_path)
    assert label in repr(results)
    assert set(pd.read_csv(tmp_path / "summary.csv").policy) == {"fifo", f"'{label}"}


@pytest.mark.parametrize(
    ("policies", "options", "message"),
    [
        ([], {}, "policies is empty"),
        (["fifo", "fifo"], {}, "fifo twice"),
        ([sj.make_policy("fifo")], {}, "needs a label"),
        (["fifo"], {"replicas": 0}, "replicas must be between"),
        (["fifo"], {"replicas": 10**6}, "past the limit"),
        (["fifo"], {"seed": -1}, "seed must be between"),
    ],
)
def test_bad_runs(policies, options, message):
    with pytest.raises(sj.InputError, match=message):
        sj.compare("pollux", policies, **options)


def places(value):
    """Every object in a JSON value, with each of its keys."""
    for key, member in list(value.items()):
        yield value, key
        if isinstance(member, dict):
            yield from places(member)


@pytest.mark.slow
def test_any_damage_to_run_json_gets_a_message_or_does_no_harm(tmp_path):
    out = shutil.copytree(STORED, tmp_path / "out")
    run, whole = json.loads((out / "run.json").read_text()), sj.load_results(STORED)
    for section in ("cluster", "workload", "physics"):  # their keys are all treated alike
        run["config"][section] = dict([run["config"][section].popitem()])
    run["config"]["policies"] = {"fifo": {"placer": "pack"}, "srtf": {}}
    summary, paired, refused = whole.summary, whole.paired, 0
    for parent, key in places(run):
        kept = parent.pop(key)
        for damage in ({}, {key: {"a": [1]}}, {key: None}, {key: "text"}):
            parent.update(damage)
            (out / "run.json").write_text(json.dumps(run))
            with contextlib.suppress(sj.InputError):
                results_module.check_out(out, whole.run["config"], overwrite=False)
            try:
                read = results_module.read_replicas(out)
            except sj.InputError as error:
                assert "run.json: damaged" in str(error)
                refused += 1
                continue
            assert "fifo" in render(read[0], summary, paired)
            assert (
                len(Sweep.of({"damaged": read, "whole": (whole.run, whole.replicas)}).table) == 12
            )
        parent[key] = kept
    assert refused > 50


def test_our_json_is_utf8(tmp_path):
    results = sj.load_results(STORED)
    results.run["notes"] = ["Zoë's 作业", "a path of stray bytes: \udce9"]
    results.save(tmp_path, report=False)
    assert "Zoë's 作业".encode() in (tmp_path / "run.json").read_bytes()
    assert sj.load_results(tmp_path).run == results.run
    (tmp_path / "run.json").write_bytes('{"notes": ["Zoë"]}'.encode("cp1252"))
    with pytest.raises(sj.InputError, match="not UTF-8"):
        sj.load_results(tmp_path)


@pytest.mark.parametrize("named", [False, True])
def test_a_label_holds_no_weights(named):
    stored, runs = sj.load_results(STORED), {}
    for number in (1, 2):
        weights = {"dense": {"kernel": [[number / 7] * 4] * 4, "bias": [number / 7] * 4}}
        knobs = {"params": [number / 7] * 2, "critic": weights, "steps": [1, 2]}
        knobs |= {"checkpoint": f"stage{number}"} if named else {}
        config = stored.run["config"] | {"policies": {"fifo": knobs}}
        runs[str(number)] = stored.run | {"config": config}, stored.replicas
    (rows,) = Sweep.of(runs).by_setting().values()
    labels, pattern = set(rows["policy"]), r"checkpoint=stage\d" if named else r"params=sha256:\w+"
    assert len(labels) == 2 and all(re.fullmatch(f"fifo {pattern}", label) for label in labels)
