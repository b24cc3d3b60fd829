"""The real cluster, which yields counted samples, and the imagined ones that a policy trains in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from ...errors import InputError
from ...learn.episodes import Episodes, Plan, new_replicas, stacked
from ...learn.unfinished import check_overflows, ranked_last
from ...policies.base import Heuristic
from ...policies.weights import Params
from ...sim.core import Sim
from ...sim.state import Knowledge
from .exploring import Candidate, Explorer
from .placers import Network
from .samples import MEMBERS, SAMPLE_NODES, Samples
from .slowdown import SlowdownModel

_WARM_UP = 0.1  # the share of a replica's events in which the cluster fills, unmeasured
_CHOICES = 4  # placements for each sample; the choice is made without regard to their speeds
_MAX_EMPTY_REPLICAS = 8
_CHUNK = 16


@dataclass(frozen=True, eq=False)
class Demand:
    """The part of a task that the learner may know: its job mix and its load."""

    shares: Float[np.ndarray, " kinds"] | None = None  # None: the scenario's
    load_factor: float = 1.0


def _plan(policy: Any, demands: Sequence[Demand], seed: int, replicas: np.ndarray) -> Plan:
    return Plan(
        policy,
        np.full(len(replicas), seed, np.uint32),
        replicas.astype(np.int32),
        np.array([demand.load_factor for demand in demands], np.float32),
        None if demands[0].shares is None else np.array([demand.shares for demand in demands]),
    )


def _is_taken(seen: Candidate) -> Bool[Array, ""]:
    return seen.sample.taken


class RealCluster:
    """The simulator with the true physics, which the learner sees only through `measure`."""

    def __init__(self, sim: Sim, noise: float, seed: int) -> None:
        # Jobs are taken to be profiled: a sample is a speed against the job's true one alone.
        profiled = sim.world.replace(knowledge=Knowledge())
        self._episodes = Episodes(sim.replace(world=profiled), chunk=1)
        self._noise, self._seed = noise, seed

    def measure(self, explorer: Explorer, demand: Demand, count: int, key: PRNGKeyArray) -> Samples:
        """Measures the speeds of `count` jobs, with noise, while the explorer runs the cluster."""
        random = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        found: list[Samples] = []
        while sum(len(part.taken) for part in found) < count:
            plan = _plan(stacked(explorer, 1), [demand], self._seed, random.integers(2**30, size=1))
            found.append(self._samples_of(plan))
            if len(found) >= _MAX_EMPTY_REPLICAS and not any(len(part.taken) for part in found):
                raise InputError(
                    "no job could be measured: each ends before the next event, or more than "
                    "train.window are present; train on more jobs, or change the load"
                )
        samples: Samples = jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *found)
        errors = np.exp(self._noise * random.standard_normal(count)).astype(np.float32)
        return samples.replace(slowdown=samples.slowdown * errors)

    def _samples_of(self, plan: Plan) -> Samples:
        seen, is_new, _ = jax.tree.map(lambda x: x[0], self._episodes.record(plan, _is_taken))
        usable = np.flatnonzero(is_new)
        usable = usable[usable >= _WARM_UP * len(is_new)]
        groups = (usable[at : at + _CHOICES] for at in range(0, len(usable), _CHOICES))
        chosen = np.array([group[seen.interest[group].argmax()] for group in groups], int)
        samples = jax.tree.map(lambda array: array[chosen], seen.sample)
        shares = np.pad(samples.neighbours, ((0, 0), (0, SAMPLE_NODES), (0, 0)))
        order = np.argsort(-shares.sum(axis=2), axis=1, kind="stable")[:, :SAMPLE_NODES, None]
        kept: Samples = samples.replace(neighbours=np.take_along_axis(shares, order, axis=1))
        return kept


def imagined(sim: Sim) -> Episodes:
    """Removes from a simulator all that tells how a placement sets a job's speed."""
    physics = sim.world.physics.replace(contention=0.0, interference=0.0)
    return Episodes(
        sim.replace(world=sim.world.replace(excess=None, shift=None, physics=physics)), _CHUNK
    )


@dataclass
class Imagined:
    """Training tasks in which a learned model of speeds replaces the true physics.

    One member of a task's ensemble sets the speeds for an episode. The policy sees the ensemble's
    mean, so it learns how far to trust that.
    """

    episodes: Episodes
    allocator: Heuristic
    demands: Sequence[Demand]
    seed: int
    models: Sequence[SlowdownModel] = field(default_factory=list)  # by task; the loop renews them

    @property
    def count(self) -> int:
        return len(self.demands)

    def losses(
        self, params: Params, tasks: Int[np.ndarray, " tasks"], key: PRNGKeyArray
    ) -> Float[Array, "tasks groups arms"]:
        """Gives each episode's log mean JCT. One that overflows the window loses to its group."""
        shape = params["head"].shape[:3]
        task = np.repeat(tasks, shape[1] * shape[2])
        replicas = new_replicas(key, shape[0] * shape[1]).repeat(shape[2])
        models = jax.tree.map(lambda *each: np.stack(each)[task], *self.models)
        flat = jax.tree.map(lambda array: np.reshape(array, (-1, *array.shape[3:])), params)
        placer = stacked(Network(self.models[0]), len(task)).replace(model=models, params=flat)
        policy = stacked(self.allocator.replace(placer="pack"), len(task)).replace(placer=placer)
        member = jax.tree.map(lambda array: array[np.arange(len(task)), replicas % MEMBERS], models)
        plan = _plan(policy, [self.demands[i] for i in task], self.seed, replicas)
        totals = self.episodes.play(plan.replace(stand_in=member))
        check_overflows(totals, self.episodes.sim.window)
        losses = ranked_last(np.log(totals.mean_jct).reshape(shape), totals)
        return jnp.where(totals.faulty.reshape(shape), jnp.nan, losses)

    def paired_losses(self, pairs: Params, key: PRNGKeyArray) -> Float[Array, "pairs 2"]:
        """Gives the losses of pairs of episodes, each pair in a task that is drawn at random."""
        task_key, episode_key = jax.random.split(key)
        tasks = new_replicas(task_key, len(pairs["head"])) % self.count
        return self.losses(jax.tree.map(lambda a: a[:, None], pairs), tasks, episode_key)[:, 0]
