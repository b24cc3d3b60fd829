"""Which nodes Slurm gives a job, after its `select/cons_tres` and `topology/block`."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from ..backend.pytree import PyTreeNode
from ..backend.rows import first_best, gather, get_row, is_ahead
from ..backend.segments import segment_reduce
from ..cluster.site import Blocks, Site

Free = Int[Array, " nodes"]  # the GPUs that a job could have on each node


class Shape(PyTreeNode):
    """What a job asks for: so many GPUs on just so many nodes, in parts as equal as can be."""

    gpus: Int[Array, ""]
    nodes: Int[Array, ""]
    most: Int[Array, ""]  # on one node
    heeds_blocks: Bool[Array, ""]

    @staticmethod
    def of(gpus: Array, nodes: Array, most: Array, size: Free, site: Site, bays: int) -> "Shape":
        """A job that names no number of nodes, and so has 0, takes the fewest of this size."""
        each = jnp.arange(bays, 0, -1, dtype=jnp.int32)
        count = jnp.sum(size == each[:, None], axis=1, dtype=jnp.int32)
        lacking = gpus - (jnp.cumsum(count * each) - count * each)
        fewest = jnp.maximum(jnp.clip(-(-lacking // each), 0, count).sum(), 1)
        even = Shape(gpus, fewest, -(-gpus // fewest), jnp.bool(False))
        most = jnp.where(nodes > 0, most, jnp.where(even.fits(size, Site(), bays), even.most, bays))
        shape = Shape(gpus, jnp.where(nodes > 0, nodes, fewest), most, jnp.bool(True))
        if site.blocks is None:
            return shape
        # Slurm would have refused a job that no block can hold, so this one must have been exempt.
        return shape.replace(heeds_blocks=shape.fits(size, site, bays))

    @property
    def fewest(self) -> Int[Array, ""]:
        """The fewest GPUs that a node must give, if the others give the most."""
        return self.gpus - (self.nodes - 1) * self.most

    def fits(self, free: Free, site: Site, bays: int) -> Bool[Array, ""]:
        each = jnp.arange(1, bays + 1, dtype=jnp.int32)
        having = jnp.sum(self._offered(free, site) >= each[:, None], axis=1, dtype=jnp.int32)
        largest_parts = jnp.where(each <= self.most, jnp.minimum(having, self.nodes), 0).sum()
        return (having[0] >= self.nodes) & (largest_parts >= self.gpus)

    def chosen(self, free: Free, site: Site) -> Bool[Array, " nodes"]:
        """Takes the nodes of the lowest weight that can give the job the most GPUs.

        Among equals it takes the tightest run of consecutive nodes, or else the longest runs.
        """
        free = self._offered(free, site)
        merit = jnp.minimum(free, self.most)
        if site.node_rank is not None:  # unequal parts may add up only on the emptiest nodes
            merit -= site.node_rank * (free.max() + 1) * (self.nodes * self.most == self.gpus)
        is_edge = (merit != jnp.roll(merit, 1)) | (free == 0)
        run = jnp.cumsum(is_edge, dtype=jnp.int32)
        length = gather(segment_reduce("add", jnp.int32(free > 0), run, len(run) + 1), run)
        node = jnp.arange(len(free), dtype=jnp.int32)

        def take_run(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            chosen, lacking = carry
            tightness = jnp.where(length >= lacking, 2**30 - length, length)
            first = first_best((free > 0) & ~chosen, merit, tightness)
            count = jnp.where(
                first < len(free), jnp.minimum(get_row(length, first), lacking), lacking
            )
            return chosen | ((node >= first) & (node < first + count)), lacking - count

        start = (jnp.zeros(len(free), bool), self.nodes)
        chosen: Array = lax.while_loop(lambda carry: carry[1] > 0, take_run, start)[0]
        return chosen

    def parts(self, free: Free, chosen: Bool[Array, " nodes"]) -> Free:
        """Gives each chosen node one GPU, and the first ones as many more as they may have."""
        more = jnp.where(chosen, jnp.minimum(free, self.most) - 1, 0)
        return chosen + jnp.clip(self.gpus - self.nodes - (jnp.cumsum(more) - more), 0, more)

    def _offered(self, free: Free, site: Site) -> Free:
        """Leaves out the nodes that have too few GPUs free, and those outside the best block."""
        free = jnp.where(free >= self.fewest, free, 0)
        if site.blocks is None:
            return free
        return free * (_in_best_block(site.blocks, free > 0, self.nodes) | ~self.heeds_blocks)


def _in_best_block(
    blocks: Blocks, eligible: Bool[Array, " nodes"], nodes: Int[Array, ""]
) -> Bool[Array, " nodes"]:
    """Finds the fullest block of the smallest size that holds a job, in the fewest of its parts."""
    sizes = jnp.array(blocks.sizes, jnp.int32)
    level = jnp.sum(sizes < nodes)
    part_size = get_row(sizes, jnp.maximum(level - 1, 0))
    # A job that is larger than every block may take its parts from anywhere.
    parts_in_block = jnp.where(level < len(sizes), get_row(sizes, level) // part_size, blocks.count)
    part_of_node = blocks.base // (part_size // blocks.sizes[0])
    eligible &= blocks.base < blocks.count
    offered = segment_reduce("add", jnp.int32(eligible), part_of_node, blocks.count)
    part = jnp.arange(blocks.count, dtype=jnp.int32)
    block = part // parts_in_block
    are_siblings = block == block[:, None]
    better = are_siblings & is_ahead((offered, -part), (offered[:, None], -part[:, None]))
    is_used = better.sum(axis=1) < -(-nodes // part_size)
    total = jnp.where(are_siblings & is_used, offered, 0).sum(axis=1)
    best = first_best(total >= nodes, -total)
    return eligible & gather(is_used & (block == best // parts_in_block), part_of_node)
