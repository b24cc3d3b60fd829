"""One cluster as a reinforcement-learning environment, in pure functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, PRNGKeyArray

from ..backend.lanes import Flag, select, when, while_any
from ..backend.pytree import PyTreeNode
from ..errors import InputError
from ..policies.grant import Grant
from ..policies.queue import Queue
from ..policies.tasks import Shares, hand_out
from ..scenario.presets import Scenario
from ..scenario.simulator import make_sim
from ..sim import engine
from ..sim.core import Arguments, Episode, Result, Sim
from ..sim.derivatives import undifferentiable
from ..sim.interface import Decision, Observation, Policy, Services
from ..sim.metrics import jct_so_far
from ..sim.state import State

Action = Float[Array, " slots"] | Decision
RewardFn = Callable[[Observation, Observation, dict[str, Array]], ArrayLike]
_HOUR = 3600.0
_CRAWL = 100.0  # times a job's duration


class Transition(NamedTuple):
    """What one step of an environment gives."""

    episode: Episode
    observation: Observation
    reward: Float[Array, ""]  # by default, an episode's add up to minus its mean JCT in hours
    terminated: Bool[Array, ""]  # every job has ended
    truncated: Bool[Array, ""]  # the window is full, or the action was infeasible or stalls


class _Acting(Policy):
    action: Action
    runtime: Services

    def services(self) -> Services:
        return self.runtime.replace(packs=False)

    def init(self, observation: Observation) -> Queue:
        return Queue.empty(observation.num_slots)

    def decide(
        self, memory: Any, observation: Observation, key: PRNGKeyArray
    ) -> tuple[Any, Decision]:
        if isinstance(self.action, Decision):
            return memory, self.action
        present, priority = observation.present, self.action
        queue = memory.sorted(present, priority, observation.arrival_rank)
        wake_after = jnp.where(jnp.any(present & jnp.isnan(priority)), jnp.nan, jnp.inf)
        if observation.servers is not None:
            rank, wanted = len(present) - queue.positions(), observation.request.gpus

            def pair_score(shares: Shares) -> tuple[float, float, Array]:
                return 0, 0, jnp.where(shares.workers < wanted, rank, 0.0)

            decision = hand_out(observation, pair_score, "topology")
            return queue, decision.replace(wake_after=wake_after)
        grant = Grant.in_order(observation, queue, observation.cluster.num_gpus)
        return queue, Decision(grant.placed(observation, "topology"), wake_after=wake_after)


class Env(PyTreeNode):
    """One cluster as an environment, made by `make_env`. It can be jitted, vmapped and scanned."""

    _sim: Sim
    _services: Services
    _reward: RewardFn | None = struct.field(pytree_node=False, default=None)

    @property
    def window(self) -> int:
        """The number of slots, which is the most jobs that can be present at once."""
        return self._sim.window

    def by_replica(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        """Makes a function of one environment, such as a scan of `step`, one kernel on a CPU.

        Args:
            function: Any function that could be jitted, as for `Sim.by_replica`.

        Returns:
            A function with the same arguments and results.
        """
        return self._sim.by_replica(function)

    def reset(self, key: PRNGKeyArray) -> tuple[Episode, Observation]:
        """Starts an episode on new jobs, and runs it to its first decision.

        Args:
            key: A random key, which fixes the jobs.

        Returns:
            The episode's state, and its first `Observation`.
        """
        sim, (jobs_key, key) = self._sim, jax.random.split(key)
        jobs = sim.source.draw(jobs_key, jnp.int32(1))  # replica 0 of a trace is for reports
        unasked = _Acting(jnp.zeros(self.window), self._services)  # the first step only admits jobs
        episode = sim.step(
            unasked, Episode(jobs, engine.init(sim.world, unasked, jobs, key, sim.window))
        )
        return episode, sim.observe(episode)

    def step(self, episode: Episode, action: Action) -> Transition:
        """Runs to the next decision. An episode that is over stays as it is, with no reward.

        Args:
            episode: The state that `reset` or the last step gave.
            action: A whole `Decision`, or a priority for each slot. Jobs then get the GPUs that
                they requested, least value first, with preemption, and a server for each worker
                where they need servers.

        Returns:
            A named tuple of `episode`, `observation`, `reward`, `terminated` and `truncated`.
        """
        if not isinstance(action, Decision) and jnp.shape(action) != (self.window,):
            raise InputError(f"an action has the shape ({self.window},), not {jnp.shape(action)}")
        if not isinstance(action, Decision):
            action = jax.lax.stop_gradient(action)  # only the order of priorities matters
        env, episode, action = undifferentiable((self, episode, action))
        return self.by_replica(env._step)(episode, action)

    def _step(self, episode: Episode, action: Action) -> Transition:
        sim, policy = self._sim, _Acting(action, self._services)
        after = sim.step(policy, episode)
        if after.state.may_decide is not None or after.state.available is not None:
            after = self._to_next_round(policy, after)
        seen, truncated = sim.observe(after), after.done & ~after.finished
        if self._reward is None:
            reward = (_charged_jct(episode) - _charged_jct(after)) / _HOUR
        else:
            own = self._reward(sim.observe(episode), seen, _totals(episode, after))
            if not isinstance(own, Array | np.ndarray | np.generic | int | float) or jnp.ndim(own):
                raise InputError(f"reward must return one number, not {own!r}")
            reward = jnp.where(episode.done, 0, jnp.asarray(own, jnp.float32))
        return Transition(after, seen, reward, after.finished, truncated)

    def features(self, observation: Observation) -> Float[Array, "slots features"]:
        """Turns an observation into one array, for a neural network.

        Args:
            observation: What `reset` or `step` gave.

        Returns:
            A row for each slot, zero if it is empty: present, GPUs held, GPUs requested, remaining
            work, age, speed, priority and traffic. GPUs are shares of the cluster's. Times, in
            hours, and traffic, in GB a second, are given as log(1 + x).
        """
        request, gpus = observation.request, observation.cluster.num_gpus
        columns = [
            observation.present,
            observation.gpus / gpus,
            request.gpus / gpus,
            jnp.log1p(jnp.maximum(observation.remaining, 0) / _HOUR),
            jnp.log1p(jnp.maximum(observation.age, 0) / _HOUR),
            observation.speed,
            request.priority,
            jnp.log1p(observation.traffic / 1e9),
        ]
        return jnp.where(observation.present[:, None], jnp.stack(columns, 1, dtype=jnp.float32), 0)

    def _to_next_round(self, policy: Policy, episode: Episode) -> Episode:
        """Takes the steps that ask for no decision."""
        sim, jobs = self._sim, episode.jobs

        def is_between_rounds(state: State) -> Array:
            return ~(engine.is_over(jobs, state) | engine.awaits_decision(sim.world, jobs, state))

        def step(state: State, goes_on: Flag) -> State:
            return select(goes_on, sim.step(policy, Episode(jobs, state)).state, state)

        return Episode(jobs, while_any(is_between_rounds, step, episode.state))


def _charged_jct(episode: Episode) -> Float[Array, ""]:
    """Gives the mean JCT so far. In an episode that is cut short, the other jobs end very late."""
    jobs, state = episode.jobs, episode.state

    def forfeit() -> Array:
        is_left = state.accounts.starts == 0
        # This is time enough to run all jobs one after another, or the longest at a crawl.
        ahead = jnp.maximum(jobs.duration.sum(), _CRAWL * jnp.max(is_left * jobs.duration))
        end = jnp.maximum(episode.now, jobs.submit.high[-1]) + ahead
        return jnp.mean(is_left * (end - jnp.maximum(episode.now, jobs.submit.high)))

    charge: Array = when(episode.done & ~episode.finished, forfeit, jnp.float32(0))
    return jct_so_far(jobs, state) + charge


def _totals(before: Episode, after: Episode) -> dict[str, Array]:
    """Adds up, over all jobs, what happened between two states of an episode."""
    old, new, jobs = before.state, after.state, before.jobs

    def added(name: str) -> Array:
        ended = getattr(new.accounts, name) - getattr(old.accounts, name)
        was, now = (
            jnp.where(s.present, getattr(s.account, name), 0) for s in (old.slots, new.slots)
        )
        return jnp.asarray(ended.sum() + (now - was).sum())

    return {
        "seconds": new.now.since(old.now),
        "job_seconds": (_charged_jct(after) - _charged_jct(before)) * len(jobs.duration),
        "gpu_seconds": added("gpu_time"),
        "jobs_ended": new.ended - old.ended,
        "starts": added("starts"),
        "cross_node_bytes": added("node_bytes"),
        "cross_rack_bytes": added("rack_bytes"),
    }


def make_env(
    scenario: Scenario | str = "pollux",
    *,
    window: int | None = None,
    services: Services | None = None,
    reward: RewardFn | None = None,
    batching: str = "auto",
) -> Env:
    """Makes a reinforcement-learning environment of one cluster.

    Args:
        scenario: A preset's name, or a `Scenario` from `make_scenario`.
        window: The most jobs that can be present at once, and so the size of an action. By default
            it is that of `make_sim`.
        services: What the runtime does for jobs, such as tuning their batch sizes. Pass
            `policy.services()` to train under the physics that `compare` scores that policy on.
        reward: A pure JAX function `reward(before, after, totals)` of the observations on either
            side of a step and of a dict of what happened in it: `seconds`, `job_seconds`,
            `gpu_seconds`, `jobs_ended`, `starts`, `cross_node_bytes` and `cross_rack_bytes`.
            Without one, an episode's rewards add up to minus its mean JCT in hours. If an
            episode is truncated, those rewards and `job_seconds` charge for the jobs left undone.
        batching: How environments run under `jax.vmap`, as for `make_sim`.

    Returns:
        An environment with `reset`, `step` and `features`.
    """
    sim = make_sim(scenario, window=window, batching=batching)
    services = Services(places_servers=True) if services is None else services
    if not isinstance(services, Services):
        raise InputError(f"services must be what policy.services() gives, not {services!r}")
    if sim.world.seats and not services.places_servers:
        raise InputError("jobs with parameter servers need services=Services(places_servers=True)")
    if not (reward is None or callable(reward)):
        raise InputError(f"reward must be a function of (before, after, totals), not {reward!r}")
    return Env(sim, services, reward)
