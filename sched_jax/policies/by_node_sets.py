"""Lets a policy that shares out a count of GPUs do so within each set of nodes.

It first decides on the whole cluster, and that stands if each set can hold what its jobs get. If
not, it is asked again for each crowded set, from the smallest up, on a cluster of just that set.
Those answers are the most that the jobs may have in a last decision on the whole cluster.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from ..backend.lanes import Flag, select, while_any
from ..backend.pytree import PyTreeNode
from ..backend.rows import first_best, gather, get_row
from ..backend.segments import segment_reduce
from ..sim.interface import Observation
from .grant import Grant
from .views import with_jobs

Memory = TypeVar("Memory")
_FIRST, _WHOLE, _DONE = -1, 0, -2  # in place of a set; set 0 has every node


class _Asking(PyTreeNode):
    node_set: Int[Array, ""]  # for which the policy is asked next
    memory: Any
    grant: Grant
    most: Int[Array, " slots"]
    is_settled: Bool[Array, " sets"]


def within_node_sets(
    allot: Callable[[Memory, Observation], tuple[Memory, Grant]],
    memory: Memory,
    seen: Observation,
    largest: Int[Array, " slots"],
) -> tuple[Memory, Grant]:
    """Gives the memory of the first decision, and counts that every set of nodes can hold.

    `largest` is the most that the policy would give each job.
    """
    cluster, nodes = seen.cluster, seen.request.nodes
    sets, is_within = cluster.node_sets, cluster.is_subset
    assert nodes is not None and sets is not None and is_within is not None
    capacity = jnp.sum(sets * cluster.has_gpu.sum(axis=1), axis=1)
    is_part = jnp.arange(len(sets)) != _WHOLE
    # A job with a choice of sets is counted in none of them.
    home = jnp.where((nodes.sets == nodes.sets[:, :1]).all(axis=1), nodes.sets[:, 0], _WHOLE)

    def is_crowded(gpus: Array) -> Bool[Array, " sets"]:
        own = segment_reduce("add", gpus * seen.present, home, len(sets))
        return (jnp.sum(own[:, None] * is_within, axis=0) > capacity) & is_part

    def members(asking: _Asking) -> Bool[Array, " slots"]:
        return seen.present & gather(get_row(is_within.T, jnp.maximum(asking.node_set, 0)), home)

    def view(asking: _Asking) -> Observation:
        shown, most = members(asking) & (asking.most > 0), asking.most
        own = with_jobs(seen, shown, shown & (seen.gpus <= most), most)
        has_gpu = cluster.has_gpu & get_row(sets, jnp.maximum(asking.node_set, 0))[:, None]
        is_new = seen.is_new & (asking.node_set == _FIRST)
        return own.replace(cluster=cluster.with_gpus(has_gpu), is_new=is_new)

    traced_once = jax.jit(lambda memory, view: _firm(*allot(memory, view)))

    def turn(asking: _Asking, due: Flag) -> _Asking:
        remembered, grant = traced_once(asking.memory, view(asking))
        is_first = asking.node_set == _FIRST
        most = jnp.where(members(asking) & ~is_first, grant.gpus * (asking.most > 0), asking.most)
        is_settled = asking.is_settled | (jnp.arange(len(sets)) == asking.node_set)
        is_next = is_crowded(most) & ~is_settled
        following = jnp.where(is_next.any(), first_best(is_next, -capacity), _WHOLE)
        is_done = jnp.where(is_first, ~is_crowded(grant.gpus).any(), asking.node_set == _WHOLE)
        kept = select(is_first, grant, asking.grant)
        after = _Asking(
            jnp.where(is_done, _DONE, following),
            select(is_first, remembered, asking.memory),
            grant.replace(
                gpus=jnp.minimum(grant.gpus, most),
                wake_after=jnp.minimum(grant.wake_after, kept.wake_after),
                queue=kept.queue,
            ),
            most,
            is_settled,
        )
        return select(due, after, asking)

    start = _Asking(jnp.int32(_FIRST), memory, Grant(largest), largest, jnp.zeros(len(sets), bool))
    like = jax.eval_shape(traced_once, memory, view(start))[1]
    start = start.replace(grant=jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like))
    last = while_any(lambda asking: asking.node_set != _DONE, turn, start)
    return last.memory, last.grant


def _firm(memory: Memory, grant: Grant) -> tuple[Memory, Grant]:
    """Gives a grant the types that a loop can carry."""
    wake_after = jnp.asarray(grant.wake_after, jnp.float32)
    return memory, grant.replace(gpus=jnp.int32(grant.gpus), wake_after=wake_after)
