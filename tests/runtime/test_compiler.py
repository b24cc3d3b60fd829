"""A program is found again only by what it computes, and compiling leaves JAX as it was."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sched_jax as sj
from sched_jax.ops.rows import greatest
from sched_jax.runtime import native
from sched_jax.runtime.compiler import Compiler, reusing_traces

pytestmark = [
    pytest.mark.fresh_traces,
    pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning"),
]
VALUES = np.float32([1, 3, 2])
SIGN = 1


def by_sign(seen):
    return SIGN * seen.remaining


def test_a_changed_global_and_a_patched_class_give_fresh_numbers(trace_file, monkeypatch):
    trace = trace_file([("long", 0, 4, 100), ("short", 0, 4, 10)])
    scenario = sj.make_scenario(trace=trace, cluster={"nodes": 1}, physics="ideal")

    def ends():
        return sj.compare(scenario, {"it": sj.Priority(by_sign)}).jobs["end_time"].tolist()

    def backwards(self, memory, seen, key, decide=sj.Priority.decide):
        return decide(self, memory, seen.replace(remaining=-seen.remaining), key)

    assert ends() == [110, 10]
    monkeypatch.setitem(globals(), "SIGN", -1)
    assert ends() == [100, 110]
    monkeypatch.setattr(sj.Priority, "decide", backwards)
    assert ends() == [110, 10]


def test_each_run_traces_anew_but_compiles_only_what_is_new(monkeypatch):
    traces, compilations, compile_ = [], [], native.Program.compile
    monkeypatch.setattr(Compiler, "_by_content", {})
    monkeypatch.setattr(native.Program, "compile", lambda p: compilations.append(p) or compile_(p))

    def scaled(values):
        traces.append(values)
        return (values * table).sum()

    def twice():
        return [Compiler().call(scaled, VALUES) for _ in range(2)]

    table = np.float32([1, 0, 0])
    assert (twice(), len(traces), len(compilations)) == ([1, 1], 2, 1)
    table[1] = 1
    with reusing_traces():
        assert (twice(), len(traces), len(compilations)) == ([4, 4], 3, 2)


def test_programs_that_differ_only_in_a_callback_are_kept_apart():
    def calling(callback):
        return Compiler().call(lambda x: jax.pure_callback(callback, x, x), VALUES).tolist()

    assert (calling(np.negative), calling(np.square)) == ([-1, -3, -2], [1, 9, 4])


def test_programs_that_differ_only_in_the_argument_that_they_read_are_kept_apart():
    both = (np.float32(1), np.float32(5))
    assert [Compiler().call(f, *both) for f in (lambda a, b: 2 * a, lambda a, b: 2 * b)] == [2, 10]


def test_programs_that_differ_only_in_a_large_constant_are_kept_apart():
    def largest(table):
        return Compiler().call(lambda x: (x * table).max(), np.float32(2))

    assert [largest(np.arange(5000, dtype=np.float32) + n) for n in (1, 2)] == [10000, 10002]


@pytest.fixture
def one_kernel(monkeypatch):
    """Compiles a function as one kernel if it can be, and says whether it was."""
    if jax.default_backend() != "cpu" or jax.__version_info__[:2] > native._TRIED_UP_TO:
        pytest.skip("loops are single kernels only on a CPU, with a JAX that was tried")
    monkeypatch.delenv("SCHED_JAX_ONE_KERNEL", raising=False)
    native._say_once.cache_clear()

    def run(function, values=VALUES):
        program = native.lower(
            lambda values: native.kernel(lambda: function(values)), (values,), one_kernel=True
        )
        return program.compile()(values)[0].tolist(), program.is_one_kernel

    return run


def test_a_large_reduction_is_one_kernel_and_a_sort_is_compiled_the_ordinary_way(one_kernel):
    assert one_kernel(lambda x: (x * 2).max(), jnp.arange(2.0**20)) == (2**21 - 2, True)
    assert one_kernel(jnp.sort) == ([1, 2, 3], False)


def test_a_jax_that_was_not_tried_gets_one_warning_and_the_ordinary_way(one_kernel, monkeypatch):
    monkeypatch.setattr(native, "_TRIED_UP_TO", (0, 1))
    with pytest.warns(RuntimeWarning, match=r"slower.*tried only up to JAX 0\.1;") as said:
        assert one_kernel(greatest) == one_kernel(greatest) == (3, False)
    assert len(said) == 1
    monkeypatch.setenv("SCHED_JAX_ONE_KERNEL", "1")
    assert one_kernel(greatest) == (3, True)


def test_a_missing_experimental_module_costs_only_speed(one_kernel, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.xla_metadata", None)
    with pytest.warns(RuntimeWarning, match="xla_metadata, which this JAX lacks"):
        assert one_kernel(greatest) == (3, False)


AS_A_USER = """
import os, sys
import jax

for name in ("xla_metadata", "compilation_cache", "serialize_executable"):
    sys.modules[f"jax.experimental.{name}"] = None
before = dict(jax.config.values), dict(os.environ)

import sched_jax as sj

public = [getattr(sj, name) for name in sj.__all__]
scenario = sj.make_scenario(physics="ideal", workload={"jobs": 4, "sizes": "lognormal"})
print(len(sj.compare(scenario, ["srtf"], replicas=2, batching="vmap").jobs))
assert jax.config.values == before[0]
assert not [key for key in os.environ.keys() - before[1] if key.startswith(("JAX", "XLA"))]
"""


@pytest.mark.slow
def test_the_library_changes_no_setting_of_jax_and_needs_no_experimental_module(tmp_path):
    variables = {key: value for key, value in os.environ.items() if "_CACHE_" not in key}
    variables |= {"XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-c", AS_A_USER]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.stdout == "8\n" and done.returncode == 0, done.stderr
    assert not list(tmp_path.glob("sched_jax"))
