"""That the benchmark runs and computes its ratios; no time is asserted."""

import os
import shlex
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import metadata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax

from sched_jax import InputError, Results
from sched_jax.backend.compiler import Compiler
from sched_jax.experiments.bench import (
    accelerator,
    agreement,
    counting,
    gpu_cost,
    interfaces,
    scale,
)
from sched_jax.experiments.bench.timing import Timing, cold_compilation


@pytest.mark.slow
def test_a_peer_is_timed_beside_a_case_of_one_s_own(command, trace_file, tmp_path):
    trace = trace_file([("a", 0, 4, 100), ("b", 1, 4, 10), ("c", 2, 1, 5)])
    peer = shlex.join([sys.executable, "-c", "open('ran', 'w')"])
    keys = [f"own.trace={trace}", "own.physics=ideal", "own.cluster.nodes=1", f"peer={peer}"]
    status, out, err = command("bench", *keys, "replicas=2")
    assert status == 0, err
    assert out.count("plain loop") == out.count(" peer ") == 2
    assert all(title in out for title in ("decisions/s", "peak GB", "with compiling"))
    assert (tmp_path / "ran").exists()


def test_scaling_is_worked_out_from_the_timings(command, tmp_path, monkeypatch):
    def made_up(run):
        """A replica costs jobs times nodes, and has a decision for each job."""
        jobs, nodes = run.scenario.workload.jobs, run.scenario.cluster.nodes
        results = type("Results", (), {"replicas": pd.DataFrame({"decisions": [jobs]})})
        return Timing(results, 0, jobs * nodes)

    monkeypatch.setattr(scale, "time_comparison", made_up)
    monkeypatch.setattr(scale, "_PAPER_NODES", 16)
    status, out, _ = command("bench", "parts=[scaling]", "out=b")
    assert status == 0 and out.count(" 10.0x") == 6 and (tmp_path / "b/scaling.png").exists()
    assert "exists" in command("bench", "parts=[scaling]", "out=b")[2]
    assert command("bench", "parts=[scaling]", "policies=[dars]", "out=d")[1].count(" 10.0x") == 1
    assert command("bench", "parts=[scaling]", "policies=[fifo]")[1].count(" 10.0x") == 6


def test_effects_are_timed_off_and_on(command, monkeypatch):
    def made_up(run):
        """An event costs as much again for each effect, and for quotas."""
        results = type("Results", (), {"replicas": pd.DataFrame({"decisions": [1]})})
        return Timing(results, 0, 1 + len(run.world.effects) + (run.world.quotas is not None))

    monkeypatch.setattr("sched_jax.experiments.bench.effects.time_comparison", made_up)
    assert command("bench", "parts=[effects]")[1].count(" 5.00x") == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("data=nowhere peer=true", "peer= needs data"),
        ("data=nowhere case=philly", "needs data=FOLDER with data/philly"),
        ("parts=[speed]", "unknown part"),
        ("parts=[agreement] policies=[]", "policies is empty"),
        ("parts=[accelerator] replicas=0", "replicas must be between"),
        ("own.polcy=srtf", "did you mean 'policy'"),
        ("own.policy=srtf peer=no-such-command", "cannot be run"),
        ("own.policy=srtf peer=false", "exited with 1"),
    ],
)
def test_bad_input(command, keys, message):
    status, _, err = command("bench", *keys.split())
    assert status == 1 and message in err and err.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize("interface", list(interfaces._INTERFACES))
def test_each_interface_runs_and_notes_its_second_call(interface, tmp_path):
    interfaces._run_twice(interface, "srtf", 16, 8, 4, tmp_path / "again")
    assert float((tmp_path / "again").read_text()) > 0


