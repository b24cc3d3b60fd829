"""A choice among names, held as a traced number so that trying another compiles nothing."""

from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool

from ..errors import check_choice
from .pytree import PyTreeNode


class Option(PyTreeNode):
    NAMES: ClassVar[tuple[str, ...]]

    index: int

    @classmethod
    def named(cls, name: "str | Self") -> Self:
        if isinstance(name, cls):
            return name
        check_choice(cls.__name__.lower(), name, cls.NAMES)
        return cls(cls.NAMES.index(name))

    def is_one_of(self, *names: str) -> Bool[Array, ""]:
        return jnp.any(jnp.array([self.NAMES.index(name) for name in names]) == self.index)

    def __str__(self) -> str:
        return self.NAMES[self.index]
