"""Policies for training, which keep their last view and sample beside their memory."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PRNGKeyArray

from ....backend.rows import get_row
from ....policies.knapsack import work_left
from ....policies.waterfill import Waterfill
from ....policies.weights import Params, Weights
from ....sim.interface import Decision, Observation, Policy, Services
from . import network
from .network import Rows
from .policy import Dars, TermsMemory
from .projection import NUM_TERMS, Terms, encode
from .view import Standing, View

RECORDED_JOBS = 32  # the first in the queue at each decision, since gradients cost in proportion
_BY_JOB = ("jobs", "held", "type_speed")
_EXPLORATION = 0.2  # added to a diffusion sample, since a cloned one hardly varies


def explore(dars: Dars, params: Params, view: View, key: PRNGKeyArray) -> Rows:
    shape = (dars.draws + 1, len(view.jobs), NUM_TERMS + len(view.node_type))
    noise = jax.random.normal(key, shape)
    if dars.sampler == "gaussian":
        mean, log_std = network.gaussian(params, view)
        return mean + jnp.exp(log_std) * noise[0]
    return dars.replace(weights=Weights(params)).sample(view, noise[1:]) + _EXPLORATION * noise[0]


class Explorer(Policy):
    """A policy that runs DARS with new noise at every decision, and records what it sampled."""

    dars: Dars

    def services(self) -> Services:
        return self.dars.services()

    def init(self, observation: Observation) -> Any:
        memory = self.dars.init(observation)
        like = jax.eval_shape(self.decide, (memory,), observation, jax.random.key(0))
        return memory, jax.tree.map(jnp.zeros_like, like[0][1])

    def decide(
        self, memory: Any, observation: Observation, key: PRNGKeyArray
    ) -> tuple[Any, Decision]:
        memory, view, standing = self.dars.look(memory[0], observation, key)
        sample, decision = self._act(memory, observation, view, standing, key)
        by_job = {name: getattr(view, name)[:RECORDED_JOBS] for name in _BY_JOB}
        return (memory, (view.replace(**by_job), sample[:RECORDED_JOBS])), decision

    def _act(
        self,
        memory: TermsMemory,
        seen: Observation,
        view: View,
        standing: Standing,
        key: PRNGKeyArray,
    ) -> tuple[Rows, Decision]:
        sample = explore(self.dars, self.dars.params, view, key)
        return sample, self.dars.carry_out(memory, seen, standing, sample)


class Teacher(Explorer):
    """A policy that decides as `waterfill` does, and records that as a sample of DARS's.

    The rule's knobs become the sample's terms, and the nodes that it chose the affinities.
    """

    rule: Waterfill

    def _act(
        self,
        memory: TermsMemory,
        seen: Observation,
        view: View,
        standing: Standing,
        key: PRNGKeyArray,
    ) -> tuple[Rows, Decision]:
        rule, queue, work = self.rule, memory.queue, work_left(seen)
        rule = rule.replace(priority_exponent=jnp.maximum(rule.priority_exponent, view.goal[1]))
        decision = rule.decide(queue, seen, key)[1]

        positions = jnp.arange(len(view.jobs))

        def row(position: Array, slot: Array) -> Array:
            left, priority = get_row((work, seen.request.priority), slot)
            terms = Terms(
                # Only differences matter, and this centres them.
                weight=rule.log_weight(position / queue.length, left, priority)
                + rule.rank_exponent,
                tight=2.0,
                close=4.0 * self.dars.topology,
                roomy=4.0 * self.dars.topology,
                tidy=-0.1,
                change=jnp.log1p(rule.keep_bonus),
                spread=-jnp.log1p(-rule.spread_discount),
                ragged=0.03,
                past_room=view.goal[2],
                traffic=rule.traffic_penalty,
                reserve=0.005,
            )
            return encode(terms, (decision.gpu_job == slot).mean(axis=1))

        return view.members.map(row, positions, queue.order[: len(positions)]), decision
