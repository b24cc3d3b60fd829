"""Joins simulators into one batch, padding the smaller clusters."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from ..cluster.cluster import Cluster, Topology
from ..errors import InputError
from .core import Sim

Tree = TypeVar("Tree")

_TRICKLE = 1.0  # bytes a second, on links that only pad: never the widest, and safe to divide by


def stack(items: Sequence[Tree]) -> Tree:
    """Joins simulators, policies or other pytrees along a new leading axis, for `jax.vmap`.

    Args:
        items: Pytrees of one structure. Simulators may differ in bandwidths, load, physics and
            the numbers of nodes, racks and GPUs; the smaller clusters are then padded.

    Returns:
        One pytree, each of whose arrays has a row for each item.
    """
    trees: list[Any] = list(items)
    if not trees:
        raise InputError("stack needs at least one item")
    if all(isinstance(tree, Sim) for tree in trees):
        trees = _with_equal_laws(_alike(trees))
    first = form_of(trees[0])
    for number, tree in enumerate(trees):
        if form_of(tree) != first:
            raise InputError(
                f"cannot stack items 0 and {number}: they differ in {_difference(trees[0], tree)}, "
                "which changes the compiled program"
            )
    return cast(Tree, jax.tree.map(_stacked, *trees))


def _stacked(*leaves: Any) -> jax.Array:
    # NumPy joins a thousand arrays at once, where JAX would compile a program for it.
    if any(isinstance(leaf, jax.core.Tracer) or _is_key(leaf) for leaf in leaves):
        return jnp.stack(leaves)
    with jax.enable_x64(False):
        return jnp.asarray(np.stack(leaves))


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def form_of(tree: Any) -> Any:
    """Gives what pytrees must have in common to share a compiled program."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(np.shape(leaf) for leaf in leaves)


def _difference(one: Any, other: Any, name: str = "") -> str:
    """Names the first field in which two pytrees have other shapes or static values."""
    if type(one) is type(other) and hasattr(one, "__dataclass_fields__"):
        for key, field in one.__dataclass_fields__.items():
            own, theirs = getattr(one, key), getattr(other, key)
            if not field.metadata.get("pytree_node", True):
                if own != theirs:
                    return f"{name}{key} ({own!r} and {theirs!r})"
            elif form_of(own) != form_of(theirs):
                return _difference(own, theirs, f"{name}{key}.")
    return f"the kind or shape of {name.rstrip('.') or 'their contents'}"


def _alike(sims: list[Sim]) -> list[Sim]:
    worlds = [sim.world for sim in sims]
    clusters = [world.cluster for world in worlds]
    if any(cluster.has_gpu.ndim > 2 for cluster in clusters):
        return sims  # batches already
    if any(cluster.topology.measured is not None for cluster in clusters):
        clusters = [_with_matrix(cluster) for cluster in clusters]
    if any(form_of(cluster) != form_of(clusters[0]) for cluster in clusters):
        clusters = _padded(clusters)
    # The widest range of sizes, and the most seats for servers, also suit the others.
    sizes = {key: max(getattr(world, key) for world in worlds) for key in ("num_sizes", "seats")}
    return [
        sim.replace(world=sim.world.replace(cluster=cluster, **sizes))
        for sim, cluster in zip(sims, clusters, strict=True)
    ]


def _with_equal_laws(sims: list[Any]) -> list[Any]:
    """Pads the laws of generated jobs' nodes, with empty sets and with sizes that no job has."""
    laws: list[Any] = [getattr(getattr(sim.source, "terms", None), "nodes", None) for sim in sims]
    if any(law is None for law in laws) or all(form_of(law) == form_of(laws[0]) for law in laws):
        return sims

    shapes = jax.tree.map(lambda *tables: np.max([*map(np.shape, tables)], axis=0), *laws)

    def padded(table: Any, shape: Any) -> Any:
        return np.pad(table, [(0, more) for more in shape - table.shape])

    def with_law(sim: Any) -> Any:
        terms = sim.source.terms
        terms = terms.replace(nodes=jax.tree.map(padded, terms.nodes, shapes))
        return sim.replace(source=sim.source.replace(terms=terms))

    return [*map(with_law, sims)]


def _with_matrix(cluster: Cluster) -> Cluster:
    """A matrix whose entries cap nothing stands in for none."""
    if cluster.topology.measured is not None:
        return cluster
    uncapped = np.where(np.eye(cluster.num_nodes, dtype=bool), 0, np.inf).astype(np.float32)
    return cluster.replace(topology=cluster.topology.replace(measured=uncapped))


def _padded(clusters: list[Cluster]) -> list[Cluster]:
    """Adds nodes without GPUs, in a last rack and on a last link of their own."""
    nodes, bays = np.max([cluster.has_gpu.shape for cluster in clusters], axis=0)
    levels = max(len(cluster.topology.link_above) for cluster in clusters)
    links = max(len(cluster.topology.capacity) for cluster in clusters) + 1
    sizes = max(len(cluster.fewest_nodes) for cluster in clusters)
    racks = max(cluster.num_racks + (cluster.num_nodes < nodes) for cluster in clusters)
    sets = max(0 if own.node_sets is None else len(own.node_sets) for own in clusters)
    pool = max(cluster.largest_pool for cluster in clusters)

    def grown(array: Any, *shape: int, fill: float = 0) -> Any:
        more = [(0, wanted - side) for wanted, side in zip(shape, array.shape, strict=True)]
        return np.pad(np.asarray(array), more, constant_values=fill)

    def pad(cluster: Cluster) -> Cluster:
        own = cluster.topology
        if cluster.node_sets is not None:
            cluster = cluster.with_node_sets(grown(cluster.node_sets, sets, nodes))
        return cluster.replace(
            site=None if cluster.site is None else cluster.site.padded(nodes),
            has_gpu=grown(cluster.has_gpu, nodes, bays),
            gpu_type=grown(cluster.gpu_type, nodes),
            cpus=grown(cluster.cpus, nodes),
            memory_gb=grown(cluster.memory_gb, nodes),
            rack=grown(cluster.rack, nodes, fill=racks - 1),
            # On a level that a cluster lacks, all its nodes hang on one link, which no job crosses.
            topology=Topology(
                grown(own.inside_node, nodes, fill=_TRICKLE),
                grown(own.link_above, levels, nodes, fill=links - 1),
                grown(own.capacity, links, fill=_TRICKLE),
                None if own.measured is None else grown(own.measured, nodes, nodes),
            ),
            fewest_nodes=grown(cluster.fewest_nodes, sizes, fill=np.max(cluster.fewest_nodes)),
            most_gpus_under_link=grown(cluster.most_gpus_under_link, levels, fill=sizes),
            num_racks=int(racks),
            largest_pool=pool,
            is_real=np.arange(nodes) < cluster.num_nodes,
        )

    return [pad(cluster) for cluster in clusters]
