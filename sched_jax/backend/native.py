"""Compiles a whole function, loops and all, into one CPU kernel.

XLA's CPU runtime dispatches each operation of a loop body on its own, which costs more than
the arithmetic of a simulation step. It has an attribute for calls that are emitted as a single
kernel instead. A function with an operation that cannot be emitted there is compiled the ordinary
way, with the same results.
"""

import functools
import importlib
import itertools
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.interpreters.partial_eval import dce_jaxpr_consts
from jax.stages import Compiled, Lowered

from . import emittable, products
from .lanes import is_serial, serial

Tree = TypeVar("Tree")

# JAX 0.10.2 can get large sums wrong through that library: tests/methods/test_ensemble.py has a
# case.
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
# With these, a GPU runs whole loops and branches without the host. XLA leaves them off by default.
BUFFERS = "SCHED_JAX_COMMAND_BUFFERS"
_WITH_BUFFERS: dict[str, Any] = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE"
}
# XLA aborts the process on a kernel that it cannot emit, so newer releases must be tried first.
_TRIED_UP_TO = (0, 12)
_ATTRIBUTE = "xla_cpu_small_call"
_HAS_OPTIONS = jax.make_user_context(False)  # whether `Program` will compile what is traced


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
    """Gives the compiler's options for any program of ours on this device."""
    if jax.default_backend() == "gpu" and os.environ.get(BUFFERS) == "1":
        return _WITH_BUFFERS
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
    """Gives `function()`, traced for a CPU core and as one kernel where it can be.

    Under `vmap`, the replicas take turns in it. Slicing a replica out of its batch stays outside,
    where like slices are compiled only once.
    """
    if is_serial():
        return function()
    has_options = _HAS_OPTIONS.value
    with serial(), _HAS_OPTIONS(False):
        if jax.config.values["jax_disable_jit"]:
            return function()
        closed, like = jax.make_jaxpr(function, return_shape=True)()
    # Dropping what is never read lets policies that differ only in it share a program.
    jaxpr, is_read = dce_jaxpr_consts(closed.jaxpr, [True] * len(closed.out_avals))[:2]
    jaxpr, inputs = emittable.expanded(jaxpr), list(itertools.compress(closed.consts, is_read))
    # XLA would drop the reading of an empty array.
    passed = [leaf for leaf in inputs if jnp.size(leaf)]
    is_on_cpu = jax.default_backend() == "cpu"
    marker = _kernel_marker() if is_on_cpu and not emittable.obstacles(jaxpr) else None
    if marker is not None:
        jaxpr = emittable.rewritten(jaxpr, has_options=has_options)
        jaxpr = products.in_blocks(jaxpr, unshared=emittable.LARGEST_PRODUCT)
    else:
        jaxpr = products.in_blocks(jaxpr)

    @jax.jit
    def using_every_argument(*arguments: Any) -> tuple[Any, Any]:
        # JAX 0.10 cannot emit a kernel with a parameter that nothing reads.
        firsts = [jnp.ravel(_numbers(leaf))[:1].astype(jnp.float32) for leaf in arguments]
        given = iter(arguments)
        values = [
            next(given) if jnp.size(leaf) else jnp.zeros(leaf.shape, leaf.dtype) for leaf in inputs
        ]
        return jax.core.eval_jaxpr(jaxpr, values), jnp.concatenate([jnp.zeros(1), *firsts])

    def call(*arguments: Any) -> Any:
        if marker is None:
            return using_every_argument(*arguments)[0]
        # The barriers keep XLA from moving constants in, and from dropping what nothing reads.
        results = using_every_argument(*lax.optimization_barrier(arguments))
        return lax.optimization_barrier(marker(results))[0]

    results = sequential_vmap(call)(*passed)
    return cast(Tree, jax.tree.unflatten(jax.tree.structure(like), results))


def _numbers(array: Any) -> Any:
    is_key = jnp.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


def lower(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Program:
    """Traces the function anew."""
    with _HAS_OPTIONS(True):
        traced = jax.jit(lambda *all_: (function(*all_),)).trace(*arguments)
    lowered, jaxpr = traced.lower(), traced.jaxpr.jaxpr
    text = lowered.as_text()
    reads = tuple(dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.outvars))[2])
    return Program(lowered, text, reads, is_one_kernel=_ATTRIBUTE in text)
