"""The domains of a level of the network: its nodes, racks or blocks, each with all under it."""

import re
from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from ..backend.pytree import PyTreeNode
from ..backend.rows import get_row
from ..errors import check_choice
from .cluster import Cluster
from .spec import MAX_LEVELS

WHOLE_CLUSTER = MAX_LEVELS + 1  # like any level above the highest, it has one domain
_NAMES = {"node": 0, "host": 0, "kubernetes.io/hostname": 0, "rack": 1, "block": 2}
_NAMES |= {"none": WHOLE_CLUSTER}


def level_named(name: object, own_names: Mapping[str, int]) -> int:
    """Finds a level by its number, by the name that the cluster's file gives it, or by ours."""
    text, names = re.sub(r"^(\d)\.0$", r"\1", str(name)), _NAMES | dict(own_names)
    if re.fullmatch("[0-9]", text):
        return int(text)
    check_choice("level", text, names)
    return names[text]


class Domains(PyTreeNode):
    """For each node, the first and the last node of its domain."""

    first: Int[Array, " nodes"]
    last: Int[Array, " nodes"]

    @staticmethod
    def at(cluster: Cluster, level: Int[Array, ""]) -> "Domains":
        links, node = cluster.topology.link_above, jnp.arange(cluster.num_nodes, dtype=jnp.int32)
        link = get_row(links, jnp.minimum(level, len(links) - 1)) * (level < len(links))
        return Domains(
            lax.cummax(jnp.where(link != jnp.roll(link, 1), node, 0)),
            lax.cummin(jnp.where(link != jnp.roll(link, -1), node, len(node) - 1), reverse=True),
        )

    @property
    def is_first(self) -> Bool[Array, " nodes"]:
        """Marks one node of each domain, which stands for it."""
        return self.first == jnp.arange(len(self.first))

    def total(self, values: Array) -> Int[Array, "*rows nodes"]:
        """Gives each node the sum over its domain."""
        sums = jnp.cumsum(values, axis=-1, dtype=jnp.int32)
        return sums[..., self.last] - (sums - values)[..., self.first]
