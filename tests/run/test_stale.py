"""Stored results are kept only while all that they depend on is unchanged.

Stored numbers stand in for simulations, so that these tests compile nothing.
"""

import json
import shutil
import subprocess
import sys
import types
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from paths import STORED
from test_cluster_files import TREE
from test_weights import write_weights

import sched_jax as sj
from sched_jax.learn import resume
from sched_jax.learn import run as training
from sched_jax.run.comparison import Comparison
from sched_jax.scenario import provenance
from sched_jax.workload import catalog

SWEEP = ["simulate", "-m", "seed=0", "report=false", "out=s"]
OWN = [*SWEEP, "policy._target_=mine.py:rule"]
MINE = """
import importlib, os, pathlib
import jax, numpy, safetensors.numpy
import direct

TABLE = safetensors.numpy.load_file("table.safetensors")["x"]

def rule(jobs):
    weights = numpy.load(pathlib.Path(__file__).with_name("weights" + ".npy"))
    inner = jax.jit(lambda age: (age[:, None] * weights).sum(axis=1))
    numbers = direct.indirect.VALUE + importlib.import_module("by_" + "name").VALUE
    return inner(jobs.age) + numbers + TABLE[0] + float(os.environ["OWN_NUMBER"])

def metric(jobs):
    return len(jobs) + importlib.import_module("of_metric").VALUE

def with_callback(jobs):
    return jax.pure_callback(numpy.sqrt, jobs.age, jobs.age, vmap_method="sequential")
"""
MODULES = ["indirect", "by_name", "of_metric", "other"]
FILES = {"mine.py": MINE, "direct.py": "import indirect\n"}
FILES |= {f"{name}.py": "VALUE = 0\n" for name in MODULES}


@pytest.fixture(autouse=True)
def ran(monkeypatch):
    stored, runs = sj.load_results(STORED / "results_v1"), []

    def run(self, **options):
        runs.append(self)
        (label,) = self.policies
        tables = [rows.query("policy == 'fifo'") for rows in (stored.replicas, stored.jobs)]
        tables[0] = tables[0].assign(**dict.fromkeys(self.config.get("metrics", ()), 0.0))
        for name, metric in self.metrics.functions.items():
            tables[0] = tables[0].assign(
                **{name: tables[1].groupby("replica").apply(metric).values}
            )
        about = stored.run | {"config": self.config, "versions": provenance.versions()}
        return sj.Results(about, *(rows.assign(policy=label) for rows in tables))

    monkeypatch.setattr(Comparison, "run", run)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return runs


@pytest.fixture
def sweep(command):
    def first_line(*arguments):
        status, out, err = command(*arguments)
        assert status == 0, err
        return out.splitlines()[0]

    return first_line


def edit(path):
    if path.suffix == ".npy":
        np.save(path, np.arange(9000) == 4000)
    elif path.suffix == ".safetensors":
        safetensors.numpy.save_file({"x": np.ones(3)}, path)
    else:
        path.write_text(path.read_text() + "VALUE = 1\n")


