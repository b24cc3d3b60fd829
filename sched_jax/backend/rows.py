"""Reading and writing one row of a pytree of arrays.

These lower to dynamic slices, which `native` can compile into one kernel; `x.at[i].set`
lowers to a scatter, which it cannot.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Integer, UInt32

from .lanes import Flag, is_serial, select, while_any

Tree = TypeVar("Tree")
_MAGNITUDE = 2**31 - 1
# One short of the extremes, which LLVM would fold into a masked maximum that it cannot vectorise.
_LOWEST, _HIGHEST = -(2**31) + 1, 2**31 - 2  # the second is NaN as a float
_BLOCK = 32
_MASKED_ENTRIES = 128  # up to so many, rewriting an array costs a GPU less than a scatter does


def _unsigned(index: Integer[Array, "*shape"]) -> Array:
    """Spares the checks for negative indices; one out of range reads or writes the last row."""
    return lax.convert_element_type(index, jnp.uint32)


def get_row(tree: Tree, index: Integer[Array, ""]) -> Tree:
    def get(array: Array) -> Array:
        return cast(Array, lax.dynamic_index_in_dim(array, _unsigned(index), 0, keepdims=False))

    return cast(Tree, jax.tree.map(get, tree))


def set_row(tree: Tree, index: Integer[Array, ""], row: object, *, where: Flag = True) -> Tree:
    """Replaces one row of every array. `where` is the flag that `while_any` gives its body."""

    def put(array: Array, value: Array) -> Array:
        value = jnp.asarray(value, array.dtype)
        if where is True:
            return cast(Array, lax.dynamic_update_index_in_dim(array, value, _unsigned(index), 0))
        at = jnp.where(where, index, len(array))
        if array.size > _MASKED_ENTRIES:
            return array.at[at].set(value, mode="drop", wrap_negative_indices=False)
        return jnp.where(lax.broadcasted_iota(jnp.int32, array.shape, 0) == at, value, array)

    return cast(Tree, jax.tree.map(put, tree, row))


def gather(tree: Tree, indices: Integer[Array, "*shape"]) -> Tree:
    """Gives `array[indices]` of every array. An index out of range reads the nearest row."""
    return cast(Tree, jax.tree.map(lambda array: jnp.take(array, indices, 0, mode="clip"), tree))


def gather_first(tree: Tree, indices: Int[Array, " n"], count: Int[Array, ""]) -> Tree:
    """Gathers at least the first `count` indices, so that a CPU can skip the others."""
    size = min(_BLOCK, len(indices))

    def fill(block: Array, rows: Tree) -> Tree:
        start = _unsigned(block * size)
        found = gather(tree, _unsigned(lax.dynamic_slice_in_dim(indices, start, size)))
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return cast(Tree, jax.tree.map(put, rows, found))

    empty = jax.tree.map(lambda array: jnp.zeros(indices.shape, array.dtype), tree)
    return cast(Tree, lax.fori_loop(0, -(-count // size), fill, empty))


def listed(mask: Bool[Array, " n"]) -> tuple[UInt32[Array, " n"], Int[Array, ""]]:
    """Gives the true indices of `mask` and their count, by a loop that suits a CPU core."""
    steps = mask.astype(jnp.uint32)

    def keep(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        count, kept = carry
        return count + get_row(steps, index), set_row(kept, count, index)

    end = jnp.where(mask, jnp.arange(1, len(mask) + 1), 0).max()
    count, kept = lax.fori_loop(first_true(mask), end, keep, (jnp.uint32(0), jnp.zeros_like(steps)))
    return kept, count.astype(jnp.int32)


def first_true(mask: Bool[Array, " n"]) -> Int[Array, ""]:
    """Finds the first true index of `mask`, or its length. On a CPU it outruns `argmax`."""
    return jnp.min(jnp.where(mask, jnp.arange(len(mask), dtype=jnp.int32), len(mask)))


def greatest(values: Float[Array, "*shape"]) -> Float[Array, ""]:
    """Gives `values.max()` by comparing integers, since a CPU cannot vectorise the NaN checks."""

    def in_order(bits: Array) -> Array:
        return bits ^ ((bits >> 31) & _MAGNITUDE)

    bits = in_order(lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32))
    bits = jnp.where(jnp.isnan(values), _HIGHEST, bits).max()
    return lax.bitcast_convert_type(in_order(bits), jnp.float32)


def least(values: Float[Array, "*shape"]) -> Float[Array, ""]:
    return -greatest(-values)


def narrow(mask: Bool[Array, " n"], *scores: Array) -> Bool[Array, " n"]:
    """Keeps the entries of `mask` with the highest score; later scores break ties."""
    for score in scores:
        if jnp.issubdtype(score.dtype, jnp.floating):
            mask &= score == greatest(jnp.where(mask, score, -jnp.inf))
        else:
            mask &= score == jnp.max(jnp.where(mask, score.astype(jnp.int32), _LOWEST))
    return mask


def first_best(mask: Bool[Array, " n"], *scores: Array) -> Int[Array, ""]:
    """Finds the first entry that `narrow` keeps, or the length of `mask`. No score may be NaN."""
    if is_serial():
        return first_true(narrow(mask, *scores))

    def better(one: tuple[Array, ...], other: tuple[Array, ...]) -> tuple[Array, ...]:
        return select(is_ahead(one, other), one, other)

    # One reduction, where `narrow` would launch a kernel for each score.
    keys = (mask, *scores, -jnp.arange(len(mask), dtype=jnp.int32))
    worst = (False, *(jnp.zeros((), key.dtype) for key in keys[1:]))
    found, *_, index = lax.reduce(keys, worst, better, (0,))
    return jnp.where(found, -index, len(mask))


def highest(*tables: Float[Array, "*rows n"]) -> list[tuple[Array, Int[Array, "*rows"]]]:
    """Gives each row's highest positive value and its first column, or else 0 and -1. None is NaN.

    One kernel does this for all the tables, so that it reads what they share only once.
    """

    def higher(one: list[Any], other: list[Any]) -> list[Any]:
        pairs = zip(one, other, strict=True)
        return [select(is_ahead((a[0], b[1]), (b[0], a[1])), a, b) for a, b in pairs]

    axis, kind = tables[0].ndim - 1, jnp.int8 if tables[0].shape[-1] <= 128 else jnp.int32
    columns = lax.broadcasted_iota(kind, tables[0].shape, axis)
    operands = [(jnp.maximum(table, 0), columns) for table in tables]
    found = lax.reduce(operands, [(0.0, kind(-1))] * len(tables), higher, (axis,))
    return [(most, column.astype(jnp.int32)) for most, column in found]


def is_ahead(one: Sequence[Array], other: Sequence[Array]) -> Bool[Array, "*shape"]:
    """Compares as tuples do: says where `one` is greater, and later keys break ties."""
    ahead = one[-1] > other[-1]
    for own, theirs in zip(one[-2::-1], other[-2::-1], strict=True):
        ahead = (own > theirs) | ((own == theirs) & ahead)
    return ahead


def _visit_each(
    mask: Bool[Array, " n"], visit: Callable[[Array, Tree, Flag], Tree], start: Tree
) -> Tree:
    marks = jnp.where(mask, jnp.arange(len(mask), dtype=jnp.int32), len(mask))

    def turn(carry: tuple[Array, Tree], is_due: Flag) -> tuple[Array, Tree]:
        index, value = carry
        return jnp.where(marks > index, marks, len(mask)).min(), visit(index, value, is_due)

    return while_any(lambda carry: carry[0] < len(mask), turn, (marks.min(), start))[1]


def for_each(mask: Bool[Array, " n"], update: Callable[[Array, Tree], Tree], start: Tree) -> Tree:
    """Applies `update(index, value)` for each index at which `mask` holds, in order.

    Under `vmap` it is also called with an index out of range, and must end then too.
    """
    return _visit_each(mask, lambda i, value, due: select(due, update(i, value), value), start)


def update_rows(
    mask: Bool[Array, " n"], row_fn: Callable[[Array, Tree], tuple[Array, object]], tree: Tree
) -> Tree:
    """Loops as `for_each` does, but `row_fn` gives one row and its values, to avoid copies."""
    return _visit_each(mask, lambda i, rows, due: set_row(rows, *row_fn(i, rows), where=due), tree)


def stable_mean(values: Float[Array, " n"], mask: Bool[Array, " n"]) -> Float[Array, ""]:
    """Averages non-negative values to about four digits, whatever the order of addition."""
    values = jnp.where(mask, values, 0)
    unit = jnp.maximum(values.max(), 1e-30) / 2**12
    units = jnp.ceil(values / unit).astype(jnp.uint32)
    return units.sum() * unit / jnp.maximum(mask.sum(), 1)
