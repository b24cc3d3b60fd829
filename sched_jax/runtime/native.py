"""Compiles a whole function, loops and all, into one CPU kernel.

XLA's CPU runtime dispatches each operation of a loop body on its own, which costs more than
the arithmetic of a simulation step. It has an attribute for calls that are emitted as a single
kernel instead. Some releases cannot emit scatters, sorts or products of two matrices there, so
functions that use anything outside a known list are compiled the ordinary way, with the same
results.
"""

import functools
import importlib
import itertools
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr_consts
from jax.stages import Compiled, Lowered

Tree = TypeVar("Tree")

_EMITTABLE = re.compile(
    "abs|add|and|bitcast_convert|broadcast_in_dim|case|ceil|clamp|compare|concatenate|constant|"
    "convert|cosine|count_leading_zeros|exp2|fma|log2|"
    "erf_inv|divide|dynamic_slice|dynamic_update_slice|exponential|exponential_minus_one|"
    "floor|gather|iota|is_finite|log|log_plus_one|logistic|maximum|minimum|multiply|negate|not|"
    "optimization_barrier|or|pad|power|reduce|reduce_window|remainder|reshape|reverse|"
    "round_nearest_afz|round_nearest_even|rsqrt|select|shift_left|shift_right_arithmetic|"
    "shift_right_logical|sign|sine|slice|sqrt|subtract|tanh|transpose|while|xor"
)
_VECTOR_TIMES_MATRIX = re.compile(
    r"stablehlo\.dot_general .* : \(tensor<\d+xf32>, tensor<\d+x\d+xf32>\) -> tensor<\d+xf32>"
)
# A kernel cannot call that library for large sums. Elsewhere JAX 0.10.2 can get them wrong through
# it: tests/methods/test_closed_loop.py has a case.
_WITHOUT_YNN: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": ""}
_OPTIONS: dict[str, Any] = {
    "xla_disable_hlo_passes": "tree_reduction_rewriter",  # whose partial results are scalar loops
    **_WITHOUT_YNN,
}
# Do not add xla_cpu_copy_insertion_use_region_analysis. It saves a twentieth of the time, but lets
# an inner loop read a value that the outer loop has already overwritten.
_OPTIMISATIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 1,  # compiles a fifth faster than 3, and runs as fast
    "xla_cpu_prefer_vector_width": 512,  # a seventh faster where the CPU has AVX-512
}
# XLA aborts the process on a kernel that it cannot emit, so newer releases must be tried first.
_TRIED_UP_TO = (0, 12)
_ATTRIBUTE = "xla_cpu_small_call"
_IS_WANTED = jax.make_user_context(False)


@dataclass(frozen=True)
class Program:
    """A lowered function. It gives a tuple, whose first entry is the function's result."""

    lowered: Lowered
    text: str
    reads: tuple[bool, ...]  # for each argument; the text leaves out those that are not read
    is_one_kernel: bool = False

    def compile(self) -> Compiled:
        if not self.is_one_kernel:
            return self.lowered.compile(guard())
        return self.lowered.compile(_known(_OPTIONS | (_OPTIMISATIONS if is_optimised() else {})))


def is_optimised() -> bool:
    return not jax.config.values.get("jax_disable_most_optimizations")


def guard() -> dict[str, Any]:
    """Gives the compiler's options under which large sums come out right."""
    return _known(_WITHOUT_YNN) if jax.default_backend() == "cpu" else {}


def _known(options: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the options that this release of XLA lacks."""
    if _accepts(tuple(options.items())):
        return options
    return dict(option for option in options.items() if _accepts((option,)))


@functools.cache
def _accepts(options: tuple[tuple[str, Any], ...]) -> bool:
    try:
        jax.jit(lambda: ()).lower().compile(dict(options))
    except jax.errors.JaxRuntimeError:
        return False
    return True


def fits_one_kernel(text: str) -> bool:
    """Says whether a lowered program has only operations that a kernel can hold."""
    operations = re.findall(r'= "?(?:stablehlo|chlo)\.(\w+)', _VECTOR_TIMES_MATRIX.sub("", text))
    return all(_EMITTABLE.fullmatch(operation) for operation in set(operations))


def _kernel_marker() -> Callable[..., Any] | None:
    """Gives JAX's kernel marker, or None. `SCHED_JAX_ONE_KERNEL` overrides the version test."""
    choice = os.environ.get("SCHED_JAX_ONE_KERNEL")
    if choice and choice != "1":
        return None
    if not choice and jax.__version_info__[:2] > _TRIED_UP_TO:
        tried = ".".join(map(str, _TRIED_UP_TO))
        _say_once(f"has been tried only up to JAX {tried}; SCHED_JAX_ONE_KERNEL=1 tries it anyway")
        return None
    try:
        marker = importlib.import_module("jax.experimental.xla_metadata").set_xla_metadata
    except (ImportError, AttributeError):
        _say_once("needs jax.experimental.xla_metadata, which this JAX lacks")
        return None
    return functools.partial(marker, inlineable="false", **{_ATTRIBUTE: "true"})


@functools.cache
def _say_once(reason: str) -> None:
    message = f"simulating is several times slower, because the fast path for CPUs {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def kernel(function: Callable[[], Tree]) -> Tree:
    """Gives `function()`, as one kernel inside a program that is lowered with `one_kernel`.

    Slicing a replica out of its chunk stays outside, where like slices are compiled only once.
    """
    if not _IS_WANTED.value or (marker := _kernel_marker()) is None:
        return function()
    with _IS_WANTED(False):
        closed, like = jax.make_jaxpr(function, return_shape=True)()
    # Dropping what is never read lets policies that differ only in it share a program.
    jaxpr, is_read = dce_jaxpr_consts(closed.jaxpr, [True] * len(closed.out_avals))[:2]
    inputs = list(itertools.compress(closed.consts, is_read))

    @jax.jit
    def using_every_argument(*arguments: Any) -> tuple[Any, jax.Array]:
        # JAX 0.10 cannot emit a kernel with a parameter that nothing reads.
        firsts = [jnp.ravel(leaf)[:1].astype(jnp.float32) for leaf in arguments]
        return jaxpr_as_fun(ClosedJaxpr(jaxpr, arguments))(), jnp.concatenate(firsts)

    results, _ = lax.optimization_barrier(marker(using_every_argument(*inputs)))
    return cast(Tree, jax.tree.unflatten(jax.tree.structure(like), results))


def lower(function: Callable[..., Any], arguments: tuple[Any, ...], *, one_kernel: bool) -> Program:
    """Traces the function anew. With `one_kernel`, its calls of `kernel` count if they fit."""
    with _IS_WANTED(one_kernel):
        traced = jax.jit(lambda *all_: (function(*all_),)).trace(*arguments)
        lowered, jaxpr = traced.lower(), traced.jaxpr.jaxpr
    text = lowered.as_text()
    reads = tuple(dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.outvars))[2])
    if _ATTRIBUTE not in text:
        return Program(lowered, text, reads)
    if fits_one_kernel(text):
        return Program(lowered, text, reads, is_one_kernel=True)
    return lower(function, arguments, one_kernel=False)
