"""The simulator as pure functions that can be jitted, vmapped and scanned."""

import functools
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, Integer, PRNGKeyArray

from ..backend.native import kernel
from ..backend.pytree import PyTreeNode
from ..cluster.cluster import Cluster
from ..errors import InputError, check_count
from ..workload.jobs import Jobs
from ..workload.sources import Source
from . import dispatch, engine, metrics, planning, varying
from .decisions import observe
from .derivatives import undifferentiable
from .interface import Decision, Observation, Policy, Services
from .state import State, World

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_WORKLOAD_STREAM, _POLICY_STREAM = 0, 1


def replica_key(seed: int | Integer[Array, ""], replica: Int[ArrayLike, "*shape"]) -> PRNGKeyArray:
    """Makes the key with which a rollout is replica number `replica` of `compare(seed=seed)`.

    Args:
        seed: A whole number from 0 to 2**32 - 1.
        replica: The replica's number. It may be traced, and an array gives an array of keys.

    Returns:
        A JAX random key.
    """
    words = [
        jnp.asarray(word, jnp.uint32)
        if np.ndim(word) or isinstance(word, Array)
        else np.uint32(check_count(name, word, 0, 2**32 - 1))
        for name, word in (("seed", seed), ("replica", replica))
    ]
    key: PRNGKeyArray = jax.random.wrap_key_data(jnp.stack(jnp.broadcast_arrays(*words), axis=-1))
    return key


def replica_stream(key: PRNGKeyArray, stream: int) -> tuple[PRNGKeyArray, Int[Array, ""]]:
    """Reads any key as a seed and a replica. Gives a key for one purpose, and that replica."""
    words = jax.random.key_data(key)
    if words.ndim != 1:
        raise InputError("a Sim takes one key; for an array of keys, use jax.vmap")
    seeded = jax.random.fold_in(jax.random.key(words[0]), stream)
    return jax.random.fold_in(seeded, words[-1]), words[-1].astype(jnp.int32)


def draw_jobs(source: Source, key: PRNGKeyArray) -> Jobs:
    return source.draw(*replica_stream(key, _WORKLOAD_STREAM))


class Episode(PyTreeNode):
    """The state of one replica: its jobs, and all that has happened to them so far."""

    jobs: Jobs
    state: State
    services: Services | None = None  # of the policy that it began with, for `Sim.apply`

    @property
    def now(self) -> Float[Array, ""]:
        """The seconds since the first submission."""
        return self.state.now.high

    @property
    def finished(self) -> Bool[Array, ""]:
        """Whether every job has ended."""
        return self.state.ended == self.jobs.duration.shape[-1]

    @property
    def done(self) -> Bool[Array, ""]:
        """Whether steps change nothing more: it has finished, the window is full, or the policy
        has stalled or made an infeasible decision."""
        is_over = engine.is_over
        for _ in self.state.ended.shape:
            is_over = jax.vmap(is_over)
        return is_over(self.jobs, self.state)


