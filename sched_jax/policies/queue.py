"""A queue of slots that is kept in order from one decision to the next, and filled greedily."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ..ops.rows import get_row, set_row

_LARGEST = float(np.finfo(np.float32).max)


class Queue(struct.PyTreeNode):
    order: Int[Array, " slots"]  # every slot once, the queue's members first
    length: Int[Array, ""]

    @staticmethod
    def empty(num_slots: int) -> "Queue":
        return Queue(jnp.arange(num_slots, dtype=jnp.int32), jnp.int32(0))

    def sorted(
        self, members: Bool[Array, " slots"], key: Float[Array, " slots"], tie: Int[Array, " slots"]
    ) -> "Queue":
        """Least key first, then least tie, then the order so far.

        An insertion sort: linear when few jobs have overtaken others, as between two events.
        """
        key = jnp.where(members, jnp.clip(key.astype(jnp.float32), -_LARGEST, _LARGEST), jnp.inf)
        tie = jnp.where(members, tie, 0)
        length = jnp.sum(members, dtype=jnp.int32)

        def precedes(slot: Array, other: Array) -> Array:
            (key_a, tie_a), (key_b, tie_b) = get_row((key, tie), slot), get_row((key, tie), other)
            return (key_a < key_b) | ((key_a == key_b) & (tie_a < tie_b))

        def insert(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            position, placed, order = carry
            slot = get_row(order, position)
            gap, order = lax.while_loop(
                lambda c: (c[0] > 0) & precedes(slot, get_row(c[1], c[0] - 1)),
                lambda c: (c[0] - 1, set_row(c[1], c[0], get_row(c[1], c[0] - 1))),
                (position, order),
            )
            return position + 1, placed + get_row(members, slot), set_row(order, gap, slot)

        start = (jnp.int32(0), jnp.int32(0), self.order)
        return Queue(lax.while_loop(lambda c: c[1] < length, insert, start)[2], length)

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
            free = jnp.where(fits, free - gpus, 0 if blocking else free)
            return position + 1, free, set_row(granted, slot, jnp.where(fits, gpus, 0))

        start = (jnp.int32(0), jnp.asarray(free, jnp.int32), jnp.zeros_like(wanted))
        return lax.while_loop(lambda c: (c[0] < self.length) & (c[1] > 0), serve, start)[2]
