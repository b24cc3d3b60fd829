"""Records an episode in which an `Actor` explores: the costs of its steps, and its choices."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from ..backend.pytree import PyTreeNode
from ..backend.rows import get_row, update_rows
from ..errors import PolicyError
from ..sim.core import Episode, Sim, replica_key
from ..sim.interface import Decision, Observation, Policy, Services
from .actor import Actor, Choices, log_probabilities, of_chosen
from .buffer import Buffer
from .costs import backlog, critic_features, step_costs
from .episodes import EpisodePlan, Recorder, Totals, totals

_LEAST_CHANCE = 0.03  # that a choice is kept


class Explorer(Policy):
    """Lets an actor draw its choices, and keeps those of the last decision in its memory."""

    actor: Actor
    stream: Int[Array, ""]  # episodes with the same jobs explore differently
    horizon: Float[Array, ""]  # of the discount, which the critic's features depend on
    teacher: Policy | None = None  # if given, its choices are kept in place of the actor's

    def services(self) -> Services:
        return self.actor.services()

    def init(self, observation: Observation) -> Any:
        memories = self.actor.init(observation), self.teacher and self.teacher.init(observation)
        like = jax.eval_shape(self.decide, (*memories, None), observation, jax.random.key(0))
        return *memories, jax.tree.map(jnp.zeros_like, like[0][2])

    def decide(
        self, memory: Any, observation: Observation, key: PRNGKeyArray
    ) -> tuple[Any, Decision]:
        key, theirs = jax.random.fold_in(key, self.stream), memory[1]
        acted = self.actor.act(memory[0], observation, key)
        if not (isinstance(acted, tuple) and len(acted) == 3):
            raise PolicyError("act() must return a memory, a Decision and the choices")
        own, decision, choices = acted
        kinds = choices if isinstance(choices, tuple) else (choices,)
        if not all(isinstance(kind, Choices) for kind in kinds):
            raise PolicyError("the third result of act() must be what choose() returned")
        if self.teacher is not None:
            theirs, taught = self.teacher.decide(theirs, observation, key)
            labels = jax.tree.leaves(self.actor.label(choices, observation, taught))
            if [jnp.shape(label) for label in labels] != [kind.chosen.shape for kind in kinds]:
                raise PolicyError("label() must return one option for each choice")
            kinds = tuple(
                k.replace(chosen=jnp.int32(x)) for k, x in zip(kinds, labels, strict=True)
            )
        return (own, theirs, tuple(map(_in_rows, kinds))), decision


def _in_rows(choices: Choices) -> Choices:
    axes = choices.chosen.ndim
    rows: Choices = jax.tree.map(
        lambda leaf: jnp.reshape(leaf, (-1, *jnp.shape(leaf)[axes:])), choices
    )
    return rows


class Sample(PyTreeNode):
    """Recorded choices of one kind. Weighted, they stand for all that were made."""

    choices: Choices
    step: Int[Array, "*rows"]
    log_probability: Float[Array, "*rows"]
    weight: Float[Array, "*rows"]  # 0 in a row that is not used


class Steps(PyTreeNode):
    """The start of each step, and one more entry for the end of the episode."""

    time: Float[Array, "*steps"]  # infinite past the end
    features: Float[Array, "*steps features"]  # the critic's
    backlog: Float[Array, "*steps backlog"]
    cleared: Float[Array, "*steps backlog"]  # of it, in the step
    costs: Float[Array, "*steps 3"]


class Experience(PyTreeNode):
    steps: Steps
    samples: tuple[Sample, ...]
    totals: Totals
    priority_left: Float[Array, "*episodes"]  # the sum over the jobs that have not ended


Reservoir = tuple[Sample, Int[Array, ""]]  # and the number of choices that were offered to it


def _offer(
    actor: Actor, reservoir: Reservoir, choices: Choices, step: Array, due: Array, key: PRNGKeyArray
) -> Reservoir:
    """Adds a decision's choices to a sample, by reservoir sampling. Its last row is a bin.

    A choice that was nearly certain has nearly no gradient, so it is seldom kept, and then counts
    for more.
    """
    sample, offered = reservoir
    rows, is_real = len(sample.step) - 1, due & (choices.allowed.sum(axis=1) > 1)
    lot, place = jax.random.uniform(key, (2, len(is_real)))

    def judge(index: Array, _: Array) -> tuple[Array, Array]:
        choice = get_row(choices, index)
        return index, of_chosen(log_probabilities(actor, actor.params, choice), choice)

    log_probability = update_rows(is_real, judge, jnp.zeros_like(lot))
    chance = jnp.clip(2 * (1 - jnp.exp(log_probability)), _LEAST_CHANCE, 1)
    is_kept = is_real & (lot < chance) & (log_probability > -1e6)

    def keep(index: Array, _: Sample) -> tuple[Array, Sample]:
        number = offered + jnp.sum(is_kept & (jnp.arange(len(lot)) < index))
        drawn = (get_row(place, index) * (number + 1)).astype(jnp.int32)
        row = jnp.where(number < rows, number, jnp.minimum(drawn, rows))
        choice, likelihood, weight = get_row((choices, log_probability, 1 / chance), index)
        return row, Sample(choice, step, likelihood, weight)

    return update_rows(is_kept, keep, sample), offered + is_kept.sum(dtype=jnp.int32)


@dataclass(frozen=True)
class ExperienceRecorder(Recorder):
    """Gives the `Experience` of an episode under an `Explorer`."""

    size: int  # the rows of each sample, with its bin
    rows_per_job = 3

    def row(self, sim: Sim, plan: EpisodePlan, before: Episode, after: Episode) -> Steps:
        features = critic_features(sim.world, before, plan.policy.horizon)
        left = backlog(sim.world, before.state)
        cleared = left - backlog(sim.world, before.state, after.state)
        return Steps(before.now, features, left, cleared, step_costs(before.state, after.state))

    def merge(self, row: Steps, later: Steps) -> Steps:
        return row.replace(cleared=row.cleared + later.cleared, costs=row.costs + later.costs)

    def init(self, begun: Episode) -> list[Reservoir]:
        def blank(leaf: Array) -> Array:
            return jnp.zeros((self.size, *leaf.shape), leaf.dtype)

        zero, nothing = jnp.int32(0), jnp.float32(0)
        return [
            (jax.tree.map(blank, Sample(get_row(kind, zero), zero, nothing, nothing)), zero)
            for kind in begun.state.memory[2]
        ]

    def keep(
        self, kept: list[Reservoir], plan: Any, after: Episode, step: Array, decided: Any
    ) -> list[Reservoir]:
        key = jax.random.fold_in(replica_key(plan.seed, plan.replica), plan.policy.stream)
        keys = jax.random.split(jax.random.fold_in(key, step), len(kept))
        return [
            _offer(plan.policy.actor, kept[kind], choices, step, decided, keys[kind])
            for kind, choices in enumerate(after.state.memory[2])
        ]

    def result(
        self, ended: Episode, kept: list[Reservoir], rows: Steps, buffer: Buffer[Any, Steps]
    ) -> Experience:
        is_used = jnp.arange(self.size) < self.size - 1
        samples = tuple(
            sample.replace(
                step=sample.step // buffer.stride,
                weight=sample.weight * is_used * jnp.maximum(seen / (self.size - 1), 1),
            )
            for sample, seen in kept
        )
        time = jnp.where(jnp.arange(len(rows.time)) > buffer.used, jnp.inf, rows.time)
        left = jnp.where(ended.state.accounts.starts > 0, 0, ended.jobs.request.priority).sum()
        return Experience(rows.replace(time=time), samples, totals(ended), left)
