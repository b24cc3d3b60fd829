"""Whole replicas in a fixed window, each under a policy of its own, without leaving the device."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from ..errors import InputError
from ..ops import hosts
from ..ops.compiler import Compiler
from ..ops.devices import for_each_replica, on_cpu, side_by_side, usable_cores
from ..ops.split import Split
from ..sim import engine
from ..sim.metrics import jct_so_far
from ..sim.state import Fault, State, World
from ..workload.jobs import Jobs
from ..workload.sources import Source


class Totals(struct.PyTreeNode):
    """The metrics so far, in which a job that has not ended counts with its age."""

    mean_jct: Float[Array, "*batch"]
    utility: Float[Array, "*batch"]
    cross_node_bytes: Float[Array, "*batch"]
    cross_rack_bytes: Float[Array, "*batch"]
    finished: Bool[Array, "*batch"]
    faulty: Bool[Array, "*batch"]


class Plan(struct.PyTreeNode):
    """What sets one episode apart from the others."""

    policy: Any  # with a leading axis on each knob and weight
    seed: Int[np.ndarray, "*batch"]
    replica: Int[np.ndarray, "*batch"]
    load_factor: Float[np.ndarray, "*batch"]
    shares: Float[np.ndarray, "*batch kinds"] | None = None  # of a generator's kinds of job
    stand_in: Any = None  # for the physics


def stacked(tree: Any, count: int) -> Any:
    def stack(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        return np.broadcast_to(array, (count, *array.shape))

    return jax.tree.map(stack, tree)


def new_replicas(key: PRNGKeyArray, count: int) -> np.ndarray:
    return np.asarray(jax.random.randint(key, (count,), 0, 2**30))


def check_overflows(finished: Any, window: int) -> None:
    if finished.mean() < 0.5:
        raise InputError(
            f"most episodes have more than train.window={window} jobs present "
            "at once; raise it, lower the load or, if training has diverged, lower train.rate"
        )


def totals(jobs: Jobs, state: State) -> Totals:
    slots, has_ended = state.slots, state.accounts.starts > 0
    jct = jnp.where(has_ended, state.end.since(jobs.submit), 0)
    utility = jobs.request.priority * jax.nn.sigmoid(4 * (1 - jct / jobs.request.target))

    def sent(by_job: Array, by_slot: Array) -> Array:
        return by_job.sum() + jnp.where(slots.present, by_slot, 0).sum()

    return Totals(
        mean_jct=jct_so_far(jobs, state),
        utility=jnp.mean(utility * has_ended),
        cross_node_bytes=sent(state.accounts.node_bytes, slots.account.node_bytes),
        cross_rack_bytes=sent(state.accounts.rack_bytes, slots.account.rack_bytes),
        finished=state.ended == len(jct),
        faulty=state.fault != Fault.NONE,
    )


def _begin(
    world: World, source: Source, plans: Plan, *, window: int, devices: int
) -> tuple[Jobs, State]:
    def begin(plan: Plan) -> tuple[Jobs, State]:
        key: PRNGKeyArray = jax.random.fold_in(jax.random.key(plan.seed), plan.replica)
        jobs_key, policy_key = jax.random.split(key)
        # Replica 0 of a trace is the file itself, which is for reporting on.
        mix = source if plan.shares is None else source.replace(shares=plan.shares)
        jobs = mix.draw(jobs_key, plan.replica + 1)
        jobs = jobs.replace(submit=Split.of(jobs.submit.high / plan.load_factor))
        return jobs, engine.init(world, plan.policy, jobs, policy_key, window)

    begun: tuple[Jobs, State] = side_by_side(begin, devices, plans)
    return begun


def _play(
    world: World, plans: Plan, jobs: Jobs, states: State, *, vectorised: bool, devices: int
) -> Any:
    def play(plan: Plan, jobs: Jobs, state: State) -> Totals:
        own = world.replace(stand_in=plan.stand_in)
        return totals(jobs, engine.run(own, plan.policy, jobs, state))

    return for_each_replica(play, vectorised, devices, plans, jobs, states)


def _record(
    world: World, plans: Plan, jobs: Jobs, states: State, *, vectorised: bool, devices: int
) -> Any:
    def record(plan: Plan, jobs: Jobs, state: State) -> Any:
        def step(before: State, _: None) -> tuple[State, Any]:
            after = engine.step(world.replace(stand_in=plan.stand_in), plan.policy, jobs, before)
            return after, (after.memory[1], after.decisions > before.decisions, totals(jobs, after))

        return lax.scan(step, state, length=2 * len(jobs.duration) + 1)[1]

    return for_each_replica(record, vectorised, devices, plans, jobs, states)


@dataclass
class Episodes:
    """An episode in which more jobs are present than the window holds stops, unfinished."""

    world: World
    source: Source
    window: int
    chunk: int = 4  # episodes that a CPU core takes at a time
    vectorised: bool = field(default_factory=lambda: not on_cpu())
    compiler: Compiler = field(default_factory=Compiler)

    def play(self, plans: Plan) -> Totals:
        played: Totals = self._in_chunks(_play, plans)
        return played

    def record(self, plans: Plan) -> tuple[Any, Bool[Array, "episodes steps"], Totals]:
        """After each step: the second part of the policy's memory, whether it decided, the totals.

        There is a step for each arrival and each completion; other events cut the record short.
        """
        recorded: tuple[Any, Array, Totals] = self._in_chunks(_record, plans)
        return recorded

    def _in_chunks(self, program: Callable[..., Any], plans: Plan) -> Any:
        count, devices = len(plans.replica), jax.local_device_count() if self.vectorised else 1
        size = devices * -(-count // (hosts.count() * devices)) if self.vectorised else self.chunk
        plans, call = jax.tree.map(np.asarray, plans), partial(self.compiler.call, devices=devices)
        step = partial(call, program, vectorised=self.vectorised, one_kernel=not self.vectorised)

        def run(first: int) -> Any:
            rows = np.arange(first, first + size) % count
            chunk = jax.tree.map(lambda array: array[rows], plans)
            begun = call(_begin, self.world, self.source, chunk, window=self.window)
            return jax.device_get(step(self.world, chunk, *begun))

        with ThreadPoolExecutor(usable_cores()) as pool:
            firsts = list(range(0, count, size))
            chunks = hosts.shared(lambda own: list(pool.map(run, own)), firsts)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *chunks)
