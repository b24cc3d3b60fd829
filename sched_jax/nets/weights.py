"""A network's parameters, as a field of a policy."""

import hashlib
from typing import Any

import jax
import numpy as np
from flax import struct

Params = dict[str, Any]


class Weights(struct.PyTreeNode):
    params: Params

    def __str__(self) -> str:
        """A digest, by which results tell one checkpoint from another."""
        content = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(self.params))
        return f"sha256:{hashlib.sha256(content).hexdigest()[:16]}"
