"""A network's parameters, as a field of a policy."""

import hashlib
from typing import Any

import jax
import numpy as np

from ..backend.pytree import PyTreeNode

Params = dict[str, Any]


def digest(tree: Any) -> str:
    """Hashes a pytree's arrays, so that results can tell one checkpoint from another."""
    content = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))
    return f"sha256:{hashlib.sha256(content).hexdigest()[:16]}"


class Digested(PyTreeNode):
    """A pytree of learned arrays, which results record by its digest."""

    def __str__(self) -> str:
        return digest(self)


class Weights(Digested):
    params: Params