def test_the_second_call_is_not_part_of_a_cold_or_warm_start(command, monkeypatch):
    def made_up(words, variables):
        cache = Path(variables["XDG_CACHE_HOME"])
        seconds = 4 if cache.exists() else 10
        cache.mkdir(exist_ok=True)
        if "simulate" not in words:
            (cache.parent / "again").write_text("1")
        return seconds

    monkeypatch.setattr(interfaces, "time_command", made_up)
    rows = command("bench", "parts=[interfaces]", "policies=[srtf]")[1].splitlines()[-10:]
    assert [row.split()[5:] for row in rows] == ([["10.0", "4.0"]] + [["9.0", "3.0", "1"]] * 4) * 2


@pytest.mark.parametrize(("outcome", "cell"), [(1, "2.00x"), (2, "other results"), (None, "fails")])
def test_command_buffers_are_tried_on_a_gpu(monkeypatch, outcome, cell):
    def made_up(*_):
        assert os.environ["SCHED_JAX_COMMAND_BUFFERS"] == "1"
        if outcome is None:
            raise BrokenProcessPool
        return Timing(results_on("gpu", [outcome]), 0, 1)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(accelerator, "spawned", ThreadPoolExecutor)
    monkeypatch.setattr(accelerator, "_time", made_up)
    assert accelerator._with_buffers("srtf", 1, 1, Timing(results_on("gpu", [1]), 0, 2)) == cell


def test_a_cold_compilation_reuses_no_program(monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # which would slow the later tests
    compiled, original = [], jax.stages.Lowered.compile

    def noted(lowered, *options):
        compiled.append(jax.config.jax_enable_compilation_cache)
        return original(lowered, *options)

    Compiler().call(jnp.negative, np.ones(3, np.float32))
    monkeypatch.setattr(jax.stages.Lowered, "compile", noted)
    Compiler().call(jnp.negative, np.ones(3, np.float32))
    assert compiled == []
    with cold_compilation():
        Compiler().call(jnp.negative, np.ones(3, np.float32))
    assert compiled == [False]


def count_down(start):
    return lax.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, c[1] + c[0]), (start, 0))[1]


def test_loops_and_branches_are_counted():
    def replica(start, skips):
        def turn(total, _):
            return total + lax.cond(skips, lambda: start, lambda: count_down(start)), None

        return lax.scan(turn, 0, length=2)[0]

    def run(skips):
        runs.clear()
        sums = counted(jnp.array([1, 2, 6]), skips)
        jax.effects_barrier()
        return sums.tolist(), runs

    runs = Counter()
    counted = jax.jit(counting.counted(jax.vmap(replica, (0, None)), runs))
    # The sites are the scan, its two branches, and the loop, which waits for its slowest lane.
    assert run(skips=False) == ([2, 6, 42], {0: 2, 1: 2, 3: 12})
    assert run(skips=True) == ([2, 4, 12], {0: 2, 2: 2})


HLO = """
%rarely (a: f32[1000]) -> f32[1000] {
  %a = f32[1000]{0} parameter(0)
  ROOT %copied = f32[1000]{0} copy(%a)
}
%mostly (b: s32[10]) -> s32[10] {
  %b = s32[10]{0} parameter(0)
  ROOT %negated = s32[10]{0} negate(%b)
}
%body (c: pred[]) -> pred[] {
  %c = pred[] parameter(0)
  ROOT %chosen = pred[] conditional(%c), BRANCHES, metadata={op_name="site_0/while/site_1/cond"}
}
%goes_on (d: pred[]) -> pred[] {
  ROOT %d = pred[] parameter(0)
}
ENTRY %main (e: pred[]) -> pred[] {
  %e = pred[] parameter(0)
  ROOT %w = pred[] while(%e), condition=%goes_on, body=%body, metadata={op_name="f/site_0/while"}
}
"""


@pytest.mark.parametrize(
    "branches",
    [
        "true_computation=%rarely, false_computation=%mostly",
        "branch_computations={%mostly, %rarely}",
    ],
)
def test_each_branch_is_charged_for_the_times_that_it_ran(branches):
    cost = gpu_cost.Cost()
    gpu_cost.add_cost(cost, HLO.replace("BRANCHES", branches), {0: 10, 1: 9, 2: 1}, batch=1)
    assert cost == gpu_cost.Cost(kernels=10, waits=11 + 10, bytes=9 * 80 + 8000)


