"""A queue of slots that is kept in order from one decision to the next, and filled greedily."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int, Real

from ..backend.lanes import is_serial, while_any
from ..backend.pytree import PyTreeNode
from ..backend.rows import first_true, for_each, gather, gather_first, get_row, is_ahead, set_row
from ..backend.segments import running_sums, segment_reduce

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
        method = fill_in_turn if is_serial() else fill_by_sums
        return method(self, wanted, jnp.asarray(free, jnp.int32), blocking)

    def by_slot(self, by_position: Int[Array, " rows"], otherwise: int = 0) -> Int[Array, " slots"]:
        """Gives each member the value at its position. None may be below `otherwise`."""
        num_slots = len(self.members)
        if not is_serial():
            listed = jnp.where(jnp.arange(len(self.order)) < self.length, self.order, -1)
            return segment_reduce("max", by_position, listed, num_slots, otherwise)

        def put(position: Array, values: Array) -> Array:
            return set_row(values, *get_row((self.order, by_position), position))

        values: Array = lax.fori_loop(
            0, self.length, put, jnp.full(num_slots, otherwise, jnp.int32)
        )
        return values

    def positions(self) -> Int[Array, " slots"]:
        """Gives each member's place in the queue, and -1 for the other slots."""
        return self.by_slot(jnp.arange(len(self.order), dtype=jnp.int32), -1)


def fill_in_turn(queue: Queue, wanted: Array, free: Array, blocking: bool) -> Int[Array, " slots"]:
    def serve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        position, free, granted = carry
        slot = get_row(queue.order, position)
        gpus = get_row(wanted, slot)
        fits = gpus <= free
        free = jnp.where(fits, free - gpus, jnp.where(blocking, 0, free))
        return position + 1, free, set_row(granted, slot, jnp.where(fits, gpus, 0))

    start = (jnp.int32(0), free, jnp.zeros_like(wanted))
    return lax.while_loop(lambda c: (c[0] < queue.length) & (c[1] > 0), serve, start)[2]


def fill_by_sums(queue: Queue, wanted: Array, free: Array, blocking: bool) -> Int[Array, " slots"]:
    """Serves all the jobs ahead of the first that does not fit, and then goes on behind it."""
    wanted = jnp.where(jnp.arange(len(wanted)) < queue.length, gather(wanted, queue.order), 0)

    def serve(asking: Array) -> tuple[Array, Array]:
        """Takes the jobs that are granted or still hope to be. Also says which still hope."""
        is_granted = running_sums(asking) <= free
        left = free - jnp.sum(asking * is_granted)
        hopes = ~is_granted & (asking <= left) & (asking > 0) & ~jnp.asarray(blocking)
        return asking * (is_granted | hopes), hopes.any()

    granted, _ = while_any(lambda carry: carry[1], lambda carry, _: serve(carry[0]), serve(wanted))
    return queue.by_slot(granted)


def order_by_sort(queue: Queue, members: Array, key: Array, tie: Array) -> Int[Array, " slots"]:
    slots, before = jnp.arange(len(members), dtype=jnp.int32), queue.positions()
    before = jnp.where(before < 0, len(slots) + slots, before)
    return lax.sort((~members, key, tie, before, slots), num_keys=4, is_stable=False)[-1]


def order_by_repair(queue: Queue, members: Array, key: Array, tie: Array) -> Int[Array, " slots"]:
    """Sorts by moving only the jobs that left, joined or overtook others, which are usually few."""
    at = jnp.arange(len(members), dtype=jnp.int32)
    stayed = members & queue.members
    length = stayed.sum(dtype=jnp.int32)

    def is_before(own: Rank, other: Rank) -> Array:
        return is_ahead(other, own)

    def remove(slot: Array, order: Array) -> Array:
        return jnp.where(at < first_true(order == slot), order, jnp.roll(order, -1))

    order = for_each(queue.members & ~members, remove, queue.order)
    ranks = gather_first((key, tie), order, length)
    overtook = is_before(ranks, (jnp.roll(ranks[0], 1), jnp.roll(ranks[1], 1))) & (at > 0)

    def move_forward(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        position, order = carry
        slot = get_row(order, position)

        def passes(carry: tuple[Array, Array]) -> Array:
            gap, order = carry
            other = get_row((key, tie), get_row(order, gap - 1))
            return (gap > 0) & is_before(get_row((key, tie), slot), other)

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
        place = jnp.sum(listed & ~is_before(get_row((key, tie), slot), (key, tie)), dtype=jnp.int32)
        return jnp.where(at < place, order, jnp.where(at == place, slot, jnp.roll(order, 1)))

    return for_each(members & ~queue.members, join, order)
