"""Reductions over the entries that share an id, in time linear in entries plus ids.

A CPU runs them as scalar loops, other devices as scatters and sorts. Sums take integers only,
so that both give the same bits whatever order a device adds in.
"""

from collections.abc import Callable
from typing import Literal, cast

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int, Shaped

from .rows import gather, get_row, set_row

Reduction = Literal["add", "min", "max"]
_COMBINE: dict[Reduction, Callable[[Array, Array], Array]] = {
    "add": lax.add,
    "min": lax.min,
    "max": lax.max,
}


def reduce_by_loop(how: Reduction, start: Array, ids: Array, values: Array) -> Array:
    def combine(entry: Array, totals: Array) -> Array:
        at, value = get_row((ids, values), entry)
        return set_row(totals, at, _COMBINE[how](get_row(totals, at), value))

    return cast(Array, lax.fori_loop(0, len(ids), combine, start))


def reduce_by_scatter(how: Reduction, start: Array, ids: Array, values: Array) -> Array:
    return cast(Array, getattr(start.at[ids], how)(values))


def segment_reduce(
    how: Reduction,
    values: Shaped[Array, " entries"],
    ids: Int[Array, " entries"],
    size: int,
    initial: float = 0,
) -> Shaped[Array, " size"]:
    """Entries whose id is negative or at least `size` are left out."""
    assert how != "add" or jnp.issubdtype(values.dtype, jnp.integer)
    totals: Array = lax.platform_dependent(
        jnp.full(size + 1, initial, values.dtype),
        jnp.where((ids >= 0) & (ids < size), ids, size),
        values,
        cpu=lambda *arrays: reduce_by_loop(how, *arrays),
        default=lambda *arrays: reduce_by_scatter(how, *arrays),
    )
    return totals[:size]


def previous_by_loop(ids: Array, last: Array) -> Array:
    def link(entry: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        previous, seen = carry
        at = get_row(ids, entry)
        previous = set_row(previous, entry, get_row(seen, at))
        # Reading `previous` back orders the two writes, which spares XLA a copy of `seen`.
        return previous, set_row(seen, at, jnp.where(get_row(previous, entry) < 0, 0, entry))

    return cast(Array, lax.fori_loop(0, len(ids), link, (jnp.zeros_like(ids), last))[0])


def previous_by_sort(ids: Array, last: Array) -> Array:
    order = jnp.argsort(ids, stable=True).astype(ids.dtype)
    sorted_ids = ids[order]
    first = (sorted_ids != jnp.roll(sorted_ids, 1)).at[0].set(True)
    previous = jnp.where(first, gather(last, sorted_ids), jnp.roll(order, 1))
    return jnp.zeros_like(ids).at[order].set(previous)


def ring_predecessor(ids: Int[Array, " entries"], size: int) -> Int[Array, " entries"]:
    """For each entry the one before it with the same id, and for the first such, the last.

    Entries with a negative id form a ring of their own.
    """
    ids = jnp.where(ids >= 0, ids, size)
    last = segment_reduce("max", jnp.arange(len(ids), dtype=ids.dtype), ids, size + 1)
    previous = lax.platform_dependent(ids, last, cpu=previous_by_loop, default=previous_by_sort)
    return cast(Array, previous)
