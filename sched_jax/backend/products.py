"""Matrix products that round alike on any number of cores.

XLA's CPU library cuts a product's long sums by the number of its threads. So they are cut here
instead, into blocks that it leaves whole, and the blocks are added up in order. It also
shares out rows and columns, and sums a lone one in another order, so those are padded.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn

from .emittable import as_matrices, multiplications, replaced

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_BLOCK = 64  # terms of a sum
_TOGETHER = 24  # rows or columns, of which a kernel takes 8 at a time, or 6 with AVX2
_UNSHARED = 2**14  # multiplications, which are too few for a second thread


def with_fixed_sums(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Applies `in_blocks` to a function that is about to be jitted."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        closed, like = jax.make_jaxpr(lambda: function(*arguments, **named), return_shape=True)()
        results = jax.core.eval_jaxpr(in_blocks(closed.jaxpr), closed.consts)
        return cast(Result, jax.tree.unflatten(jax.tree.structure(like), results))

    return call


def in_blocks(jaxpr: Jaxpr, *, unshared: int = _UNSHARED) -> Jaxpr:
    """Rewrites each product of more than `unshared` multiplications, in a program for a CPU."""
    return (
        replaced(jaxpr, functools.partial(_form, unshared))
        if jax.default_backend() == "cpu"
        else jaxpr
    )


def _form(unshared: int, eqn: JaxprEqn) -> tuple[Any, ...] | None:
    if eqn.primitive.name != "dot_general" or multiplications(eqn) <= unshared:
        return None
    result: Any = eqn.outvars[0].aval
    return _product, eqn.params["dimension_numbers"], result.shape, result.dtype


def _product(numbers: Any, shape: tuple[int, ...], dtype: Any, left: Array, right: Array) -> Array:
    def blocks(terms: Array) -> Array:
        (length, batch, width), block = terms.shape, min(len(terms), _BLOCK)
        more = -width % _TOGETHER if width > 1 else 0
        padded = jnp.pad(terms, ((0, -length % block), (0, 0), (0, more)))
        return padded.reshape(-1, block, batch, width + more)

    def add(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        return total + jnp.einsum("kbi,kbj->bij", *pair, precision="highest"), None

    left, right = as_matrices(numbers, dtype, left, right)
    pairs = blocks(left), blocks(right)
    zero = jnp.zeros((*pairs[0].shape[2:], pairs[1].shape[3]), dtype)
    return lax.scan(add, zero, pairs)[0][:, : left.shape[2], : right.shape[2]].reshape(shape)
