"""Hydra's files hold the real values, and a user's files and parts reach the run."""

import sys

import pytest
import yaml

import sched_jax as sj
from sched_jax.registry import POLICIES
from sched_jax.run.comparison import Comparison
from sched_jax.scenario.conf_files import names_in, read_conf
from sched_jax.scenario.presets import SCENARIOS

GLOBAL = "# @package _global_\n"
FILES = {
    "cluster/flat.yaml": "uplink_gbps: ${preset.cluster.nic_gbps}",
    "cluster/big.yaml": "nodes: 64\nnic_gbps: 25",
    "scenario/lab.yaml": GLOBAL + "defaults: [genai, _self_]\ncluster: {nodes: 8}",
    "scenario/named.yaml": "name: Our lab\nload: 0.2\nresample: false\ncluster: {nodes: 2}",
    "scenario/released.yaml": GLOBAL + "scenario: {name: genai}\ncluster: {nodes: 8}",
    "scenario/typo.yaml": "clustre: {nodes: 2}",
    "policy/base.yaml": "defaults: [waterfill, _self_]\nrank_exponent: 0.5",
    "policy/untuned.yaml": "defaults: [base, _self_]\nkeep_bonus: 0.3",
    "scenario/with_big.yaml": GLOBAL + "defaults: [genai, {/cluster: big}]",
    "sweep/plus.yaml": GLOBAL
    + "hydra: {mode: MULTIRUN, sweeper: {params: {+cluster.nodes: 8, physics.round: 60}}}",
    "sweep/same.yaml": GLOBAL + "load: 0.7",
}


class Built(Exception):
    pass


@pytest.fixture(autouse=True)
def own_files(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in FILES.items():
        (tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mine" / name).write_text(text)


@pytest.fixture
def config_of(command, monkeypatch):
    """Gives the config that a command would record, without running it."""

    def stop(self, **_):
        raise Built(self.config)

    def config(line):
        with monkeypatch.context() as patch, pytest.raises(Built) as built:
            patch.setattr(Comparison, "run", stop)
            print(command(*line.split(), "--config-dir", "mine"))
        return built.value.args[0]

    return config


def test_the_files_and_the_library_agree():
    assert set(names_in("policy")) == set(POLICIES) and set(names_in("scenario")) == set(SCENARIOS)
    assert all(read_conf(f"policy/{name}") == {"name": name} for name in POLICIES)
    ours, theirs = SCENARIOS["pollux"], SCENARIOS["pollux_paper"]
    assert (ours.cluster, ours.workload, ours.load) == (
        theirs.cluster,
        theirs.workload,
        theirs.load,
    )
    assert all(scenario.name == scenario.preset == name for name, scenario in SCENARIOS.items())


def test_help_lists_the_keys_of_each_section(command):
    words = set(command("compare", "--help")[1].split())
    assert {"encoding", "bandwidth_gbps", "nic_gbps", "sigma", "pause", "size_error"} <= words
    assert "layout" not in words


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_command_builds_what_the_library_does(config_of, name):
    ours = Comparison(sj.make_scenario(name, knowledge="oracle"), ["tetris"]).config
    assert config_of(f"simulate scenario={name} policy=tetris knowledge=oracle") == ours


def test_cfg_job_shows_the_values_that_a_run_uses(command, config_of, trace_file, tmp_path):
    line = "simulate scenario=genai policy=waterfill policy.keep_bonus=0.3 +cluster.nodes=8"
    shown, used = yaml.safe_load(command(*line.split(), "--cfg", "job")[1]), config_of(line)
    assert shown["cluster"].items() >= {"nodes": 8, "nic_gbps": 200, "gpus_per_node": 8}.items()
    assert shown["policy"].pop("name") == "waterfill" and shown["policy"]["rank_exponent"] == 8
    assert shown["policy"].items() <= used["policies"]["waterfill"].items()
    on_trace = ["compare", "policies=[waterfill]", f"trace={trace_file([('a', 0, 1, 5)])}"]
    out = command(*on_trace, "scenario=genai", "-c", "job", "-p", "knobs.waterfill")[1]
    assert yaml.safe_load(out)["rank_exponent"] == 0.5
    assert "scenario" in command("simulate", "sweep=papers", "--cfg=job")[1]
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_a_users_files_are_clusters_and_scenarios(config_of):
    big = config_of("simulate scenario=genai cluster=big cluster.nic_gbps=50")["cluster"]
    assert big.items() >= {"nodes": 64, "nic_gbps": 50, "uplink_gbps": 400}.items()
    smaller = config_of("simulate scenario=genai cluster.nodes=8 policy=waterfill")
    assert config_of("simulate scenario=released policy=waterfill") == smaller
    assert config_of("simulate scenario=lab policy=waterfill") == smaller | {"scenario": "lab"}
    named = config_of("simulate scenario=named cluster.gpus_per_node=16 workload.sizes=lognormal")
    assert (named["scenario"], named["load"], named["resample"]) == ("Our lab", 0.2, False)
    assert named["cluster"].items() >= {"nodes": 2, "gpus_per_node": 16}.items()


def test_a_users_file_can_refer_to_the_presets_values(config_of):
    assert config_of("simulate scenario=genai cluster=flat")["cluster"]["uplink_gbps"] == 200


def test_a_target_may_be_an_instance(config_of, tmp_path):
    (tmp_path / "own.py").write_text("from node_down import NodeDown\nDOWN = NodeDown(1, 0.0)")
    for more, node in (("", 1), ("effects.down.nodes=2", 2)):
        config = config_of(f"simulate effects.down._target_=own.py:DOWN {more}")
        assert config["effects"]["down"]["nodes"] == node


def test_hydras_plus_is_allowed_but_never_needed(config_of):
    for chosen in ("scenario=genai +cluster=big", "scenario=with_big"):
        assert config_of(f"simulate {chosen}")["cluster"]["nodes"] == 64
    swept = config_of("simulate sweep=plus")
    assert swept["cluster"]["nodes"] == 8 and swept["physics"]["round"] == 60


def test_a_value_that_the_user_repeats_is_still_theirs(config_of, trace_file):
    trace = trace_file([("a", 0, 1, 5), ("b", 9, 1, 5)])
    assert config_of(f"simulate trace={trace}")["load"] is None
    for same in ("load=0.7", "sweep=same"):
        assert config_of(f"simulate trace={trace} {same}")["load"] == 0.7
    for line in (
        "simulate policy=waterfill policy.rank_exponent=0.5",
        "simulate policy=untuned",
        "compare policies=[untuned]",
    ):
        (knobs,) = config_of(f"{line} scenario=genai")["policies"].values()
        assert knobs["rank_exponent"] == 0.5 and knobs["work_exponent"] == 0.05
    assert config_of("simulate scenario=genai physics=ideal")["physics"]["pause"] == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("simulate cluster=bug", "unknown cluster 'bug' (did you mean 'big'?)"),
        ("simulate workload=light", "workload takes keys"),
        ("simulate scenario=typo", "did you mean 'cluster'"),
        ("simulate scenario.preset=moon", "unknown scenario.preset 'moon'"),
        ("simulate scenario.conventions.fifi.placer=pack", "did you mean 'fifo'"),
        ("simulate scenario=genai preset.cluster.nodes=2", "not preset.cluster.KEY"),
        ("simulate clustre.nodes=2", "unknown key 'clustre'"),
        ("simulate vary.load=0.5", "vary.load must be two numbers"),
        ("simulate vary=3", "vary takes a range"),
        ("leaderboard cluster.nodes=16", "unknown key 'cluster'"),
        ("simulate --cfg job -p moon", "no package 'moon'"),
        ("simulate metrics.m._target_=parts.py:share metrics.m.ovr=1", "argument 'ovr'"),
        ("simulate metrics.m._target_=parts.py:absent", "defines no absent"),
    ],
)
def test_bad_input(command, tmp_path, line, message):
    (tmp_path / "parts.py").write_text(PARTS)
    status, _, err = command(*line.split(), "--config-dir", "mine")
    assert status == 1 and message in err and err.count("\n") == 1


