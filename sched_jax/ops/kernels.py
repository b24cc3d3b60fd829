"""Runs a small loop of each replica as one Pallas kernel on an NVIDIA GPU.

As ordinary XLA, every turn of a loop launches several kernels, makes the host wait, and is repeated
until the batch's slowest replica is done. In a kernel, each replica takes its own turns in
registers. The loop is written once, in plain JAX; `tiles` carries it into the kernel. Other
devices, and loops that do not fit, run that same code as it is.
"""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jaxtyping import Int

from ..errors import check_choice
from . import tiles
from .lanes import is_serial

Tree = TypeVar("Tree")

# Triton refuses a kernel only when the whole program is compiled, so each release is tried first.
_TRIED_UP_TO = (0, 10)
_ENTRIES_A_WARP = 512  # of a kernel's largest tile
_MOST_WARPS = 8
_INSIDE = jax.make_user_context(False)


def setting() -> str:
    """Gives `SCHED_JAX_PALLAS`: 0, 1, or `interpret`, which runs the kernels on any device."""
    choice = os.environ.get("SCHED_JAX_PALLAS") or _default()
    check_choice("SCHED_JAX_PALLAS", choice, ("0", "1", "interpret"))
    return choice


@functools.cache
def _default() -> str:
    has_cuda = any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))
    return "1" if has_cuda and jax.__version_info__[:2] <= _TRIED_UP_TO else "0"


def _is_wanted() -> bool:
    return not (is_serial() or _INSIDE.value or setting() == "0")


def fused(function: Callable[[], Tree]) -> Tree:
    """Gives `function()`, computed in one kernel where it can be."""
    if not _is_wanted():
        return function()
    traced, inputs, structure = _trace(function)

    def kernel(stored: Sequence[tiles.Stored], outputs: Sequence[Any]) -> None:
        for output, tile in zip(outputs, tiles.evaluate(traced, *stored), strict=True):
            output[...] = tile if tile.ndim else tile[None]

    shapes = [aval.shape for aval in traced.out_avals]
    results = _launch(kernel, traced, inputs, shapes, jaxpr_as_fun(traced))
    return cast(Tree, jax.tree.unflatten(structure, results))


def fused_rows(
    row_fn: Callable[[Int[Array, ""]], Tree],
    count: Int[Array, ""],
    size: int,
    plain: Callable[[], Tree],
) -> Tree:
    """Stacks `row_fn(i)` for i below `count`, and zeros up to `size`, as `plain()` does."""
    if not _is_wanted():
        return plain()
    traced, inputs, structure = _trace(row_fn, jnp.int32(0))

    def kernel(stored: Sequence[tiles.Stored], outputs: Sequence[Any]) -> None:
        def compute(index: Array, _: None) -> None:
            rows = tiles.evaluate(traced, *stored[1:], index)
            for output, row in zip(outputs, rows, strict=True):
                output[index] = row

        def clear(index: Array, _: None) -> None:
            for output in outputs:
                output[index] = jnp.zeros(output.shape[1:], output.dtype)

        filled = jnp.clip(tiles.loaded(stored[0]), 0, size)
        lax.fori_loop(0, filled, compute, None)
        lax.fori_loop(filled, size, clear, None)

    shapes = [(size, *aval.shape) for aval in traced.out_avals]
    inputs = [jnp.asarray(count, jnp.int32), *inputs]
    results = _launch(kernel, traced, inputs, shapes, lambda *_: jax.tree.leaves(plain()))
    return cast(Tree, jax.tree.unflatten(structure, results))


def _trace(function: Callable[..., Any], *arguments: Any) -> tuple[ClosedJaxpr, list[Array], Any]:
    """Traces a function, and makes the arrays that it closes over its first arguments."""
    with _INSIDE(True):
        closed, like = jax.make_jaxpr(function, return_shape=True)(*arguments)
    jaxpr = closed.jaxpr
    opened = jaxpr.replace(
        constvars=[],
        invars=[*jaxpr.constvars, *jaxpr.invars],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )
    return ClosedJaxpr(opened, ()), list(map(jnp.asarray, closed.consts)), jax.tree.structure(like)


def _launch(
    kernel: Callable[[Sequence[tiles.Stored], Sequence[Any]], None],
    traced: ClosedJaxpr,
    inputs: Sequence[Array],
    shapes: Sequence[tiles.Shape],
    plain: Callable[..., list[Array]],
) -> list[Array]:
    def replica_kernel(*refs: Any) -> None:
        stored = [tiles.Stored(ref, array.shape) for ref, array in zip(refs, inputs, strict=False)]
        kernel(stored, refs[len(inputs) :])

    def on_gpu(*arrays: Array) -> list[Array]:
        pallas = importlib.import_module("jax.experimental.pallas")
        triton = importlib.import_module("jax.experimental.pallas.triton")
        results = pallas.pallas_call(
            replica_kernel,
            [
                jax.ShapeDtypeStruct(tiles.padded(shape) or (1,), aval.dtype)
                for shape, aval in zip(shapes, traced.out_avals, strict=True)
            ],
            compiler_params=triton.CompilerParams(num_warps=_warps(traced), num_stages=1),
            interpret=setting() == "interpret",
        )(*(array.ravel() for array in arrays))
        return [
            tile[tuple(map(slice, shape)) or 0] for tile, shape in zip(results, shapes, strict=True)
        ]

    def elsewhere(*arrays: Array) -> list[Array]:
        with _INSIDE(True):
            return plain(*arrays)

    try:
        if setting() == "interpret":
            return on_gpu(*inputs)
        return list(lax.platform_dependent(*inputs, cuda=on_gpu, default=elsewhere))
    except (ImportError, tiles.Unsupported):
        return elsewhere(*inputs)


def _warps(traced: ClosedJaxpr) -> int:
    """Chooses a kernel's warps: one for a loop of small steps, more for a network's matrices."""
    products = [eqn for eqn in traced.eqns if eqn.primitive.name == "dot_general"]
    largest = max((eqn.invars[1].aval.size for eqn in products), default=1)
    return min(1 << (largest // _ENTRIES_A_WARP // 2).bit_length(), _MOST_WARPS)
