"""The reverse process: it reveals the masked jobs in turn, each by a size and then its nodes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int, PRNGKeyArray

from ....backend.lanes import select, when
from ....backend.pytree import PyTreeNode
from ....backend.rows import get_row, set_row
from ....learn.actor import Actor, Choices
from ....placement.forecast import pace_of
from ....sim.interface import Observation
from .draft import FREE, Draft, Fabric
from .inputs import Features, Inputs, JobInputs, stacked
from .masking import MOST_MASKED, Behind, Masked
from .nodes import NodeNeed, node_features, take_from
from .sizes import Sizes, allowed_sizes, in_pools, size_options

_RECORDED_NODES = 24  # choices of a node in one decision; training ignores any further ones


class ReverseState(PyTreeNode):
    # The allocation so far comes last. If a step reveals several jobs, it is preceded by the
    # allocation that the denoiser is shown, which lacks the other jobs of that step.
    drafts: tuple[Draft, ...]
    nodes_chosen: Int[Array, ""]
    record: Any  # the choices of sizes and of nodes, or None outside training


@dataclass(frozen=True)
class Reverse:
    """One decision's reverse process."""

    actor: Actor
    observation: Observation
    fabric: Fabric
    masked: Masked
    behind: Behind
    goal: Features
    # Marks the turns that begin a step. None means that each job has a step of its own.
    begins_step: Bool[Array, " turns"] | None

    def run(
        self, start: Draft, key: PRNGKeyArray | None, *, records: bool, turns: Array | None = None
    ) -> tuple[Draft, Any]:
        """Reveals all jobs, or the first `turns`. Gives the allocation and the choices made."""
        record = self._blank_record(start) if records else None

        def take_turn(turn: Array, progress: ReverseState) -> ReverseState:
            if self.begins_step is None:
                return self._reveal(progress, turn, key)
            shown = select(get_row(self.begins_step, turn), *progress.drafts[::-1])
            after = self._reveal(progress.replace(drafts=(shown, progress.drafts[1])), turn, key)
            return after.replace(drafts=(shown, after.drafts[1]))

        first = ReverseState(
            (start,) * (1 if self.begins_step is None else 2), jnp.int32(0), record
        )
        last = lax.fori_loop(0, self.masked.count if turns is None else turns, take_turn, first)
        return last.drafts[-1], last.record

    def _sizes(self, shown: Draft, turn: Array) -> tuple[JobInputs, Sizes]:
        job = JobInputs.of(self.observation, turn, get_row(self.masked.slots, turn))
        about = (get_row(self.behind, turn), self.masked.count, self.goal)
        return job, size_options(self.observation, self.fabric, shown, job, *about)

    def _need(self, job: JobInputs, sizes: Sizes, option: Array) -> NodeNeed:
        gpus, pool = get_row((sizes.gpus, sizes.pool), option)
        in_pool = get_row(in_pools(self.observation.cluster), pool)
        pace = pace_of(self.observation, job.slot, gpus)
        return NodeNeed(gpus, gpus, in_pool, pace, jnp.full(len(in_pool), jnp.inf, jnp.float32))

    def _node_inputs(self, shown: Draft, job: JobInputs, sizes: Sizes, need: NodeNeed) -> Inputs:
        cluster = self.observation.cluster
        context = jnp.append(sizes.context, stacked(need.context(cluster.node_size)))
        features = node_features(cluster, self.fabric, shown, job, need, self.masked.count)
        return Inputs(context, features, "nodes")

    def examples(self, draft: Draft) -> tuple[Inputs, Inputs]:
        """Gives the inputs of a choice of each kind, for their shapes."""
        job, sizes = self._sizes(draft, jnp.int32(0))
        nodes = self._node_inputs(draft, job, sizes, self._need(job, sizes, jnp.int32(0)))
        return Inputs(sizes.context, sizes.features, "sizes"), nodes

    def _blank_record(self, draft: Draft) -> tuple[Choices, ...]:
        def blank(like: Inputs, rows: int) -> Choices:
            inputs = jax.tree.map(lambda leaf: jnp.zeros((rows, *leaf.shape), leaf.dtype), like)
            allowed = jnp.zeros((rows, like.options.shape[1]), bool)
            return Choices(inputs, allowed, jnp.zeros(rows, jnp.int32))

        kinds = jax.eval_shape(self.examples, draft)
        return tuple(map(blank, kinds, (MOST_MASKED, _RECORDED_NODES)))

    def _reveal(
        self, progress: ReverseState, turn: Array, key: PRNGKeyArray | None
    ) -> ReverseState:
        seen, draft = self.observation, progress.drafts[-1]
        job, sizes = self._sizes(progress.drafts[0], turn)
        in_use = jnp.sum(seen.cluster.has_gpu.T & (draft.turn != FREE))
        others_run = in_use > get_row(draft.gpus, turn)
        allowed = allowed_sizes(seen.cluster, draft, job, sizes, others_run)
        inputs = Inputs(sizes.context, sizes.features, "sizes")
        choice = self.actor.choose(inputs, allowed, _folded(key, turn))
        progress = _recorded(progress, 0, turn, choice)
        need = self._need(job, sizes, choice.chosen)
        changes = ~get_row(sizes.is_keep, choice.chosen)
        changes &= (need.gpus > 0) | (get_row(draft.gpus, turn) > 0)

        def update(progress: ReverseState, change: Callable[[Draft], Draft]) -> ReverseState:
            drafts = when(changes, lambda: tuple(map(change, progress.drafts)), progress.drafts)
            return progress.replace(drafts=drafts)

        progress = update(progress, lambda draft: draft.without(self.fabric, turn))
        progress, _ = lax.while_loop(
            lambda carry: carry[1].lacking > 0,
            lambda carry: self._take_node(*carry, job, sizes, key),
            (progress, need.replace(lacking=need.gpus * changes)),
        )
        traffic = (self.fabric, turn, need.pace, job.node_slowness)
        return update(progress, lambda draft: draft.with_traffic(*traffic))

    def _take_node(
        self,
        progress: ReverseState,
        need: NodeNeed,
        job: JobInputs,
        sizes: Sizes,
        key: PRNGKeyArray | None,
    ) -> tuple[ReverseState, NodeNeed]:
        *shown, draft = progress.drafts
        inputs = self._node_inputs(progress.drafts[0], job, sizes, need)
        allowed = need.in_pool & (draft.open_to(job.turn) > 0)
        number = progress.nodes_chosen
        choice = self.actor.choose(inputs, allowed, _folded(key, MOST_MASKED + number))
        node = choice.chosen
        draft, gpus = take_from(self.fabric, draft, job.turn, node, need.lacking)
        shown = [take_from(self.fabric, other, job.turn, node, gpus)[0] for other in shown]
        progress = _recorded(progress, 1, jnp.minimum(number, _RECORDED_NODES - 1), choice)
        return progress.replace(drafts=(*shown, draft), nodes_chosen=number + 1), need.replace(
            # Under vmap, an idle replica may find no GPU, and must not loop for ever.
            lacking=jnp.where(gpus > 0, need.lacking - gpus, 0),
            reach=jnp.minimum(need.reach, self.fabric.topology.bandwidth_from(node)),
        )


def _folded(key: PRNGKeyArray | None, number: Array) -> PRNGKeyArray | None:
    return None if key is None else jax.random.fold_in(key, number)


def _recorded(progress: ReverseState, kind: int, row: Array, choice: Choices) -> ReverseState:
    if progress.record is None:
        return progress
    record = list(progress.record)
    record[kind] = set_row(record[kind], row, choice)
    return progress.replace(record=tuple(record))