@pytest.mark.parametrize("version", [None, "0.0.1"])
def test_an_estimate_names_the_extra_that_it_needs(command, monkeypatch, version):
    def installed(package, real=metadata.version):
        if "cuda" in package and version is None:
            raise metadata.PackageNotFoundError
        return version if "cuda" in package else real(package)

    monkeypatch.setattr(metadata, "version", installed)
    monkeypatch.setattr(accelerator, "on_cpu", lambda: True)
    status, out, err = command("bench", "parts=[accelerator]")
    assert (status, out) == (1, "") and "sched-jax[estimate]" in err and err.count("\n") == 1


@pytest.mark.slow
def test_an_estimate_prices_the_whole_batch(monkeypatch):
    try:
        gpu_cost.check_installed()
    except InputError:
        pytest.skip("needs the extra `estimate`")
    monkeypatch.setattr(accelerator, "SAMPLE", 4)
    found = accelerator.estimate("srtf", jobs=16, replicas=16_384)
    assert 16 <= found.decisions / 16_384 <= found.events <= 32  # at arrivals and completions
    assert found.cost.kernels > found.cost.waits >= found.events
    assert found.cost.bytes / found.decisions > 1000


def test_an_accelerator_is_timed_on_the_vectorised_program(command, monkeypatch):
    def made_up(run):
        assert run.vectorised and run.replicas == 16_384
        jobs = run.scenario.workload.jobs
        results = type("Results", (), {"replicas": pd.DataFrame({"decisions": [2 * jobs]})})
        return Timing(results, 0, jobs**2 * 1e-9)

    monkeypatch.setattr(accelerator, "on_cpu", lambda: False)
    monkeypatch.setattr(accelerator, "time_comparison", made_up)
    status, out, _ = command("bench", "parts=[accelerator]", "policies=[srtf]")
    assert status == 0 and "Measured" in out and "estimate" not in out.lower()
    assert [row.split()[2:4] for row in out.splitlines()[-2:]] == [
        ["12.5", "1.00x"],
        ["1.25", "10.00x"],
    ]


def results_on(platform, factors):
    """Each replica has one job, whose JCT is 1,000 s times its factor."""
    rows = pd.DataFrame({"policy": "srtf", "replica": range(len(factors))})
    seconds = 1000 * np.array(factors, float)
    run = {"device": {"platform": platform, "kind": platform}}
    return Results(run, rows.assign(mean_jct=seconds), rows.assign(end_time=seconds))


@pytest.mark.parametrize(
    ("platform", "factors", "agrees"),
    [
        ("cpu", [1, 1, 1, 1], True),
        ("cpu", [1, 1, 1.001, 0.999], False),
        ("gpu", [1, 1, 1.02, 0.99], True),
        ("gpu", [1.005, 1.005, 1.005, 1.005], False),
        ("gpu", [1, 1, 1.5, 0.7], False),
        ("gpu", [1, 1, 1, np.nan], False),
    ],
)
def test_a_device_that_differs_fails_the_command(command, monkeypatch, platform, factors, agrees):
    made = {"serial": results_on("cpu", [1] * 4), "vmap": results_on(platform, factors)}
    monkeypatch.setattr(agreement, "on_cpu", lambda: True)
    monkeypatch.setattr(agreement, "_run", lambda policies, replicas, batching: made[batching])
    status, out, err = command("bench", "parts=[agreement]")
    assert (status, "agrees" in out, "DIFFERS" in err) == (int(not agrees), agrees, not agrees)


@pytest.mark.slow
def test_agreement_runs_the_cpu_in_a_process_of_its_own(monkeypatch):
    monkeypatch.setattr(agreement, "on_cpu", lambda: False)
    table, verdict = agreement.check_agreement(["srtf"], replicas=2)
    assert "2 of 2" in table and "agrees" in verdict
