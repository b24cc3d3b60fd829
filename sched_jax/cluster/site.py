"""A site's rules for who runs first, as arrays. Each is None where the site has no such rule."""

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

from ..backend.pytree import PyTreeNode

ANY_USER = -1


class Accounts(PyTreeNode):
    """The tree of fair shares. Its leaves are the associations: each is a user in an account."""

    account: Int[Array, " leaves"]  # as in a job's request; -1 for a leaf that has no jobs
    user: Int[Array, " leaves"]  # or `ANY_USER`
    # From the top down, the branch that each leaf is on, and that branch's part of the shares of
    # its siblings. Branches are numbered within their level, and are -1 below a leaf's own.
    branch: Int[Array, "levels leaves"]
    share: Float[Array, "levels leaves"]
    is_real: Bool[Array, " leaves"]  # the others only pad the arrays


class Partitions(PyTreeNode):
    """The partitions, and last one with every node, for the jobs that are in none."""

    tier: Int[Array, " partitions"]
    factor: Float[Array, " partitions"]  # of priority, from 0 to 1
    has_node: Bool[Array, "partitions nodes"]


class Preemption(PyTreeNode):
    """Which class of job may stop which. A job's class is its QOS, or else its partition."""

    may_stop: Bool[Array, "classes classes"]
    rank: Int[Array, " classes"]  # jobs of a lower one are stopped first
    by_partition: bool = struct.field(pytree_node=False)


class Blocks(PyTreeNode):
    """Groups of nodes that a job stays inside. Each larger block is a run of base blocks."""

    base: Int[Array, " nodes"]  # each node's base block, or `count` if it is in none
    count: int = struct.field(pytree_node=False)
    sizes: tuple[int, ...] = struct.field(pytree_node=False)  # in nodes, from the base block up


class Site(PyTreeNode):
    accounts: Accounts | None = None
    partitions: Partitions | None = None
    qos_factor: Float[Array, " qos"] | None = None  # of priority, from 0 to 1
    preemption: Preemption | None = None
    node_rank: Int[Array, " nodes"] | None = None  # nodes of a lower one are used first
    blocks: Blocks | None = None
    clock: Float[Array, ""] | float = 0.0  # the seconds past the full hour at time 0

    def padded(self, nodes: int) -> "Site":
        """Adds nodes that are in no partition and no block, up to so many in all."""

        def grown(array: Array, fill: int = 0) -> Array:
            more = [(0, 0)] * (array.ndim - 1) + [(0, nodes - array.shape[-1])]
            return jnp.pad(array, more, constant_values=fill)

        partitions, blocks = self.partitions, self.blocks
        return self.replace(
            partitions=partitions and partitions.replace(has_node=grown(partitions.has_node)),
            node_rank=None if self.node_rank is None else grown(self.node_rank),
            blocks=blocks and blocks.replace(base=grown(blocks.base, blocks.count)),
        )
