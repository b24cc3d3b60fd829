"""Control flow that suits both ways of running replicas: side by side, or one after another.

Under `vmap` each replica is a lane of one program. A lane cannot skip work, and JAX's own loops and
branches then copy all that they carry. The functions here avoid those copies. Inside `serial()`
they are plain loops and branches, and the other operations in `ops` choose their scalar forms.
Both forms give the same results, with or without `vmap`, on any device.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jaxtyping import Bool, Int, Shaped

Tree = TypeVar("Tree")
Flag = Bool[Array, ""] | bool

_SERIAL = jax.make_user_context(False)  # part of the key under which JAX keeps traces


def serial() -> AbstractContextManager[Any]:
    """Marks the code traced inside it as running on a CPU core, one replica at a time."""
    return cast(AbstractContextManager[Any], _SERIAL(True))


def is_serial() -> bool:
    return bool(_SERIAL.value)


def _across_lanes(reduce: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Makes a function that is the identity alone, and under `vmap` gives all lanes one value."""
    shared = custom_vmap(lambda value: value)

    @shared.def_vmap
    def _(size: int, is_batched: list[bool], values: Array) -> tuple[Array, bool]:
        return shared(reduce(values) if is_batched[0] else values), False

    return lambda value: value if is_serial() else cast(Array, shared(value))


highest_of_lanes: Callable[[Shaped[Array, "*shape"]], Shaped[Array, "*shape"]]
highest_of_lanes = _across_lanes(lambda values: values.max(axis=0))
first_lane = _across_lanes(lambda values: values[0])


def select(condition: Bool[Array, "*shape"] | bool, chosen: Tree, other: Tree) -> Tree:
    """Applies `jnp.where` to each array of two pytrees, except to those that they share."""
    if condition is True:
        return chosen

    def pick(one: Array, another: Array) -> Array:
        return one if one is another else jnp.where(condition, one, another)

    return cast(Tree, jax.tree.map(pick, chosen, other))


def when(condition: Flag, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """Gives `compute()` where the condition holds. It must end even where it does not.

    A batched `lax.cond` would also batch every knob that `compute` reads, so that both sides of
    each branch inside it would run.
    """
    if is_serial():
        return cast(Tree, lax.cond(condition, compute, lambda: otherwise))
    return select(condition, compute(), otherwise)


def when_any(condition: Bool[Array, ""], compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """Is `when` for costly work that is seldom needed: it is skipped unless some lane needs it."""
    if is_serial():
        return when(condition, compute, otherwise)
    needed = highest_of_lanes(condition)
    return cast(
        Tree, lax.cond(needed, lambda: when(condition, compute, otherwise), lambda: otherwise)
    )


def switch(index: Int[Array, ""], branches: Sequence[Callable[[], Tree]]) -> Tree:
    """Takes one of some cheap branches. Lanes compute them all, which spares the host a wait."""
    if is_serial():
        return cast(Tree, lax.switch(index, branches))
    result = branches[0]()
    for number, branch in enumerate(branches[1:], 1):
        result = select(index == number, branch(), result)
    return result


def materialised(tree: Tree, index: Array) -> Tree:
    """Gives the same arrays, but stops a CPU from computing them again inside each of their users.

    XLA's fusion ignores barriers there, and respects only a branch. `index` may be any traced
    number that is never negative.
    """
    if not is_serial():
        return tree
    return cast(
        Tree, lax.cond(index >= 0, lambda: tree, lambda: jax.tree.map(jnp.zeros_like, tree))
    )


def while_any(
    goes_on: Callable[[Tree], Bool[Array, ""]],
    body: Callable[[Tree, Flag], Tree],
    start: Tree,
    *,
    unroll: int = 1,
) -> Tree:
    """Loops until no lane goes on. `body` is told if its lane does, and else changes nothing.

    Lanes take `unroll` turns between two looks at the condition, for each of which the host waits.
    """
    if is_serial():
        return lax.while_loop(goes_on, lambda carry: body(carry, True), start)

    def turn(_: Any, carry: tuple[Tree, Array]) -> tuple[Tree, Array]:
        value = body(*carry)
        return value, goes_on(value)

    def turns(carry: tuple[Tree, Array]) -> tuple[Tree, Array]:
        return lax.fori_loop(0, unroll, turn, carry, unroll=True) if unroll > 1 else turn(0, carry)

    return lax.while_loop(lambda c: highest_of_lanes(c[1]), turns, (start, goes_on(start)))[0]
