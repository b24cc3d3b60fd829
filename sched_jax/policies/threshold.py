"""Lets replicas that run side by side skip most turns of a greedy loop.

Such a loop hands out GPUs in order of falling gain. It therefore passes through the allocation in
which each job has all that gains more than some threshold, as long as that fits. A few passes over
the jobs find a low threshold that fits, and the loop goes on from there.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from ..backend.rows import first_true, get_row

_THRESHOLDS, _PASSES = 14, 2
# Positive floats are in the order of their bits. These cover the gains from 2**-16 to 2**16.
_HIGHEST_BITS, _RANGE_OF_BITS = (127 + 16) << 23, 32 << 23


def head_start(
    further_gpus: Callable[[Float[Array, " thresholds"]], Int[Array, "thresholds slots"]],
    free: Int[Array, ""],
    num_slots: int,
) -> Int[Array, " slots"]:
    """Gives the further GPUs of each job at about the lowest threshold at which all fit."""
    Carry = tuple[Array, Array, Array]

    def narrow_down(_: Array, carry: Carry) -> Carry:
        bits, width, known = carry
        step = width // (_THRESHOLDS + 1)
        tried = bits - step * jnp.arange(_THRESHOLDS, 0, -1, dtype=jnp.int32)
        further = further_gpus(lax.bitcast_convert_type(tried, jnp.float32))
        lowest = first_true(further.sum(axis=1, dtype=jnp.int32) <= free)
        known = jnp.where(lowest < _THRESHOLDS, get_row(further, lowest), known)
        return bits - step * (_THRESHOLDS - lowest), step, known

    start = (jnp.int32(_HIGHEST_BITS), jnp.int32(_RANGE_OF_BITS), jnp.zeros(num_slots, jnp.int32))
    further: Array = lax.fori_loop(0, _PASSES, narrow_down, start)[2]
    return further
