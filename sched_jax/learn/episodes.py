"""Runs whole episodes for the trainers, each under a policy of its own, in one compiled loop."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from ..backend import hosts
from ..backend.compiler import Compiler
from ..backend.devices import for_each_replica, on_cpu, side_by_side, usable_cores
from ..backend.lanes import Flag, select, while_any
from ..backend.pytree import PyTreeNode
from ..backend.split import Split
from ..sim import engine
from ..sim.core import Episode, Sim
from ..sim.interface import Policy
from ..sim.metrics import jct_so_far
from ..sim.sizing import default_window
from ..sim.state import Fault, World
from ..workload.jobs import Jobs
from ..workload.sources import Source
from .merging import record_loop


class Totals(PyTreeNode):
    """The metrics so far, in which a job that has not ended counts with its age."""

    mean_jct: Float[Array, "*batch"]
    utility: Float[Array, "*batch"]
    cross_node_bytes: Float[Array, "*batch"]
    cross_rack_bytes: Float[Array, "*batch"]
    finished: Bool[Array, "*batch"]
    done: Bool[Array, "*batch"]  # finished, or cut short
    fault: Int[Array, "*batch"]
    jobs: Int[Array, "*batch"]
    ended_share: Float[Array, "*batch"]

    @property
    def faulty(self) -> Any:
        return self.fault != Fault.NONE


class Plan(PyTreeNode):
    """The policy, the seed and the load of each episode in a batch."""

    policy: Any  # with a leading axis on each knob and weight
    seed: Int[np.ndarray | Array, "*batch"]
    replica: Int[np.ndarray | Array, "*batch"]
    load_factor: Float[np.ndarray | Array, "*batch"]
    shares: Float[np.ndarray, "*batch kinds"] | None = None  # of a generator's kinds of job
    stand_in: Any = None  # a learned model of speeds, which replaces the true physics


Program = Callable[[Sim, Plan, Episode], Any]  # plays one episode that has begun
Recorded = tuple[Any, Bool[Array, "*steps"], Totals]


def training_sim(world: World, source: Source, window: int) -> Sim:
    """Makes a simulator with the window of a recipe, in which 0 stands for that of `make_sim`."""
    return Sim(world, source, window or default_window(world, source))


def stacked(tree: Any, count: int) -> Any:
    def stack(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        return np.broadcast_to(array, (count, *array.shape))

    return jax.tree.map(stack, tree)


def new_replicas(key: PRNGKeyArray, count: int) -> np.ndarray:
    return np.asarray(jax.random.randint(key, (count,), 0, 2**30))


def totals(episode: Episode) -> Totals:
    jobs, state = episode.jobs, episode.state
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
        finished=episode.finished,
        done=episode.done,
        fault=state.fault,
        jobs=jnp.int32(len(jct)),
        ended_share=state.ended / len(jct),
    )


def start_with_key(sim: Sim, policy: Policy, jobs: Jobs, policy_key: PRNGKeyArray) -> Episode:
    """Starts an episode as `Sim.init` does, but from the given jobs and the policy's own key.

    Training splits its keys otherwise than `compare`, and the shipped networks depend on that.
    """
    return Episode(jobs, engine.init(sim.world, policy, jobs, policy_key, sim.window))


def _begin(sim: Sim, plans: Plan, *, vectorised: bool, devices: int) -> Episode:
    def draw(plan: Plan) -> tuple[Jobs, PRNGKeyArray]:
        key: PRNGKeyArray = jax.random.fold_in(jax.random.key(plan.seed), plan.replica)
        jobs_key, policy_key = jax.random.split(key)
        source = sim.source if plan.shares is None else sim.source.replace(shares=plan.shares)
        # Replica 0 of a trace is the file itself, which is kept for reports.
        jobs = source.draw(jobs_key, plan.replica + 1)
        return jobs.replace(submit=Split.of(jobs.submit.high / plan.load_factor)), policy_key

    drawn, start = side_by_side(draw, devices, plans), partial(start_with_key, sim)
    begun: Episode = for_each_replica(start, vectorised, devices, plans.policy, *drawn)
    return begun


def _step_fn(sim: Sim, plan: Plan) -> Callable[[Episode], Episode]:
    return partial(sim.replace(world=sim.world.replace(stand_in=plan.stand_in)).step, plan.policy)


def play(sim: Sim, plan: Plan, episode: Episode) -> Totals:
    step = _step_fn(sim, plan)
    return totals(while_any(lambda now: ~now.done, lambda now, _: step(now), episode))


def _any_note(note: Any) -> bool:
    return True


@dataclass(frozen=True)
class _Notes:
    """Plays an episode for `Episodes.record`."""

    is_useful: Callable[[Any], Flag]

    def __call__(self, sim: Sim, plan: Plan, begun: Episode) -> Recorded:
        def row(episode: Episode, decided: Flag) -> Recorded:
            note = episode.state.memory[1]
            return note, jnp.logical_and(decided, self.is_useful(note)), totals(episode)

        def step(before: Episode, *_: Any) -> tuple[Episode, Recorded]:
            after = _step_fn(sim, plan)(before)
            return after, row(after, after.state.decisions > before.state.decisions)

        def merge(first: Recorded, second: Recorded) -> Recorded:
            return select(first[1], first[0], second[0]), first[1] | second[1], second[2]

        like, length = jax.eval_shape(row, begun, False), 2 * len(begun.jobs.duration)
        record = record_loop(
            lambda now: ~now.done, step, begun, merge=merge, like=like, length=length
        )
        rows: Recorded = record.closed_by(row(record.carry, False))
        return rows


def _run_each(
    sim: Sim, plans: Plan, begun: Episode, *, program: Program, vectorised: bool, devices: int
) -> Any:
    return for_each_replica(partial(program, sim), vectorised, devices, plans, begun)


def run_plans(program: Program, sim: Sim, plans: Plan) -> Any:
    """Runs a batch of episodes, in turn or side by side as `sim` says, as a pure function."""
    begun = _begin(sim, plans, vectorised=True, devices=1)
    return jax.vmap(sim.by_replica(partial(program, sim)))(plans, begun)


@dataclass
class Episodes:
    """Runs batches of planned episodes on a `Sim`, over all cores, devices and hosts.

    An episode in which more jobs are present than the window holds stops, unfinished.
    """

    sim: Sim
    chunk: int = 4  # episodes that a CPU core takes at a time
    vectorised: bool = field(default_factory=lambda: not on_cpu())
    compiler: Compiler = field(default_factory=Compiler)

    def play(self, plans: Plan) -> Totals:
        """Runs each episode to its end, and gives its metrics."""
        played: Totals = self.run(play, plans)
        return played

    def record(self, plans: Plan, is_useful: Callable[[Any], Flag] = _any_note) -> Recorded:
        """Runs each episode to its end, and gives what held after each of its steps.

        That is the policy's note, which is the second part of its memory; whether that note is new
        and useful; and the totals. There is a row for each arrival and each completion, and one
        for the end. If other events make steps share a row, it keeps their first useful note.
        """
        recorded: Recorded = self.run(_Notes(is_useful), plans)
        return recorded

    def run(self, program: Program, plans: Plan) -> Any:
        count, devices = len(plans.replica), jax.local_device_count() if self.vectorised else 1
        size = devices * -(-count // (hosts.count() * devices)) if self.vectorised else self.chunk
        plans, stepped = (
            jax.tree.map(np.asarray, plans),
            self.sim.replace(source=None, takes_turns=False),
        )
        call = partial(self.compiler.call, vectorised=self.vectorised, devices=devices)

        def run(first: int) -> Any:
            rows = np.arange(first, first + size) % count
            chunk = jax.tree.map(lambda array: array[rows], plans)
            begun = call(_begin, self.sim, chunk)
            played = call(_run_each, stepped, chunk, begun, program=program)
            return jax.device_get(played)

        with ThreadPoolExecutor(usable_cores()) as pool:
            firsts = list(range(0, count, size))
            chunks = hosts.shared(lambda own: list(pool.map(run, own)), firsts)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *chunks)
