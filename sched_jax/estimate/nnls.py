"""Non-negative least squares for a handful of unknowns, inside jit."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ..backend.rows import first_true, get_row, set_row

_RIDGE = 1e-5  # keeps float32 elimination stable when terms are collinear


def nnls(gram: Float[Array, "n n"], moment: Float[Array, " n"]) -> Float[Array, " n"]:
    """Minimises `|A x - b|` over `x >= 0`, given `A'A` and `A'b`.

    The result is exact: it solves for every subset of the unknowns and keeps the best feasible one.
    """
    size = len(moment)
    subsets = ((np.arange(2**size) >> np.arange(size)[:, None]) & 1).astype(np.float32)
    eye = np.eye(size, dtype=np.float32)[:, :, None]
    scale = lax.rsqrt(jnp.sum(gram * eye[:, :, 0], axis=1) + 1e-20)
    target = (moment * scale)[:, None] * subsets
    matrix = (gram * scale * scale[:, None])[:, :, None] * subsets * subsets[:, None]
    matrix += eye * (1 - subsets + _RIDGE)

    def eliminate(pivot: Array, rows: Array) -> Array:
        column = get_row(rows.swapaxes(0, 1), pivot)
        unit_row = get_row(rows, pivot) / get_row(column, pivot)
        return set_row(rows - column[:, None] * unit_row, pivot, unit_row)

    system = jnp.concatenate([matrix, target[:, None]], axis=1)
    solutions = lax.fori_loop(0, size, eliminate, system)[:, size]
    explained = jnp.where((solutions >= 0).all(axis=0), (solutions * target).sum(axis=0), -1)
    best: Array = get_row(solutions.T, first_true(explained == explained.max()))
    return best * scale
