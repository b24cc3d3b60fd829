"""Turns the numbers in a user's rule into arguments, so that editing one compiles nothing anew."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import struct
from jax import Array
from jax.extend.core import Literal, Var

from ..backend.pytree import PyTreeNode
from ..sim.interface import Observation


class OpenRule(PyTreeNode):
    """A rule whose literal numbers are traced."""

    rule: Callable[[Observation], Any]
    numbers: tuple[Any, ...]
    # As they were found. One that differs in another window, such as its size, stays a literal.
    found: tuple[bytes, ...] = struct.field(pytree_node=False)

    @staticmethod
    def of(rule: Callable[[Observation], Any], like: Observation) -> "OpenRule":
        code = jax.make_jaxpr(lambda seen: rule(seen))(like)
        numbers = tuple(number for eqn in code.eqns for number in _numbers(eqn).values())
        return OpenRule(rule, numbers, tuple(map(_content, numbers)))

    def __call__(self, observation: Observation) -> Array:
        code, like = jax.make_jaxpr(lambda seen: self.rule(seen), return_shape=True)(observation)
        offered = zip(self.numbers, self.found, strict=True)
        variables, values, eqns = list(code.jaxpr.constvars), list(code.consts), []
        for eqn in code.eqns:
            inputs = list(eqn.invars)
            for at, number in _numbers(eqn).items():
                traced, content = next(offered, (None, None))
                if content == _content(number):
                    inputs[at] = Var(inputs[at].aval)
                    variables.append(inputs[at])
                    values.append(traced)
            eqns.append(eqn.replace(invars=inputs))
        opened = code.jaxpr.replace(constvars=variables, eqns=eqns)
        results = jax.core.eval_jaxpr(opened, values, *jax.tree.leaves(observation))
        priority: Array = jax.tree.unflatten(jax.tree.structure(like), results)
        return priority


def _numbers(eqn: Any) -> dict[int, np.ndarray]:
    """Finds an equation's literal numbers, by their position among its inputs."""
    return {
        at: np.asarray(var.val, var.aval.dtype)  # type: ignore[attr-defined]
        for at, var in enumerate(eqn.invars)
        if isinstance(var, Literal) and not np.ndim(var.val)
    }


def _content(number: np.ndarray) -> bytes:
    return number.dtype.str.encode() + number.tobytes()
