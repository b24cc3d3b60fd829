"""The replay's frames, and its player in a real browser."""

import html
import json
import re
import shutil
import subprocess

import pandas as pd
import pytest

import sched_jax as sj

pytestmark = pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")
LABEL = '</script>"<b>'


@pytest.fixture(scope="module")
def results():
    jobs = {"job_id": [1, 2], "submit_time": [0, 20], "num_gpus": [6, 4], "duration": [200, 40]}
    cluster = {"nodes": 2, "gpus_per_node": 4, "nodes_per_rack": 1}
    scenario = sj.make_scenario(trace=pd.DataFrame(jobs), physics="ideal", cluster=cluster)
    return sj.compare(scenario, {"fifo": "fifo", LABEL: "srtf"})


def data_of(page):
    return json.loads(html.unescape(re.search('data-replay="(.*?)"', page)[1]))


def test_a_frame_has_the_holders_and_the_queue(results):
    data = data_of(results.replay())
    fifo, srtf = data["panels"]
    assert (srtf["label"], srtf["racks"], data["times"][30]) == (LABEL, [[4], [4]], 30.5)
    for panel, job, gpus, waiting in ((fifo, 0, 6, [1, 4]), (srtf, 1, 4, [0, 6])):
        frame = panel["frames"][30]
        assert sum(count for holder, count in frame["runs"] if holder == job) == gpus
        assert (frame["queue"], frame["counts"]) == ([waiting], [1, 1, 0])
    assert srtf["frames"][100]["counts"] == [1, 0, 1] and LABEL not in results.replay()


def test_saved_results_replay_and_their_report_has_the_player(results, tmp_path):
    results.save(tmp_path)
    assert sj.load_results(tmp_path).replay() == results.replay()
    assert data_of((tmp_path / "report.html").read_text()) == data_of(results.replay())
    with pytest.raises(sj.InputError, match="did you mean 'fifo'"):
        results.replay("fifi")


def test_results_without_racks_replay_and_those_without_a_history_say_so(results):
    run = {key: value for key, value in results.run.items() if key != "racks"}
    older = sj.Results(run, results.replicas, results.jobs, results.allocation, results.links)
    assert len(data_of(older.replay())["panels"][0]["racks"]) == 1
    with pytest.raises(sj.InputError, match="no history"):
        sj.Results(run, results.replicas, results.jobs).replay()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_draws_both_policies(results, tmp_path):
    (tmp_path / "replay.html").write_text(results.replay(), encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    command = ["chromium", *flags, (tmp_path / "replay.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert page.count(": 1 running, 1 waiting, 0 ended") == 2
