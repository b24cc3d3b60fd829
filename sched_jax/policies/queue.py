"""A queue of slots that is kept in order from one decision to the next, and filled greedily."""

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ..ops.rows import for_each, get_row, set_row


class Queue(struct.PyTreeNode):
    order: Int[Array, " slots"]  # the members' slots; entries past `length` mean nothing
    length: Int[Array, ""]
    members: Bool[Array, " slots"]

    @staticmethod
    def empty(num_slots: int) -> "Queue":
        return Queue(jnp.zeros(num_slots, jnp.int32), jnp.int32(0), jnp.zeros(num_slots, bool))

    def sorted(
        self, members: Bool[Array, " slots"], key: Float[Array, " slots"], tie: Int[Array, " slots"]
    ) -> "Queue":
        """Least key first, then least tie, then the order so far, with newcomers last.

        An insertion sort: linear when few jobs have overtaken others, as between two events.
        """
        key = key.astype(jnp.float32)
        Listed = tuple[Array, Array]

        def insert(slot: Array, length: Array, order: Array) -> Listed:
            own_key, own_tie = get_row((key, tie), slot)

            def overtakes(carry: Listed) -> Array:
                gap, order = carry
                other_key, other_tie = get_row((key, tie), get_row(order, gap - 1))
                ahead = (own_key < other_key) | ((own_key == other_key) & (own_tie < other_tie))
                return (gap > 0) & get_row(members, slot) & ahead

            def move_up(carry: Listed) -> Listed:
                gap, order = carry
                return gap - 1, set_row(order, gap, get_row(order, gap - 1))

            gap, order = lax.while_loop(overtakes, move_up, (length, order))
            # A slot that has left is written past the end, and so dropped.
            return length + get_row(members, slot), set_row(order, gap, slot)

        def insert_member(position: Array, listed: Listed) -> Listed:
            return insert(get_row(self.order, position), *listed)

        listed = lax.fori_loop(0, self.length, insert_member, (jnp.int32(0), self.order))
        length, order = for_each(members & ~self.members, lambda s, done: insert(s, *done), listed)
        return Queue(order, length, members)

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

        start = (jnp.int32(0), jnp.asarray(free, jnp.int32), jnp.zeros_like(wanted))
        return lax.while_loop(lambda c: (c[0] < self.length) & (c[1] > 0), serve, start)[2]
