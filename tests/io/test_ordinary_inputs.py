"""The folders of `../shared/inputs`, each run by its own arguments and held to its right values."""

import json

import pandas as pd
import pytest

pytestmark = pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")
FOLDERS = [
    "conf-comment",
    "fairshare-account",
    "h100-nodes",
    "include-cluster-name",
    "job-node-count",
    "json-banner",
    "kubectl-none",
    "limit-minutes",
    "no-partition-nodes",
    "partition-limit",
    "partition-nodes",
    "priority-tier",
    "quota-fragments",
    "quota-overdrawn",
    "runaway-job",
    "scale-cpu-nodes",
    "truncated-dumps",
]
# A folder may allow a note or a refusal in place of its values. Here only the values will do.
NOT_VALUES = {"arguments", "why", "error_mentions", "note_mentions"}


def totals(out):
    facts = json.loads((out / "inspect.json").read_text("utf-8"))
    return facts["trace"] | facts["cluster"]


def times(out):
    jobs = pd.read_parquet(out / "jobs.parquet").query("replica == 0").set_index("job_id")
    return {f"{key}s": jobs[key].to_dict() for key in ("start_time", "end_time")}


@pytest.mark.parametrize("name", FOLDERS)
def test_each_folder_gives_its_right_values(shared, command, monkeypatch, tmp_path, name):
    monkeypatch.chdir(shared / "inputs" / name)
    expected = json.loads((shared / "inputs" / name / "expected.json").read_text("utf-8"))
    status, _, err = command(*expected["arguments"], f"out={tmp_path / 'out'}")
    assert status == 0, err
    found = (totals if expected["arguments"][0] == "inspect" else times)(tmp_path / "out")
    keys = expected.keys() - NOT_VALUES
    assert keys
    for key in keys:
        assert found[key] == pytest.approx(expected[key], abs=0.01, rel=0), key
