"""The reverse process. In each step, one call of the denoiser scores the sizes of many jobs.

Some of those are then revealed: each takes its best size that still fits, and chooses its nodes.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from ....backend.lanes import is_serial, materialised, select, when
from ....backend.pytree import PyTreeNode
from ....backend.rows import first_true, gather, get_row, set_row
from ....backend.segments import running_sums
from ....learn.actor import Actor, Choices, pick, scores_of
from ....placement.forecast import pace_of
from ....sim.interface import Observation
from .conditions import Conditions
from .draft import Draft, Fabric
from .inputs import Features, Inputs, JobInputs, stacked
from .masking import MOST_MASKED, Behind, Masked
from .nodes import NodeNeed, node_features, take_from
from .sizes import KEEP, allowed_sizes, in_pools, pool_and_column, size_options

_RECORDED_NODES = 24  # choices of a node in one decision; training ignores any further ones
ByTurn = Bool[Array, " turns"]


class Scored(PyTreeNode):
    """What the denoiser last made of a job."""

    choice: Choices  # without the options' features, unless they are to be recorded
    gpus: Int[Array, "*turns options"]
    logits: Float[Array, "*turns options"]
    changes: Bool[Array, "*turns"]  # whether its choice would change the draft


class ReverseState(PyTreeNode):
    draft: Draft
    is_masked: ByTurn
    steps: Int[Array, ""]  # that are done
    nodes_chosen: Int[Array, ""]
    node_choices: Choices | None  # None outside training


@dataclass(frozen=True)
class Reverse:
    """One decision's reverse process."""

    actor: Actor
    observation: Observation
    fabric: Fabric
    masked: Masked
    behind: Behind
    goal: Features
    conditions: Conditions
    steps: int
    # The number of jobs that are revealed after each step. None: a step is as long as it can be.
    revealed_after: Int[Array, " steps"] | None
    by_confidence: bool  # if not, jobs are revealed in the queue's order

    def run(
        self, start: Draft, key: PRNGKeyArray | None, *, records: bool, steps: Array | None = None
    ) -> tuple[ReverseState, Any]:
        """Reveals all jobs, or stops after some steps. Also gives the choices, if it records."""
        Carry = tuple[Scored, ReverseState]

        def step(carry: Carry) -> Carry:
            scored, state = carry
            own_key, is_last = _folded(key, state.steps), state.steps == self.steps - 1
            scored, due = self._denoise(scored, state, own_key, records)
            # Only a job that changes the draft needs a turn of its own.
            state = state.replace(is_masked=state.is_masked & ~(due & ~scored.changes))
            due = is_last | (due & scored.changes)

            def reveal(carry: Carry) -> Carry:
                turn = first_true(carry[1].is_masked & due)
                return self._reveal(*carry, turn, own_key)

            scored, state = lax.while_loop(
                lambda carry: jnp.any(carry[1].is_masked & due), reveal, (scored, state)
            )
            return scored, state.replace(steps=state.steps + 1)

        zero, most = jnp.int32(0), self.steps if steps is None else steps
        like = jax.eval_shape(lambda: self._score(start, zero, None, records))
        record = self._blank_record(start, like.choice.inputs) if records else None
        first = ReverseState(start, jnp.arange(MOST_MASKED) < self.masked.count, zero, zero, record)
        scored, last = lax.while_loop(
            lambda carry: carry[1].is_masked.any() & (carry[1].steps < most),
            step,
            (_blank(like, MOST_MASKED), first),
        )
        if not records:
            return last, None
        inputs = scored.choice.inputs.replace(slot=self.masked.slots, gpus=scored.gpus)
        return last, (scored.choice.replace(inputs=inputs), last.node_choices)

    def _job(self, turn: Array) -> JobInputs:
        return JobInputs.of(self.observation, turn, get_row(self.masked.slots, turn))

    def _score(self, draft: Draft, turn: Array, key: PRNGKeyArray | None, records: bool) -> Scored:
        seen, job, behind = self.observation, self._job(turn), get_row(self.behind, turn)
        sizes = size_options(seen, self.fabric, draft, job, behind, self.masked, self.goal)
        inputs = Inputs(sizes.context, sizes.features, self.conditions.of_job(seen, job), "sizes")
        logits = scores_of(self.actor, self.actor.params, Choices(inputs, sizes.gpus > 0, turn))
        inputs = inputs if records else inputs.replace(options=None)
        return self._chosen(draft, job, inputs, sizes.gpus, materialised(logits, turn), key)

    def _chosen(
        self, draft: Draft, job: JobInputs, inputs: Inputs, gpus: Array, logits: Array, key: Any
    ) -> Scored:
        allowed = allowed_sizes(self.observation, draft, job, gpus)
        option = pick(logits, allowed, _folded(key, job.turn))
        has_or_gets = (get_row(gpus, option) > 0) | (get_row(draft.gpus, job.turn) > 0)
        return Scored(
            Choices(inputs, allowed, option), gpus, logits, (option != KEEP) & has_or_gets
        )

    def _denoise(
        self, scored: Scored, state: ReverseState, key: PRNGKeyArray | None, records: bool
    ) -> tuple[Scored, ByTurn]:
        """Scores the masked jobs, all against the same draft, and marks those to reveal now."""
        turns, asked, most = jnp.arange(MOST_MASKED), state.is_masked, self._most_changes(state)
        if self.revealed_after is not None:
            target = get_row(self.revealed_after, state.steps)
            asked &= self.by_confidence | (turns < target)

        def score(turn: Array) -> Scored:
            return self._score(state.draft, turn, key, records)

        def score_next(carry: tuple[Array, Array, Scored]) -> tuple[Array, Array, Scored]:
            turn, changes, scored = carry
            row, following = score(turn), first_true(asked & (turns > turn))
            return following, changes + row.changes, set_row(scored, turn, row)

        if is_serial():  # a CPU core skips the jobs that this step will not reveal
            start = (first_true(asked), jnp.int32(0), scored)
            end, _, scored = lax.while_loop(
                lambda carry: (carry[0] < MOST_MASKED) & (carry[1] < most), score_next, start
            )
            due = asked & (turns < end)
        else:
            scored = jax.vmap(select)(asked, jax.vmap(score)(turns), scored)
            changes = jnp.int32(asked & scored.changes)
            due = asked & (running_sums(changes) - changes < most)
        if self.by_confidence:
            due = _most_confident(scored, due, self.masked.count - target)
        return scored, due

    def _most_changes(self, state: ReverseState) -> Int[Array, ""]:
        """Spreads the changes that are sure to come, of new and evicted jobs, over the steps."""
        if self.revealed_after is not None:
            return jnp.array(MOST_MASKED, jnp.int32)
        seen, left = self.observation, self.steps - state.steps
        wants = gather(seen.is_new | (seen.gpus > 0), self.masked.slots) & (state.draft.gpus == 0)
        sure = jnp.maximum(jnp.sum(wants & state.is_masked, dtype=jnp.int32), 1)
        return jnp.asarray(jnp.where(left > 1, -(-sure // left), MOST_MASKED), jnp.int32)

    def _need(self, job: JobInputs, gpus: Array, option: Array) -> NodeNeed:
        seen = self.observation
        in_pool = get_row(in_pools(seen.cluster), pool_and_column(seen, option)[0]) & job.may_use
        pace = pace_of(seen, job.slot, gpus)
        return NodeNeed(gpus, gpus, in_pool, pace, jnp.full(len(in_pool), jnp.inf, jnp.float32))

    def _node_inputs(self, draft: Draft, job: JobInputs, sizes: Inputs, need: NodeNeed) -> Inputs:
        cluster = self.observation.cluster
        context = jnp.append(sizes.context, stacked(need.context(cluster.node_size)))
        features = node_features(cluster, self.fabric, draft, job, need, self.masked.count)
        return Inputs(context, features, sizes.conditions, "nodes")

    def _blank_record(self, draft: Draft, sizes: Inputs) -> Choices:
        def example(sizes: Inputs) -> Choices:
            job, zero = self._job(jnp.int32(0)), jnp.int32(0)
            need = self._need(job, zero, zero)
            return Choices(self._node_inputs(draft, job, sizes, need), need.in_pool, zero)

        blank: Choices = _blank(jax.eval_shape(example, sizes), _RECORDED_NODES)
        return blank

    def _reveal(
        self, scored: Scored, state: ReverseState, turn: Array, key: PRNGKeyArray | None
    ) -> tuple[Scored, ReverseState]:
        """Lets a job choose again among the sizes that still fit, and then take its nodes."""
        job, held, was = self._job(turn), state.draft.gpus, scored.choice
        inputs = get_row(was.inputs.replace(options=None), turn)
        own = self._chosen(
            state.draft, job, inputs, *get_row((scored.gpus, scored.logits), turn), key
        )
        option, changes = own.choice.chosen, own.changes
        allowed, chosen = set_row((was.allowed, was.chosen), turn, (own.choice.allowed, option))
        scored = scored.replace(choice=was.replace(allowed=allowed, chosen=chosen))
        need = self._need(job, get_row(own.gpus, option), option)

        draft = when(changes, lambda: state.draft.without(self.fabric, turn), state.draft)
        state, _ = lax.while_loop(
            lambda carry: carry[1].lacking > 0,
            lambda carry: self._take_node(*carry, job, inputs, key),
            (state.replace(draft=draft), need.replace(lacking=need.gpus * changes)),
        )
        traffic = (self.fabric, turn, need.pace, job.node_slowness)
        draft = when(changes, lambda: state.draft.with_traffic(*traffic), state.draft)
        # A job that was revealed, and has now been evicted, is masked again.
        is_masked = state.is_masked | ((held > 0) & (draft.gpus == 0))
        return scored, state.replace(draft=draft, is_masked=set_row(is_masked, turn, False))

    def _take_node(
        self,
        state: ReverseState,
        need: NodeNeed,
        job: JobInputs,
        sizes: Inputs,
        key: PRNGKeyArray | None,
    ) -> tuple[ReverseState, NodeNeed]:
        draft, number, cluster = state.draft, state.nodes_chosen, self.observation.cluster
        inputs = self._node_inputs(draft, job, sizes, need)
        allowed = need.in_pool & (draft.open_to(job.turn) > 0)
        choice = self.actor.choose(inputs, allowed, _folded(key, MOST_MASKED + number))
        draft, gpus = take_from(cluster, self.fabric, draft, job.turn, choice.chosen, need)
        if state.node_choices is not None:
            row = jnp.minimum(number, _RECORDED_NODES - 1)
            state = state.replace(node_choices=set_row(state.node_choices, row, choice))
        return state.replace(draft=draft, nodes_chosen=number + 1), need.replace(
            # Under vmap, an idle replica may find no GPU, and must not loop for ever.
            lacking=jnp.where(gpus > 0, need.lacking - gpus, 0),
            reach=jnp.minimum(need.reach, self.fabric.topology.bandwidth_from(choice.chosen)),
        )


def _most_confident(scored: Scored, among: ByTurn, but: Int[Array, ""]) -> ByTurn:
    """Marks all but so many of some jobs. Of equally confident ones, the earlier is marked."""
    logits = jnp.where(scored.choice.allowed, scored.logits, -jnp.inf)
    likeliest = jnp.nan_to_num(jax.nn.softmax(logits).max(axis=1))
    own, turns = jnp.round(likeliest * 1024), jnp.arange(len(among))
    is_behind = (own < own[:, None]) | ((own == own[:, None]) & (turns > turns[:, None]))
    return among & (jnp.sum(is_behind & among, axis=1) >= but)


def _blank(like: Any, rows: int) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros((rows, *leaf.shape), leaf.dtype), like)


def _folded(key: PRNGKeyArray | None, number: Array) -> PRNGKeyArray | None:
    return None if key is None else jax.random.fold_in(key, number)
