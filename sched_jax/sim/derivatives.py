"""Refuses to differentiate the engine, which would give a wrong slope without a word.

Its clock and its comparisons read the bits of floats, through which JAX passes no derivative.
"""

from typing import Any, NoReturn, TypeVar, cast

import jax
import jax.numpy as jnp

from ..errors import InputError

Tree = TypeVar("Tree")


@jax.custom_jvp
def _unchanged(leaves: list[Any]) -> list[Any]:
    return leaves


@_unchanged.defjvp
def _(primals: Any, tangents: Any) -> NoReturn:
    raise InputError(
        "a simulation has no derivative that JAX could compute. Take the difference of two runs "
        "with the same keys, or put jax.lax.stop_gradient on what goes into it"
    )


def undifferentiable(tree: Tree) -> Tree:
    """Gives the same pytree, and raises an error if `jvp` or `grad` reaches any of its numbers."""
    leaves, structure = jax.tree.flatten(tree)
    traced = [
        at
        for at, leaf in enumerate(leaves)
        if isinstance(leaf, jax.core.Tracer) and jnp.issubdtype(leaf.dtype, jnp.floating)
    ]
    for at, leaf in zip(traced, _unchanged([leaves[at] for at in traced]), strict=True):
        leaves[at] = leaf
    return cast(Tree, jax.tree.unflatten(structure, leaves))
