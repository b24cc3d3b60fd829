"""A program is found again only by what it computes, and compiling leaves JAX as it was."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest

import sched_jax as sj
from sched_jax.backend import native
from sched_jax.backend.compiler import Compiler, reusing_traces
from sched_jax.backend.rows import greatest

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


def test_an_edited_number_in_a_rule_gives_fresh_results_from_the_same_program(
    trace_file, monkeypatch
):
    trace = trace_file([("long", 0, 4, 100), ("short", 0, 4, 10)])
    scenario = sj.make_scenario(trace=trace, cluster={"nodes": 1}, physics="ideal")

    def ends(sign):
        rule = sj.Priority(lambda seen: sign * seen.remaining / seen.num_slots)
        return sj.compare(scenario, {"it": rule}).jobs["end_time"].tolist()

    def lower(*arguments, lower=native.lower):
        program = lower(*arguments)
        texts.add(program.text)  # by which the disk cache finds a program
        return program

    texts = set()
    monkeypatch.setattr(native, "lower", lower)
    assert ends(2.0) == [110, 10]
    first = set(texts)
    assert ends(-3.0) == [100, 110]
    assert first and texts == first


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
        program = native.lower(lambda x: native.kernel(lambda: function(x)), (values,))
        return program.compile()(values)[0].tolist(), program.is_one_kernel

    return run


def test_what_is_one_kernel_and_what_is_compiled_the_ordinary_way(one_kernel):
    assert one_kernel(lambda x: (x * 2).max(), jnp.arange(2.0**20)) == (2**21 - 2, True)
    assert one_kernel(jnp.sort) == ([1, 2, 3], jax.__version_info__ >= (0, 12, 1))
    assert one_kernel(lambda x: jnp.fft.fft(x)[0].real) == (6, False)


@pytest.mark.parametrize(
    "function",
    [
        lambda m: (m @ m.T, m[0] @ m, m @ m[0], m[0] @ m[1]),
        lambda m: jnp.einsum("bij,kbj->bik", m.reshape(4, 64, 16), m.reshape(64, 4, 16)),
        lambda m: (m.sum(), m.max(axis=0), m[0].min(), (m > 0).all(), (m[0] > 7).any()),
        lambda m: (m.astype(int).min(), jnp.prod(jnp.sign(m + 0.5)), (m > 0).max(), m[:0].sum()),
        lambda m: (m.ravel() @ m.ravel(), m.cumsum(), (m * np.arange(64)).sum(axis=1)),
        lambda m: jax.lax.reduce_window(m, 0.0, jax.lax.add, (4, 4), (4, 4), "VALID"),
        lambda m: (jnp.argsort(m[0]), m[0].at[m[1].astype(int)].add(m[2]), jax.lax.top_k(m[0], 3)),
    ],
    ids=["products", "batched", "reductions", "kinds", "long", "pooling", "sorts"],
)
def test_a_kernel_needs_none_of_our_options_under_a_users_jit_and_vmap(function):
    matrices = np.random.default_rng(0).integers(-8, 8, (2, 3, 64, 64)).astype(np.float32)

    def in_kernel(matrix, empty):
        return native.kernel(lambda: function(matrix + empty.sum()))

    twice = jax.vmap(jax.vmap(in_kernel, (0, None)), (0, None))
    found, expected = jax.jit(twice)(matrices, np.zeros(0)), jax.vmap(jax.vmap(function))(matrices)
    jax.tree.map(np.testing.assert_array_equal, found, expected)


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

sys.modules["jax.experimental.xla_metadata"] = None
jax.jit(abs)(1)  # which makes JAX look for a cache before there is one
before = dict(jax.config.values), dict(os.environ)

import sched_jax as sj

public = [getattr(sj, name) for name in sj.__all__]
assert jax.config.values == before[0]
scenario = sj.make_scenario(physics="ideal", workload={"jobs": 4, "sizes": "lognormal"})
print(len(sj.compare(scenario, ["srtf"], replicas=2, batching="vmap").jobs))
assert all("cache" in key for key, value in jax.config.values.items() if value != before[0][key])
assert not [key for key in os.environ.keys() - before[1] if key.startswith(("JAX", "XLA"))]
"""


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["sched_jax", "mine", None])
def test_a_script_gets_the_disk_cache_and_no_other_setting_of_jax(tmp_path, folder):
    variables = {key: value for key, value in os.environ.items() if "_CACHE_" not in key}
    variables |= {
        "XDG_CACHE_HOME": str(tmp_path),
        "MPLCONFIGDIR": matplotlib.get_cachedir(),  # or its list of fonts would be here too
        "JAX_ENABLE_COMPILATION_CACHE": str(bool(folder)),
    }
    variables |= {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "mine")} if folder == "mine" else {}
    command = [sys.executable, "-c", AS_A_USER]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.stdout == "8\n" and done.returncode == 0, done.stderr
    assert {path.parent.name for path in tmp_path.glob("*/*")} == {folder} - {None}
