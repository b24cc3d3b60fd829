"""Applies one function to each member of a set, which makes a network equivariant."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from ...backend.lanes import is_serial, materialised
from ...backend.pytree import PyTreeNode
from ...backend.rows import get_row, set_row

Result = TypeVar("Result")
Dense = partial(nn.Dense, precision=lax.Precision.HIGHEST)

_UNITS = 2.0**10  # sums of multiples of its inverse are exact, in whatever order they are added


class Members(PyTreeNode):
    """A set whose members are the leading `count` rows of some arrays.

    A CPU core skips the other rows in a loop, which cannot be differentiated.
    """

    count: Int[Array, ""]

    def map(self, function: Callable[..., Result], *rows: Any) -> Result:
        """Applies a function to each member's rows. The result's other rows are zero."""
        size = len(jax.tree.leaves(rows)[0])

        def at_once() -> Result:
            inside = jnp.arange(size) < self.count

            def masked(array: Array) -> Array:
                return jnp.where(inside, array.T, jnp.zeros((), array.dtype)).T

            results: Result = jax.tree.map(masked, jax.vmap(function)(*rows))
            return results

        def in_turn() -> Result:
            def visit(index: Array, results: Result) -> Result:
                return set_row(results, index, function(*get_row(rows, index)))

            like = jax.eval_shape(lambda: function(*get_row(rows, jnp.int32(0))))
            zeros = jax.tree.map(lambda row: jnp.zeros((size, *row.shape), row.dtype), like)
            results: Result = lax.fori_loop(0, self.count, visit, zeros)
            return results

        return in_turn() if is_serial() else at_once()

    def mean(self, rows: Float[Array, "rows width"]) -> Float[Array, " width"]:
        """Averages the members' tanh, rounded so that the sum is exact for up to 16,384."""

        def term(row: Array) -> Array:
            return jnp.round(jnp.tanh(row) * _UNITS) / _UNITS

        def at_once() -> Array:
            return jnp.where(jnp.arange(len(rows))[:, None] < self.count, term(rows), 0).sum(axis=0)

        def in_turn() -> Array:
            def add(index: Array, total: Array) -> Array:
                # Fused with the sum, the read of a row of 514 is miscompiled, and crashes.
                return total + term(materialised(get_row(rows, index), index))

            total: Array = lax.fori_loop(0, self.count, add, jnp.zeros_like(rows[0]))
            return total

        total = in_turn() if is_serial() else at_once()
        return total / jnp.maximum(self.count, 1)


def times(vector: Float[Array, " m"], matrix: Float[Array, "m n"]) -> Float[Array, " n"]:
    """Multiplies in full precision, so that accelerators agree with a CPU."""
    return jnp.dot(vector, matrix, precision=lax.Precision.HIGHEST)
