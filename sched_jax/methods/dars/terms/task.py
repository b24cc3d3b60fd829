"""Scheduling as a task for the trainers: the episodes to train on, and the loss of each."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from ....learn.episodes import Episodes, Plan, Totals, new_replicas, stacked
from ....learn.goals import Objective
from ....learn.nets.diffusion import DenoiseFn
from ....learn.unfinished import check_overflows, ranked_last
from ....policies.waterfill import Waterfill
from ....policies.weights import Params, Weights
from . import network
from .experience import Action, Experience
from .policy import Dars
from .recorders import RECORDED_JOBS, Explorer, Teacher, explore
from .view import View

# A percent of utility is about as hard to gain as this many of JCT, and so for bytes.
_UTILITY_WORTH, _BYTES_WORTH = 5.0, 0.5
_RACK_SHARE = 0.75  # of the cost of bytes; the rest is for those across nodes
# The shares of episodes that have a bandwidth weight above 0, and the scenario's own load.
_WEIGHTED_FOR_JCT, _WEIGHTED_FOR_UTILITY = 0.15, 0.8
_OWN_LOAD_SHARE = 0.5
_REWARD_PER_LOSS = 16.0  # brings the critics' values to about 1


@dataclass(frozen=True)
class Mix:
    """The goals and loads of training episodes."""

    utility_share: float
    bandwidth_weight: float | None  # None: drawn
    loads: tuple[float, float]  # the range of factors on the scenario's

    def draw(self, dars: Dars, seed: int, replicas: np.ndarray) -> Plan:
        uniform = np.array([np.random.default_rng([seed, i]).random(5) for i in replicas]).T
        is_utility = uniform[0] < self.utility_share
        weighted = uniform[1] < np.where(is_utility, _WEIGHTED_FOR_UTILITY, _WEIGHTED_FOR_JCT)
        weight = weighted * uniform[2]
        if self.bandwidth_weight is not None:
            weight = np.full_like(weight, self.bandwidth_weight)
        low, high = self.loads
        factor = np.where(uniform[3] < _OWN_LOAD_SHARE, 1, low * (high / low) ** uniform[4])
        policies = stacked(dars, len(replicas)).replace(
            objective=Objective(is_utility.astype(np.int32)), bandwidth_weight=np.float32(weight)
        )
        seeds = np.full(len(replicas), seed, np.uint32)
        return Plan(policies, seeds, replicas.astype(np.int32), factor.astype(np.float32))


class Scheduling:
    """The task of scheduling a cluster with DARS's network.

    Losses are relative to the teacher's mean metrics, so that objectives are comparable.
    """

    def __init__(
        self, episodes: Episodes, dars: Dars, rule: Waterfill, mix: Mix, seed: int
    ) -> None:
        self.episodes, self.dars, self.mix, self.seed = episodes, dars, mix, seed
        self.rule = rule
        self._typical: Totals | None = None

    def demonstrate(self, count: int) -> Experience:
        """Records episodes of the teacher, which also set the scale of all losses."""
        plans = self.mix.draw(self.dars, self.seed, np.arange(count))
        plans = plans.replace(policy=Teacher(plans.policy, stacked(self.rule, count)))
        record = self.episodes.record(plans)
        self._typical = jax.tree.map(lambda steps: steps[:, -1].mean(), record[2])
        return self._experience(plans.policy.dars, *record)

    def losses(self, goals: Dars, totals: Totals, *, additive: bool = False) -> np.ndarray:
        """Gives each episode's loss under its own goal.

        JCT counts by its logarithm, so that busy episodes do not outweigh the others, unless the
        loss must be `additive` over steps.
        """
        typical = self._typical
        assert typical is not None
        jct = totals.mean_jct / typical.mean_jct
        primary = np.where(
            goals.objective.index == 1,
            -_UTILITY_WORTH * totals.utility / typical.utility,
            jct if additive else np.log(jct),
        )
        racks = totals.cross_rack_bytes / (typical.cross_rack_bytes + 1)
        nodes = totals.cross_node_bytes / (typical.cross_node_bytes + 1)
        sent = _BYTES_WORTH * (_RACK_SHARE * racks + (1 - _RACK_SHARE) * nodes)
        return np.asarray((1 - goals.bandwidth_weight) * primary + goals.bandwidth_weight * sent)

    def paired_losses(self, pairs: Params, key: PRNGKeyArray) -> Float[Array, "pairs 2"]:
        count = len(pairs["log_spread"])
        plans = self.mix.draw(self.dars, self.seed, new_replicas(key, count).repeat(2))
        params = jax.tree.map(lambda array: np.reshape(array, (-1, *array.shape[2:])), pairs)
        totals = self.episodes.play(
            plans.replace(policy=plans.policy.replace(weights=Weights(params)))
        )
        check_overflows(totals, self.episodes.sim.window)
        losses = np.asarray(
            ranked_last(self.losses(plans.policy, totals).reshape(count, 2), totals)
        )
        losses = np.where(totals.faulty.reshape(count, 2), np.nan, losses)
        # Bytes vary far more than JCT does, and would drown it, so each kind of goal is rescaled.
        kinds = (2 * plans.policy.objective.index + (plans.policy.bandwidth_weight > 0))[::2]
        gaps = np.bincount(kinds, np.abs(losses[:, 0] - losses[:, 1]))[kinds]
        scale = gaps / np.bincount(kinds)[kinds]
        return jnp.asarray(losses / np.where(scale == 0, 1, scale)[:, None], jnp.float32)

    def collect(self, params: Params, key: PRNGKeyArray, episodes: int) -> Experience:
        dars = self.dars.replace(weights=Weights(params))
        plans = self.mix.draw(dars, self.seed, new_replicas(key, episodes))
        record = self.episodes.record(plans.replace(policy=Explorer(plans.policy)))
        return self._experience(plans.policy, *record)

    def _experience(self, goals: Any, record: Any, decided: Array, totals: Totals) -> Experience:
        view, sample = record
        by_step = jax.tree.map(np.transpose, totals)
        so_far = self.losses(goals, by_step, additive=True)
        at_end = ranked_last(so_far[-1], jax.tree.map(lambda steps: steps[-1], by_step))
        costs = np.diff(np.where(by_step.done, at_end, so_far).T, axis=1, prepend=0)
        count = view.members.count
        members = view.members.replace(count=np.minimum(count, RECORDED_JOBS), differentiable=True)
        experience = Experience(
            state=view.replace(members=members),
            action=sample,
            present=np.arange(sample.shape[2]) < count[:, :, None],
            reward=jnp.asarray(-_REWARD_PER_LOSS * costs, jnp.float32),
            goes_on=~totals.done,
            usable=decided & (count > 0),
        )
        on_device: Experience = jax.device_put(experience)
        return on_device

    def explore(self, params: Params, state: View, key: PRNGKeyArray) -> Action:
        return explore(self.dars, params, state, key)

    def denoiser(self, params: Params, state: View) -> DenoiseFn:
        return network.denoiser(params, state)

    def gaussian(self, params: Params, state: View) -> tuple[Action, Float[Array, " width"]]:
        return network.gaussian(params, state)

    def new_critic(self, key: PRNGKeyArray) -> Params:
        return network.initial_params(key)

    def value(self, critic: Params, state: View, action: Action) -> Float[Array, ""]:
        return network.value(critic, state, action)
