"""Records a loop of any length in a fixed number of rows.

While there is room, each step has a row. Whenever the rows run out, neighbours are merged in
pairs, and from then on a row covers twice as many steps. So no step is left out.
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from ..backend.lanes import Flag, select, while_any
from ..backend.rows import get_row, set_row

Carry = TypeVar("Carry")
Row = TypeVar("Row")


class Buffer(NamedTuple, Generic[Carry, Row]):
    carry: Carry  # after the last step
    rows: Row  # with a leading axis; those past `used` hold nothing of meaning
    steps: Int[Array, ""]
    stride: Int[Array, ""]  # the steps in a row

    @property
    def used(self) -> Int[Array, ""]:
        return (self.steps + self.stride - 1) // self.stride

    def closed_by(self, last: Row) -> Row:
        """Gives the rows with one more, and with `last` in all those that no step has filled."""

        def close(rows: Array, last: Array) -> Array:
            rows = jnp.concatenate([rows, rows[:1]])
            is_used = jnp.arange(len(rows)) < self.used
            return jnp.where(is_used.reshape(-1, *[1] * jnp.ndim(last)), rows, last)

        closed: Row = jax.tree.map(close, self.rows, last)
        return closed


def record_loop(
    goes_on: Callable[[Carry], Bool[Array, ""]],
    step: Callable[[Carry, Int[Array, ""], Flag], tuple[Carry, Row]],
    start: Carry,
    *,
    merge: Callable[[Row, Row], Row],
    like: Row,
    length: int,
) -> Buffer[Carry, Row]:
    """Loops as `while_any` does, and records the row that each step gives.

    Args:
        goes_on: Says whether there is another step.
        step: Gets the carry, the step's number and whether its lane goes on.
        start: The first carry.
        merge: Joins a row and the next.
        like: The shapes of a row.
        length: The number of rows, which is rounded up to an even one.
    """
    half = -(-length // 2)

    def has_room(buffer: Buffer[Carry, Row]) -> Array:
        return buffer.steps < 2 * half * buffer.stride

    def advance(buffer: Buffer[Carry, Row], active: Flag) -> Buffer[Carry, Row]:
        carry, row = step(buffer.carry, buffer.steps, active)
        at = buffer.steps // buffer.stride
        row = select(buffer.steps % buffer.stride > 0, merge(get_row(buffer.rows, at), row), row)
        rows = set_row(buffer.rows, at, row, where=active)
        return Buffer(carry, rows, buffer.steps + active, buffer.stride)

    def halved(buffer: Buffer[Carry, Row]) -> Buffer[Carry, Row]:
        pairs = (jax.tree.map(lambda x, at=at: x[at::2], buffer.rows) for at in (0, 1))
        rows = jax.tree.map(lambda x: jnp.concatenate([x, x]), jax.vmap(merge)(*pairs))
        return buffer._replace(rows=rows, stride=2 * buffer.stride)

    def fill(buffer: Buffer[Carry, Row], _: Flag) -> Buffer[Carry, Row]:
        buffer = select(goes_on(buffer.carry) & ~has_room(buffer), halved(buffer), buffer)
        return while_any(lambda now: goes_on(now.carry) & has_room(now), advance, buffer)

    rows: Any = jax.tree.map(lambda leaf: jnp.zeros((2 * half, *leaf.shape), leaf.dtype), like)
    return while_any(
        lambda now: goes_on(now.carry), fill, Buffer(start, rows, jnp.int32(0), jnp.int32(1))
    )
