"""Holds a pytree's many arrays as one row for each dtype.

To take a replica out of a chunk, XLA compiles a kernel for every shape of array, and each array
costs the host time at every call. A few long rows spare most of both.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Shaped

from .pytree import PyTreeNode

_DTYPES = ("bool", "float32", "int32", "uint32")


class Packed(PyTreeNode):
    rows: dict[str, Shaped[Array, "*replicas _"]]  # by dtype
    others: list[Array]  # of any other dtype, such as random keys in a policy's memory
    structure: Any = struct.field(pytree_node=False)
    kinds: tuple[tuple[str, tuple[int, ...]], ...] = struct.field(pytree_node=False)

    def on_host(self) -> "Packed":
        return self.replace(rows=jax.tree.map(np.asarray, self.rows))


def pack(tree: Any, *, on_host: bool = False) -> Packed:
    """Packs the arrays of one replica or, on the host, those of a chunk."""
    leaves, structure = jax.tree.flatten(tree)
    leaves, start = (leaves, 1) if on_host else (list(map(jnp.asarray, leaves)), 0)
    kinds = tuple((str(leaf.dtype), leaf.shape[start:]) for leaf in leaves)
    groups: dict[str, list[Any]] = {}
    for leaf, (dtype, shape) in zip(leaves, kinds, strict=True):
        if dtype in _DTYPES:
            groups.setdefault(dtype, []).append(leaf.reshape(*leaf.shape[:start], math.prod(shape)))
    join: Any = np.concatenate if on_host else jnp.concatenate
    rows = {dtype: join(group, axis=start) for dtype, group in groups.items()}
    return Packed(rows, [leaf for leaf in leaves if str(leaf.dtype) not in rows], structure, kinds)


def unpack(packed: Packed) -> Any:
    """Gives the pytree back, with whatever leading axes the rows have."""
    taken, others, leaves = dict.fromkeys(packed.rows, 0), iter(packed.others), []
    for dtype, shape in packed.kinds:
        if dtype not in taken:
            leaves.append(next(others))
            continue
        part = packed.rows[dtype][..., taken[dtype] : taken[dtype] + math.prod(shape)]
        leaves.append(part.reshape((*part.shape[:-1], *shape)))
        taken[dtype] += math.prod(shape)
    return jax.tree.unflatten(packed.structure, leaves)