@pytest.mark.slow
def test_whatever_changes_what_a_users_code_computes_redoes_the_run(sweep, tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    np.save(tmp_path / "weights.npy", np.zeros(9000, bool))
    safetensors.numpy.save_file({"x": np.zeros(3)}, tmp_path / "table.safetensors")
    monkeypatch.setenv("OWN_NUMBER", "0")

    def again(*more):
        for name in list(sys.modules):  # as in a new process
            if name in ("direct", *MODULES) or name.startswith("_sched_jax_user"):
                del sys.modules[name]
        return sweep(*OWN, "physics=ideal", "metrics.own._target_=mine.py:metric", *more)

    again()
    edit(tmp_path / "other.py")
    assert again().startswith("Skipped")
    for name in ("indirect.py", "by_name.py", "weights.npy", "table.safetensors"):
        edit(tmp_path / name)
        assert again().endswith("what your code computes has changed"), name
    monkeypatch.setenv("OWN_NUMBER", "1")
    assert again().endswith("what your code computes has changed")
    edit(tmp_path / "of_metric.py")
    assert again().endswith("the metric own has changed")
    edit(tmp_path / "mine.py")
    assert again().endswith("mine.py has changed") and again().startswith("Skipped")
    opaque = "policy._target_=mine.py:with_callback"
    assert not again(opaque).startswith("Redoing") and again(opaque).startswith("Redoing")


def profiles(speed):
    model = catalog.shipped()["models"]["imagenet"] | {"compute_per_sample": speed}
    return json.dumps({"format_version": 1, "models": {"imagenet": model}})


def knobs(placer):
    return json.dumps({"format_version": 1, "knobs": {"fifo": {"placer": placer}}})


@pytest.mark.parametrize(
    ("key", "before", "after"),
    [
        ("workload.profiles", profiles(0.01), profiles(0.02)),
        ("policy.checkpoint", knobs("pack"), knobs("spread")),
        ("cluster.file", TREE, "SwitchName=all Nodes=n[1-4]\n"),
        ("trace", *(f"job_id,submit_time,num_gpus,duration\na,0,1,{time}\n" for time in (5, 6))),
    ],
    ids=["profiles", "checkpoint", "cluster", "trace"],
)
def test_an_input_file_counts_by_its_content(sweep, tmp_path, key, before, after):
    arguments = [*SWEEP, f"{key}=input"]
    (tmp_path / "input").write_text(before)
    sweep(*arguments)
    (tmp_path / "input").write_text(before)
    assert sweep(*arguments).startswith("Skipped")
    (tmp_path / "input").write_text(after)
    assert sweep(*arguments).startswith("Redoing")


def test_one_changed_weight_redoes_the_run(sweep, tmp_path):
    arguments = [*SWEEP, "policy=dars", "policy.checkpoint=net.safetensors"]
    policy, path = sj.make_policy("dars"), tmp_path / "net.safetensors"
    write_weights(path, policy, {})
    sweep(*arguments)
    write_weights(path, policy, {"note": "the same weights"})
    assert sweep(*arguments).startswith("Skipped")
    params = jax.tree.map(np.array, policy.params)
    max(jax.tree.leaves(params), key=np.size).flat[100] += 1e-3
    write_weights(path, policy.replace(params=params), {})
    assert sweep(*arguments).endswith("its policies changed")


class Holder(sj.Policy):
    held: object


class Box:
    def __init__(self, array):
        self.array = array


@pytest.mark.parametrize(
    "holding",
    [
        lambda array: array,
        lambda array: {"layers": [{("w", 0): jax.device_put(array)}]},
        Holder,
        Box,
        lambda array: lambda jobs: array,
        lambda array: jax.jit(lambda jobs: array),
        lambda array: jax.tree_util.Partial(np.dot, array),
    ],
    ids=["array", "nested", "pytree", "object", "closure", "jitted", "partial"],
)
def test_one_number_of_a_large_array_changes_a_policy(holding):
    def described(middle):
        array = np.zeros(7545, np.float32)
        array[4000] = middle
        return json.dumps(
            provenance.describe(sj.make_scenario(), {"p": Holder(holding(array))}, {})
        )

    assert described(1) == described(1) != described(2)


def test_this_packages_code_and_data_count(sweep, tmp_path, monkeypatch):
    copy = shutil.copytree(
        Path(sj.__file__).parent, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__")
    )
    monkeypatch.setattr(provenance, "__file__", str(copy / "scenario/provenance.py"))
    sweep(*SWEEP)
    monkeypatch.setattr(provenance, "_installed", provenance._installed.__wrapped__)
    assert sweep(*SWEEP).startswith("Skipped")
    weights = "methods/meta/trained/meta_interference.safetensors"
    for name in ("errors.py", "workload/profiles.json", weights):
        (copy / name).write_bytes((copy / name).read_bytes() + b" ")
        assert sweep(*SWEEP).endswith("sched_jax has changed")
    sweep(*SWEEP, "load=0.5")
    edit(copy / "errors.py")
    sweep(*SWEEP)
    with pytest.warns(UserWarning, match="different versions of sched_jax"):
        sj.load_runs("s")


def test_a_run_with_any_file_cut_short_or_lost_is_done_again(sweep, tmp_path, monkeypatch):
    def write(self, folder):
        (folder / "report.html").write_text(f"<html>{list(self.runs)}</html>")

    monkeypatch.setattr("sched_jax.report.page.Report.write", write)
    arguments = ["simulate", "-m", "seed=0", "out=s"]
    sweep(*SWEEP)
    assert sweep(*arguments).endswith("it has no report")
    paths = list(tmp_path.glob("s/*/*"))
    assert len(paths) == 6
    for path in paths:
        path.write_bytes(path.read_bytes()[:-9])
        assert path.name in sweep(*arguments).partition(": ")[2]
    (tmp_path / "s/seed=0/run.json").unlink()
    assert sweep(*arguments).endswith("run.json is missing")
    sweep("report", "runs=s/seed=0")
    assert sweep(*arguments).startswith("Skipped")


def test_a_single_run_mends_its_own_files_and_a_sweep_spares_anothers(command, tmp_path):
    single = ["simulate", "report=false", "policy=srtf", "out=s/seed=0"]
    command(*single)
    (tmp_path / "s/seed=0/jobs.parquet").write_bytes(b"PAR1")
    assert command(*single)[0] == 0 and len(sj.load_results("s/seed=0").jobs) == 12
    assert "holds other results" in command(*SWEEP)[2]
    (tmp_path / "s/seed=0/run.json").write_text("{")
    assert "run.json: damaged" in command(*single)[2]


@pytest.mark.parametrize(
    "made",
    [
        "def make(x): return Held(x, numpy.full(99, x))",
        "def make(x): return sched_jax.Priority(lambda jobs: x * jobs.age)",
    ],
)
def test_digests_are_no_swept_keys(sweep, tmp_path, made):
    held = "class Held(sched_jax.Policy):\n    x: int\n    weights: object\n"
    held += "    def decide(s, m, seen, k): return m, sched_jax.Decision(seen.gpu_job)\n"
    (tmp_path / "maker.py").write_text(f"import numpy, sched_jax\n{held}{made}\n")
    sweep(*SWEEP, "policy._target_=maker.py:make", "policy.x=1,2")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert list(sj.load_runs("s"))[:5] == ["run", "policy", "policy.x", "seed", "replica"]


def test_a_read_key_names_its_runs_and_keys_added_since_name_none(sweep, trace_file, tmp_path):
    trace = trace_file([("a", 0, 1, 5), ("b", 1, 2, 5), ("c", 2, 4, 5)])
    sweep(*SWEEP, f"trace={trace}", "read.max_gpus=2,4")
    assert list(sj.load_runs("s"))[:4] == ["run", "policy", "read.max_gpus", "seed"]
    sweep(*SWEEP[:2], "seed=0,1", "report=false", "out=t")
    older = json.loads((tmp_path / "t/seed=0/run.json").read_text())
    for key in ("profiles_digest", "batching", "vary"):
        older["config"].pop(key, None)
    (tmp_path / "t/seed=0/run.json").write_text(json.dumps(older))
    assert list(sj.load_runs("t"))[:3] == ["run", "policy", "seed"]


def test_a_digest_is_the_same_in_another_process():
    value = "[{'a', 'b', 'c', 'd'}, lambda x: x in {'e', 'f', 'g'}, range(3)]"
    code = f"from sched_jax.backend.digests import value_digest; digest = value_digest({value})"
    other = subprocess.check_output([sys.executable, "-c", code + "; print(digest)"], text=True)
    exec(code, here := {})
    assert other.strip() == here["digest"]


def test_training_goes_on_only_with_the_same_inputs(tmp_path, monkeypatch):
    def config(speed):
        (tmp_path / "profiles").write_text(profiles(speed))
        scenario = sj.make_scenario(workload={"profiles": tmp_path / "profiles"})
        return provenance.describe(scenario, {}, {})

    def goes_on(speed):
        return resume.must_resume(tmp_path, config(speed))

    run = training.Run(types.SimpleNamespace(folder=tmp_path), config(0.01), resumes=False)
    run._save({}, {"w": np.ones(9)}, {})
    assert goes_on(0.01)
    with pytest.raises(sj.InputError, match="profiles file had other content"):
        goes_on(0.02)
    monkeypatch.setattr(resume, "versions", lambda: {"sched_jax_digest": "edited"})
    assert goes_on(0.01)
    with pytest.raises(sj.InputError, match="profiles file had other content"):
        goes_on(0.02)
    path = tmp_path / resume.RESUME_FILE
    path.write_bytes(path.read_bytes()[:-9])
    assert not goes_on(0.01)
    shutil.copy(STORED / "dars_v1/checkpoint.safetensors", tmp_path)
    with pytest.raises(sj.InputError, match="holds a run with other settings"):
        goes_on(0.01)
