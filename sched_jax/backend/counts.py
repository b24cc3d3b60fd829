"""Counting GPUs and nodes exactly, on every device."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int


def divide_up(
    amount: Int[Array, "*#shape"], part: Int[Array, "*#shape"] | int
) -> Int[Array, "*shape"]:
    """Counts the parts that hold an amount below 2**22.

    A CPU does not vectorise the division of integers, and a GPU's division of floats is not exact.
    So the floats only guess, to within one below, and integers correct the guess.
    """
    guess = (amount / part).astype(jnp.int32)
    return guess + (guess * part < amount)