PARTS = """
import jax.numpy as jnp

def share(jobs, over=0):
    return (jobs["end_time"] > over).mean()

class Scaled:
    def __init__(self, metric, by):
        self.metric, self.by = metric, by
    def __call__(self, jobs):
        return self.by * self.metric(jobs)

def four_jobs(key, seconds=10.0):
    ones = jnp.ones(4, jnp.int32)
    return {"submit_time": jnp.arange(4.0), "num_gpus": ones, "duration": seconds * ones}

def on_node(observation, need, node=0):
    return node, 99
"""


@pytest.mark.fresh_traces
@pytest.mark.slow
def test_own_parts_reach_the_results_and_the_runs_identity(command, tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)
    line = """simulate -m out=s replicas=2 physics=ideal vary.physics.pause=[0,0]
        workload.generator._target_=parts.py:four_jobs workload.generator.seconds=10.0,20.0
        policy.placer._target_=placers.py:on_node policy.placer.node=3
        metrics.late._target_=parts.py:Scaled metrics.late.by=100
        metrics.late.metric._target_=parts.share metrics.late.metric.over=11.5"""
    sweep = line.split()
    (tmp_path / "placers.py").write_text(PARTS)
    status, _, err = command(*sweep)
    assert status == 0, err
    table = sj.load_runs("s").sort_values("mean_jct")
    assert table["workload.generator.seconds"].tolist() == table["mean_jct"].tolist()
    assert table["late"].tolist() == [50, 50, 100, 100] and (table["physics.pause"] == 0).all()
    results = sj.load_results(tmp_path / "s" / table["run"][0])
    assert sorted(results.allocation["gpu"]) == [12, 13, 14, 15]
    assert command(*sweep)[1].count("Skipped") == 2
    (tmp_path / "placers.py").write_text(PARTS.replace("node, 99", "node"))
    assert "a placer must return two whole numbers" in command(*sweep)[2]
    assert len(sj.load_runs("s")) == 4
    (tmp_path / "placers.py").write_text(PARTS)
    (tmp_path / "parts.py").write_text(PARTS.replace(".mean()", ".sum()"))
    assert "parts.py has changed" in command(*sweep, "report=false")[1]
    assert sorted(sj.load_runs("s")["late"]) == [200, 200, 400, 400]
