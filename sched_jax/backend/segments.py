"""Reductions over the entries that share an id, in time linear in entries plus ids.

One replica at a time, they are scalar loops. Side by side, they compare all pairs while there are
few, and scatter or sort beyond that. Sums take integers only, so that all forms give the same bits
whatever order a device adds in.
"""

from collections.abc import Callable
from typing import Literal, cast

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int, Shaped

from .lanes import is_serial, materialised
from .rows import gather, get_row, set_row

Reduction = Literal["add", "min", "max"]
COMBINE: dict[Reduction, Callable[[Array, Array], Array]] = {
    "add": lax.add,
    "min": lax.min,
    "max": lax.max,
}
MOST_PAIRS = 2**13  # of entries and ids, for which comparing all beats a scatter or a sort
_FEW_IDS = 4  # for which a CPU core is quickest with a masked sum for each


def reduce_by_loop(how: Reduction, start: Array, ids: Array, values: Array) -> Array:
    def combine(entry: Array, totals: Array) -> Array:
        at, value = get_row((ids, values), entry)
        return set_row(totals, at, COMBINE[how](get_row(totals, at), value))

    return cast(Array, lax.fori_loop(0, len(ids), combine, start))


def reduce_by_scatter(how: Reduction, start: Array, ids: Array, values: Array) -> Array:
    return cast(Array, getattr(start.at[ids], how)(values))


def reduce_by_pairs(how: Reduction, start: Array, ids: Array, values: Array) -> Array:
    # Without the barrier, XLA would store this mask for the other reductions over the same ids.
    own, start = lax.optimization_barrier((jnp.arange(len(start), dtype=ids.dtype), start))
    is_own = ids == own[:, None]
    if how == "add":
        return start + jnp.where(is_own, values, 0).sum(axis=1, dtype=values.dtype)
    reduced = getattr(jnp.where(is_own, values, start[:, None]), how)(axis=1)
    return COMBINE[how](start, reduced)


def segment_reduce(
    how: Reduction,
    values: Shaped[Array, " entries"],
    ids: Int[Array, " entries"],
    size: int,
    initial: float = 0,
) -> Shaped[Array, " size"]:
    """Entries whose id is negative or at least `size` are left out."""
    assert how != "add" or jnp.issubdtype(values.dtype, jnp.integer)
    if not is_serial() and len(ids) * size <= MOST_PAIRS:
        return reduce_by_pairs(how, jnp.full(size, initial, values.dtype), ids, values)
    reduce = reduce_by_loop if is_serial() else reduce_by_scatter
    ids = jnp.where((ids >= 0) & (ids < size), ids, size)
    return reduce(how, jnp.full(size + 1, initial, values.dtype), ids, values)[:size]


def occurring(ids: Int[Array, " entries"], size: int) -> Bool[Array, " size"]:
    """Marks the ids that occur. Negative ones are left out."""
    if not is_serial():
        return segment_reduce("max", jnp.ones_like(ids), ids, size) > 0

    def mark(entry: Array, marks: Array) -> Array:
        return set_row(marks, get_row(ids, entry), 1)  # a negative id writes the last

    marks: Array = lax.fori_loop(0, len(ids), mark, jnp.zeros(size + 1, jnp.int32))
    return marks[:size] > 0


def among_equals(
    how: Reduction, values: Int[Array, " entries"], ids: Int[Array, " entries"], size: int
) -> Int[Array, " entries"]:
    """Gives each entry the result of `segment_reduce` for its id. No value may be negative."""
    if is_serial() and size <= _FEW_IDS and how == "add":
        sums = [jnp.where(ids == own, values, 0).sum(dtype=values.dtype) for own in range(size)]
        return lax.select_n(
            ids, *(jnp.full_like(values, each) for each in materialised(sums, ids[0]))
        )
    if is_serial() or len(ids) ** 2 > MOST_PAIRS:
        return gather(segment_reduce(how, values, ids, size), ids)
    own = jnp.where(ids == ids[:, None], values, 0)
    return cast(Array, getattr(own, "sum" if how == "add" else how)(axis=1))


def add_at(
    totals: Int[Array, " size"], values: Int[Array, " entries"], ids: Int[Array, " entries"]
) -> Int[Array, " size"]:
    """Adds to running totals. The last of them collects the entries whose id is out of range."""
    ids = jnp.where((ids >= 0) & (ids < len(totals)), ids, len(totals) - 1)
    return (reduce_by_loop if is_serial() else reduce_by_scatter)("add", totals, ids, values)


def running_sums(values: Int[Array, " n"]) -> Int[Array, " n"]:
    """Is `cumsum`, in one kernel of an accelerator where there are few values."""
    if is_serial() or len(values) ** 2 > MOST_PAIRS:
        return jnp.cumsum(values, dtype=values.dtype)
    entry = jnp.arange(len(values))
    return jnp.where(entry <= entry[:, None], values, 0).sum(axis=1, dtype=values.dtype)


def previous_by_sort(ids: Array, last: Array) -> Array:
    order = jnp.argsort(ids, stable=True).astype(ids.dtype)
    sorted_ids = ids[order]
    first = (sorted_ids != jnp.roll(sorted_ids, 1)).at[0].set(True)
    previous = jnp.where(first, gather(last, sorted_ids), jnp.roll(order, 1))
    return jnp.zeros_like(ids).at[order].set(previous)


def previous_by_pairs(ids: Array) -> Array:
    entry = jnp.arange(len(ids), dtype=ids.dtype)
    # Earlier entries outrank the others, so that the ring closes only at its first.
    rank = entry + len(ids) * (entry < entry[:, None])
    return jnp.where(ids == ids[:, None], rank, 0).max(axis=1) % len(ids)


def ring_predecessor(ids: Int[Array, " entries"], size: int) -> Int[Array, " entries"]:
    """Finds each entry's predecessor among those of the same id, wrapping round to the last.

    Entries with a negative id form a ring of their own.
    """
    ids = jnp.where(ids >= 0, ids, size)
    if len(ids) ** 2 <= MOST_PAIRS:
        return previous_by_pairs(ids)
    last = segment_reduce("max", jnp.arange(len(ids), dtype=ids.dtype), ids, size + 1)
    return previous_by_sort(ids, last)
