"""Evaluates a traced JAX function inside a Pallas kernel, with the few operations that Triton has.

Triton holds a value as a tile whose sides are powers of two, and cannot slice or index it. So
every value is padded, reductions mask the padding, and a slice becomes a masked sum. An input stays
in memory until it is used, so that reading one row of a large table costs only that row.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

Shape = tuple[int, ...]

MAX_TILE = 2**15  # entries; a larger tile would not stay in a GPU's registers

_ELEMENTWISE = {
    *("abs", "add", "and", "bitcast_convert_type", "ceil", "clamp", "convert_element_type", "cos"),
    *("div", "eq", "exp", "floor", "ge", "gt", "integer_pow", "is_finite", "le", "log", "log1p"),
    *("logistic", "lt", "max", "min", "mul", "ne", "neg", "not", "or", "rem", "select_n", "sign"),
    *("shift_right_arithmetic", "sin", "sqrt", "square", "stop_gradient", "sub", "tanh", "xor"),
}
_IGNORE_PADDING = {"cumsum", "transpose"}  # the padding comes last, before and after them


class Unsupported(Exception):
    """The function uses an operation, or a size, that does not fit a kernel."""


def padded(shape: Sequence[int]) -> Shape:
    tile = tuple(1 << (side - 1).bit_length() for side in shape)
    if 0 in shape or math.prod(tile) > MAX_TILE:
        raise Unsupported(f"a value of shape {tuple(shape)}")
    return tile


def _grid(shape: Sequence[int]) -> list[Array]:
    """The position of each entry of a tile, along each of its axes."""
    return [lax.broadcasted_iota(jnp.int32, padded(shape), axis) for axis in range(len(shape))]


def _inside(positions: Sequence[Array], shape: Shape) -> Array:
    within = ((at >= 0) & (at < side) for at, side in zip(positions, shape, strict=True))
    return functools.reduce(jnp.logical_and, within, jnp.array(True))


def _flat_index(positions: Sequence[Array], shape: Shape) -> Array:
    """Clips the positions, so that padding never reads outside an array."""
    index: Array = jnp.int32(0)
    for at, side in zip(positions, shape, strict=True):
        index = index * side + jnp.clip(at, 0, side - 1)
    return index


@dataclass(frozen=True)
class Stored:
    """An input of the kernel, which lies flat in memory."""

    ref: Any
    shape: Shape

    def read(self, positions: Sequence[Array]) -> Array:
        values: Array = self.ref[_flat_index(positions, self.shape)]
        return values


Value = Array | Stored


def loaded(value: Value) -> Array:
    return value.read(_grid(value.shape)) if isinstance(value, Stored) else value


def _masked_sum(mask: Array, tile: Array, axis: int) -> Array:
    padded(jnp.broadcast_shapes(mask.shape, tile.shape))
    numbers = tile.astype(jnp.int32) if tile.dtype == bool else tile
    return jnp.where(mask, numbers, 0).sum(axis).astype(tile.dtype)


def _take(tile: Array, axis: int, indices: Array) -> Array:
    """Replaces one axis by the axes of `indices`."""
    new_axes = range(axis + 1, axis + 1 + indices.ndim)
    spread = jnp.expand_dims(tile, tuple(new_axes))
    shape = padded((*tile.shape[: axis + 1], *indices.shape, *tile.shape[axis + 1 :]))
    wanted = lax.broadcast_in_dim(indices.astype(jnp.int32), shape, tuple(new_axes))
    return _masked_sum(lax.broadcasted_iota(jnp.int32, shape, axis) == wanted, spread, axis)


def _window(value: Value, shape: Shape, starts: Sequence[Any], sizes: Shape) -> Array:
    """Takes `sizes` entries from `starts` on. Those outside `shape` mean nothing."""
    if isinstance(value, Stored):
        return value.read([at + start for at, start in zip(_grid(sizes), starts, strict=True)])
    for axis, (side, start, size) in enumerate(zip(shape, starts, sizes, strict=True)):
        if side not in (1, size):
            value = _take(value, axis, start + _grid([size])[0])
    return jnp.broadcast_to(value, padded(sizes))


def _embed(base: Array, shape: Shape, piece: Value, sizes: Shape, starts: Sequence[Any]) -> Array:
    positions = [at - start for at, start in zip(_grid(shape), starts, strict=True)]
    moved = _window(piece, sizes, [-start for start in starts], shape)
    return jnp.where(_inside(positions, sizes), moved, base)


def _reshape(value: Value, shape: Shape, new: Shape) -> Value:
    if isinstance(value, Stored):
        return replace(value, shape=new)
    before, after = ([side for side in sides if side > 1] for sides in (shape, new))
    if not before:  # Triton has no reshape between scalars and tiles
        only = _masked_sum(jnp.ones(value.size, bool), value.ravel(), 0) if shape else value
        return jnp.broadcast_to(only, new)
    if before == after or all(padded(sides[1:]) == tuple(sides[1:]) for sides in (before, after)):
        return value.reshape(padded(new))
    own = jnp.where(_inside(_grid(shape), shape), _flat_index(_grid(shape), shape), -1).ravel()
    wanted = _flat_index(_grid(new), new).ravel()
    return _masked_sum(wanted[:, None] == own, value.ravel(), 1).reshape(padded(new))


def _shapes(eqn: JaxprEqn) -> tuple[Any, ...]:
    """The shape of the first result, and then those of the operands."""
    return tuple(var.aval.shape for var in (eqn.outvars[0], *eqn.invars))  # type: ignore[attr-defined]


def _clipped(starts: Sequence[Value], shape: Shape, sizes: Shape) -> list[Any]:
    return [
        jnp.clip(loaded(start), 0, side - size).astype(jnp.int32) if size < side else 0
        for start, side, size in zip(starts, shape, sizes, strict=True)
    ]


def _dynamic_slice(eqn: JaxprEqn, value: Value, *starts: Value) -> Array:
    sizes, shape, *_ = _shapes(eqn)
    return _window(value, shape, _clipped(starts, shape, sizes), sizes)


def _dynamic_update_slice(eqn: JaxprEqn, base: Value, piece: Value, *starts: Value) -> Array:
    _, shape, sizes, *_ = _shapes(eqn)
    return _embed(loaded(base), shape, piece, sizes, _clipped(starts, shape, sizes))


def _slice(eqn: JaxprEqn, value: Value) -> Array:
    if any(stride != 1 for stride in eqn.params["strides"] or ()):
        raise Unsupported("a slice with a stride")
    sizes, shape = _shapes(eqn)
    return _window(value, shape, eqn.params["start_indices"], sizes)


def _concatenate(eqn: JaxprEqn, *pieces: Value) -> Array:
    shape, *parts = _shapes(eqn)
    axis = eqn.params["dimension" if "dimension" in eqn.params else "axis"]
    joined, starts = jnp.zeros(padded(shape), eqn.outvars[0].aval.dtype), [0] * len(shape)  # type: ignore[attr-defined]
    for piece, sizes in zip(pieces, parts, strict=True):
        if len(sizes) < len(shape):  # as in `stack`
            piece = _reshape(piece, sizes, sizes := (*sizes[:axis], 1, *sizes[axis:]))
        joined = _embed(joined, shape, piece, sizes, starts)
        starts[axis] += sizes[axis]
    return joined


def _unstack(eqn: JaxprEqn, value: Value) -> list[Array]:
    tile, axis = loaded(value), eqn.params["axis"]
    return [_take(tile, axis, jnp.int32(index)) for index in range(len(eqn.outvars))]


def _gather(eqn: JaxprEqn, value: Value, indices: Value) -> Array:
    """Supports only `jnp.take` of single entries, with indices clipped."""
    result, shape, given = _shapes(eqn)
    is_clipped = eqn.params["mode"] == lax.GatherScatterMode.CLIP
    if not (is_clipped and len(shape) == 1 and given == (*result, 1)):
        raise Unsupported("a gather of rows")
    at = jnp.clip(loaded(_reshape(indices, given, result)).astype(jnp.int32), 0, shape[0] - 1)
    return value.read([at]) if isinstance(value, Stored) else _take(value, 0, at)


def _reduce(eqn: JaxprEqn, value: Value) -> Array:
    tile, name, shape = loaded(value), eqn.primitive.name, _shapes(eqn)[1]
    numbers = tile.astype(jnp.int32) if tile.dtype == bool else tile
    is_float = jnp.issubdtype(numbers.dtype, jnp.floating)
    limits = None if is_float else np.iinfo(numbers.dtype)
    lowest, highest = (-np.inf, np.inf) if limits is None else (limits.min, limits.max)
    if name in ("reduce_or", "reduce_and") and tile.dtype != bool:
        raise Unsupported("a bitwise reduction")
    reductions: dict[str, tuple[Callable[..., Array], float]] = {
        "reduce_sum": (jnp.sum, 0),
        "reduce_max": (jnp.max, lowest),
        "reduce_min": (jnp.min, highest),
        "reduce_or": (jnp.max, 0),
        "reduce_and": (jnp.min, 1),
    }
    reduce, neutral = reductions[name]
    if shape != tile.shape:
        numbers = jnp.where(_inside(_grid(shape), shape), numbers, np.array(neutral, numbers.dtype))
    return reduce(numbers, eqn.params["axes"]).astype(tile.dtype)


def _dot(eqn: JaxprEqn, vector: Value, matrix: Value) -> Array:
    _, along, shape = _shapes(eqn)
    if (len(along), len(shape), eqn.params["dimension_numbers"][0]) != (1, 2, ((0,), (0,))):
        raise Unsupported("a product other than a vector times a matrix")
    return _masked_sum(_grid(shape)[0] < shape[0], loaded(vector)[:, None] * loaded(matrix), 0)


def _round(eqn: JaxprEqn, value: Value) -> Array:
    if eqn.params["rounding_method"] != lax.RoundingMethod.TO_NEAREST_EVEN:
        raise Unsupported("rounding away from zero")
    tile = loaded(value)
    below = jnp.floor(tile)
    is_odd = jnp.floor(below / 2) * 2 != below
    return jnp.where((tile - below > 0.5) | ((tile - below == 0.5) & is_odd), below + 1, below)


def _while(eqn: JaxprEqn, *values: Value) -> list[Array]:
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]
    return lax.while_loop(
        lambda carry: evaluate(eqn.params["cond_jaxpr"], *values[:first], *carry)[0],
        lambda carry: evaluate(eqn.params["body_jaxpr"], *values[first:second], *carry),
        [loaded(value) for value in values[second:]],
    )


def _cond(eqn: JaxprEqn, index: Value, *values: Value) -> list[Array]:
    branches = [functools.partial(evaluate, branch, *values) for branch in eqn.params["branches"]]
    return list(lax.switch(loaded(index), branches))


def _relabel(eqn: JaxprEqn, value: Value) -> Value:
    if eqn.params.get("dimensions") is not None and eqn.primitive.name == "reshape":
        raise Unsupported("a reshape that transposes")
    return _reshape(value, _shapes(eqn)[1], _shapes(eqn)[0])


_RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": lambda eqn, value: lax.broadcast_in_dim(
        loaded(value), padded(_shapes(eqn)[0]), eqn.params["broadcast_dimensions"]
    ),
    "iota": lambda eqn: _grid(_shapes(eqn)[0])[eqn.params["dimension"]].astype(eqn.params["dtype"]),
    "jit": lambda eqn, *values: _evaluate(eqn.params["jaxpr"], values),
    "custom_jvp_call": lambda eqn, *values: _evaluate(eqn.params["call_jaxpr"], values),
    "while": _while,
    "cond": _cond,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "slice": _slice,
    "gather": _gather,
    "unstack": _unstack,
    "dot_general": _dot,
    "round": _round,
    **dict.fromkeys(("concatenate", "stack"), _concatenate),
    **dict.fromkeys(("reshape", "squeeze"), _relabel),
    **{f"reduce_{how}": _reduce for how in ("sum", "max", "min", "or", "and")},
}


def _apply(eqn: JaxprEqn, values: Sequence[Value]) -> Any:
    name = eqn.primitive.name
    if name in _RULES:
        return _RULES[name](eqn, *values)
    if name not in _ELEMENTWISE | _IGNORE_PADDING or eqn.params.get("reverse"):
        raise Unsupported(name)
    return eqn.primitive.bind(*map(loaded, values), **eqn.params)


def _evaluate(closed: ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
    if closed.consts:
        raise Unsupported("a table inside a jitted function")
    known = dict(zip(closed.jaxpr.invars, arguments, strict=True))

    def read(var: Any) -> Value:
        aval = var.aval
        return jnp.asarray(var.val, aval.dtype) if isinstance(var, Literal) else known[var]

    for eqn in closed.jaxpr.eqns:
        results = _apply(eqn, [read(var) for var in eqn.invars])
        results = results if eqn.primitive.multiple_results else [results]
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in closed.jaxpr.outvars]


def evaluate(closed: ClosedJaxpr, *arguments: Value) -> list[Array]:
    """Gives the results of a traced function as padded tiles, or raises `Unsupported`."""
    results = [loaded(value) for value in _evaluate(closed, arguments)]
    # Triton cannot return a bare constant from a loop or a branch, so scalars go through a select.
    return [tile if tile.ndim else lax.select(True, tile, tile) for tile in results]
