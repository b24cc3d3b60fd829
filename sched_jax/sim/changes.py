"""Visits only the parts of a fleet's allocation that a decision changed."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from ..backend.rows import for_each, get_row
from .interface import IDLE

Total = TypeVar("Total")
_BLOCK = 256


def fold_changes(
    add: Callable[..., Total],
    start: Total,
    now: Int[Array, "nodes places"],
    before: Int[Array, "nodes places"],
    *alike: Array,
) -> Total:
    """Calls `add(total, now, before, *alike)` on each block of places that holds a change."""

    def in_blocks(array: Array) -> Array:
        padded = jnp.pad(array.ravel(), (0, -array.size % _BLOCK), constant_values=IDLE)
        return padded.reshape(-1, _BLOCK)

    new, old, *others = (in_blocks(array) for array in (now, before, *alike))
    has_change = (new ^ old).view(jnp.uint32).max(axis=1) > 0
    arrays = (new, old, *others)
    return for_each(has_change, lambda block, total: add(total, *get_row(arrays, block)), start)
