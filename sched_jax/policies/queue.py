"""A queue of slots that is kept in order from one decision to the next, and filled greedily."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int, Real

from ..ops.lanes import is_serial
from ..ops.pytree import PyTreeNode
from ..ops.rows import first_true, for_each, gather_first, get_row, set_row

Rank = tuple[Array, Array]  # a sort key and a tie-breaker


class Queue(PyTreeNode):
    order: Int[Array, " slots"]  # the members' slots; entries past `length` mean nothing
    length: Int[Array, ""]
    members: Bool[Array, " slots"]

    @staticmethod
    def empty(num_slots: int) -> "Queue":
        return Queue(jnp.zeros(num_slots, jnp.int32), jnp.int32(0), jnp.zeros(num_slots, bool))

    def sorted(
        self, members: Bool[Array, " slots"], key: Real[Array, " slots"], tie: Int[Array, " slots"]
    ) -> "Queue":
        """Sorts the members by `key`, then `tie`, then previous order, with newcomers last."""
        method = order_by_repair if is_serial() else order_by_sort
        order = method(self, members, key.astype(jnp.float32), tie)
        return Queue(order, members.sum(dtype=jnp.int32), members)

    def fill(
        self, wanted: Int[Array, " slots"], free: Int[Array, ""] | int, *, blocking: bool = False
    ) -> Int[Array, " slots"]:
        """Grants each job, in order, all that it wants or nothing.

        A job that does not fit is passed over or, if `blocking`, holds up all behind it.
        """

        def serve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            position, free, granted = carry
            slot = get_row(self.order, position)
            gpus = get_row(wanted, slot)
            fits = gpus <= free
            free = jnp.where(fits, free - gpus, jnp.where(blocking, 0, free))
            return position + 1, free, set_row(granted, slot, jnp.where(fits, gpus, 0))

        def serve_all() -> Array:
            start = (jnp.int32(0), jnp.asarray(free, jnp.int32), jnp.zeros_like(wanted))
            return lax.while_loop(lambda c: (c[0] < self.length) & (c[1] > 0), serve, start)[2]

        return serve_all()


def order_by_sort(queue: Queue, members: Array, key: Array, tie: Array) -> Int[Array, " slots"]:
    slots = jnp.arange(len(members), dtype=jnp.int32)
    listed = jnp.where(slots < queue.length, queue.order, len(slots))
    before = (len(slots) + slots).at[listed].set(slots, mode="drop")
    return lax.sort((~members, key, tie, before, slots), num_keys=4)[-1]


def order_by_repair(queue: Queue, members: Array, key: Array, tie: Array) -> Int[Array, " slots"]:
    """Sorts by moving only the jobs that left, joined or overtook others, which are usually few."""
    at = jnp.arange(len(members), dtype=jnp.int32)
    stayed = members & queue.members
    length = stayed.sum(dtype=jnp.int32)

    def is_ahead(own: Rank, other: Rank) -> Array:
        return (own[0] < other[0]) | ((own[0] == other[0]) & (own[1] < other[1]))

    def remove(slot: Array, order: Array) -> Array:
        return jnp.where(at < first_true(order == slot), order, jnp.roll(order, -1))

    order = for_each(queue.members & ~members, remove, queue.order)
    ranks = gather_first((key, tie), order, length)
    overtook = is_ahead(ranks, (jnp.roll(ranks[0], 1), jnp.roll(ranks[1], 1))) & (at > 0)

    def move_forward(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        position, order = carry
        slot = get_row(order, position)

        def passes(carry: tuple[Array, Array]) -> Array:
            gap, order = carry
            other = get_row((key, tie), get_row(order, gap - 1))
            return (gap > 0) & is_ahead(get_row((key, tie), slot), other)

        def shift(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            gap, order = carry
            return gap - 1, set_row(order, gap, get_row(order, gap - 1))

        gap, order = lax.while_loop(passes, shift, carry)
        # The job behind one that has moved has a new neighbour, and so needs a look too.
        following = lax.cond(
            gap < position, lambda: position + 1, lambda: first_true(overtook & (at > position))
        )
        return following, set_row(order, gap, slot)

    _, order = lax.while_loop(lambda c: c[0] < length, move_forward, (first_true(overtook), order))

    def join(slot: Array, order: Array) -> Array:
        listed = stayed | (members & (at < slot))
        place = jnp.sum(listed & ~is_ahead(get_row((key, tie), slot), (key, tie)), dtype=jnp.int32)
        return jnp.where(at < place, order, jnp.where(at == place, slot, jnp.roll(order, 1)))

    return for_each(members & ~queue.members, join, order)