class Sim(PyTreeNode):
    """One cluster with its workload and physics, as a pytree. `make_sim` makes it.

    Bandwidths, load and physics are leaves, so one compiled program serves all their values.
    """

    world: World
    source: Source
    window: int = struct.field(pytree_node=False)  # the most jobs that can be present at once
    # Whether, under `vmap`, replicas take turns as on a CPU core, and do not run side by side.
    takes_turns: bool = struct.field(pytree_node=False, default=False)

    def by_replica(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        """Makes a pure function of one replica, such as a scan of `step`, as fast as `rollout`.

        On a CPU it then runs as one kernel, and under `vmap` the replicas take turns in it. On an
        accelerator, or with `batching="vmap"`, it stays as it is.

        Args:
            function: Any function that could be jitted, and gives a pytree of arrays.

        Returns:
            A function with the same arguments and results.
        """

        @functools.wraps(function)
        def in_turn(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
            return kernel(lambda: function(*arguments, **named))

        return in_turn if self.takes_turns else function

    @property
    def cluster(self) -> Cluster:
        return self.world.cluster

    def with_settings(self, settings: Mapping[str, ArrayLike]) -> "Sim":
        """Gives the simulator that a scenario with these values would have. It can be vmapped.

        Args:
            settings: One number for each key, such as `{"load": 0.9, "cluster.nic_gbps": 25}`.
                The keys are those of `compare`'s `vary`, except a policy's knobs. A number may be
                traced, and is then not checked against the key's limits.

        Returns:
            A new `Sim`. If a bandwidth changes, so do the durations that follow from a model's
            profile, and the arrivals are spaced to keep the load.
        """
        with jax.enable_x64(False):
            world, source = varying.with_settings(self.world, self.source, settings)
        return self.replace(world=world, source=source)

    def init(self, policy: Policy, key: PRNGKeyArray) -> Episode:
        """Draws a replica's jobs, and gives the empty cluster just before the first arrives.

        Args:
            policy: The scheduler, whose memory is part of the state.
            key: Any random key; `replica_key` gives those that `compare` uses.

        Returns:
            The replica's state, a pytree with the properties `now`, `finished` and `done`.
        """
        with jax.enable_x64(False):
            begun = start(self, policy, draw_jobs(self.source, key), key)
            return begun.replace(services=jax.tree.map(jnp.asarray, policy.services()))

    def init_from(self, observation: Observation, policy: Policy, key: PRNGKeyArray) -> Episode:
        """Gives the cluster as it is observed, so that a policy can simulate ahead.

        Args:
            observation: Of a cluster with this simulator's nodes and kinds of jobs. Each job keeps
                its slot, and is new to `policy`.
            policy: The scheduler that later steps ask. It starts with an empty memory.
            key: Draws all later jobs and the effects' events. With `knowledge=online` it also
                draws each job's true work left, lognormally around its estimate.

        Returns:
            A state that awaits a decision. Its jobs are those present and then the later ones.
        """
        _check_policy(policy)
        with jax.enable_x64(False):
            arguments = undifferentiable((self.world, self.source, observation, policy))
            jobs, state = self.by_replica(planning.rebuilt)(*arguments, key)
            return Episode(jobs, state, jax.tree.map(jnp.asarray, policy.services()))

    def apply(self, state: Episode, decision: Decision) -> Episode:
        """Is `step` with a decision in place of the policy's, whose memory stays as it is.

        Args:
            state: What `init`, `init_from` or an earlier step gave.
            decision: The whole allocation. It is ignored where `step` would not ask the policy.

        Returns:
            The next state. If the decision is infeasible, that state is `done`.
        """
        if not isinstance(decision, Decision):
            raise InputError(f"apply takes a Decision, not {type(decision).__name__}")
        return self.step(planning.Given(decision, state.services or Services()), state)

    def step(self, policy: Policy, state: Episode) -> Episode:
        """Lets the policy decide, and moves on to the next arrival, completion or wake-up.

        Args:
            policy: The scheduler that `init` was given, perhaps with other values of its knobs.
            state: What `init` or an earlier step gave.

        Returns:
            The next state. A state that is `done` comes back unchanged.
        """
        with jax.enable_x64(False):
            arguments = undifferentiable((self.world, policy, state.jobs, state.state))
            return state.replace(state=self.by_replica(engine.step)(*arguments))

    def observe(self, state: Episode, policy: Policy | None = None) -> Observation:
        """Gives the `Observation` that a policy is shown if it decides in `state`.

        Args:
            state: What `init` or a step gave.
            policy: The scheduler. All are shown the same, unless jobs have `request.resources`.

        Returns:
            The `Observation`.
        """
        with jax.enable_x64(False):
            beliefs = self.world.knowledge.learn(self.world, state.state)
            services = None if policy is None else policy.services()
            return observe(self.world, state.state.replace(beliefs=beliefs), services)

    def rollout(self, policy: Policy, key: PRNGKeyArray) -> dict[str, Array]:
        """Runs one replica from its start to its end.

        Args:
            policy: The scheduler.
            key: Any random key; `replica_key` gives those that `compare` uses.

        Returns:
            The `metrics` of the last state.
        """

        def run(sim: Sim, policy: Policy, jobs: Jobs) -> State:
            ended = engine.run(sim.world, policy, jobs, start(sim, policy, jobs, key).state)
            return ended.outcome()

        with jax.enable_x64(False):
            sim, policy = undifferentiable((self, policy))
            jobs = draw_jobs(sim.source, key)
            return sim.metrics(Episode(jobs, sim.by_replica(run)(sim, policy, jobs)))

    def metrics(self, state: Episode) -> dict[str, Array]:
        """Gives a dict of the metrics of `compare` in `state`, in float32, and `finished`.

        Unless every job has ended, all of them but `decisions` are NaN.
        """
        with jax.enable_x64(False):
            found = metrics.on_device(state.jobs, state.state, self.world)
            found |= dispatch.metrics(self.world, state.state.effects)
            shown = {name: jnp.where(state.finished, found[name], jnp.nan) for name in found}
            return shown | {"decisions": found["decisions"], "finished": state.finished}


def _check_policy(policy: object) -> None:
    if not isinstance(policy, Policy):
        raise InputError(f"a Sim takes a Policy, such as make_policy gives, not {policy!r}")


def start(sim: Sim, policy: Policy, jobs: Jobs, key: PRNGKeyArray) -> Episode:
    """Is `Sim.init` for jobs that are drawn already, as they are when policies share them."""
    _check_policy(policy)
    policy_key, _ = replica_stream(key, _POLICY_STREAM)
    return Episode(jobs, engine.init(sim.world, policy, jobs, policy_key, sim.window))


def blank_observation(world: World, source: Source) -> Observation:
    """Gives the shapes of an observation of this world, in a window of 32."""

    def at_start() -> Observation:
        return observe(world, Sim(world, source, 32).init(Policy(), jax.random.key(0)).state)  # type: ignore[no-untyped-call]

    like: Observation = jax.eval_shape(at_start)
    return like


def effect_metrics(world: World, source: Source) -> list[str]:
    """Names the metrics that the effects give, without running them."""

    def at_start() -> dict[str, Array]:
        begun = Sim(world, source, 32).init(Policy(), jax.random.key(0))  # type: ignore[no-untyped-call]
        return dispatch.metrics(world, begun.state.effects)

    return list(jax.eval_shape(at_start)) if world.has_added_effects else []
