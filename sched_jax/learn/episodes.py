"""Runs whole episodes for training, each under a policy of its own, in one compiled loop."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from ..backend.devices import for_each_replica, side_by_side
from ..backend.host_loop import HostLoop
from ..backend.lanes import Flag, while_any
from ..backend.pytree import PyTreeNode
from ..backend.split import Split
from ..errors import InputError
from ..sim.core import Episode, Sim, draw_jobs, replica_key
from ..sim.metrics import jct_so_far
from ..sim.programs import start_replica
from ..sim.sizing import default_window
from ..sim.state import World
from ..sim.varying import Changes
from ..workload.custom import Custom
from ..workload.jobs import Jobs
from ..workload.replay import Replay
from ..workload.sources import Source
from .buffer import Buffer, record_loop

_TRACE_EPISODE_JOBS = 256


class Totals(PyTreeNode):
    """The metrics so far, in which a job that has not ended counts with its age."""

    mean_jct: Float[Array, "*batch"]
    utility: Float[Array, "*batch"]
    cross_node_bytes: Float[Array, "*batch"]
    cross_rack_bytes: Float[Array, "*batch"]
    finished: Bool[Array, "*batch"]
    fault: Int[Array, "*batch"]
    jobs: Int[Array, "*batch"]
    ended_share: Float[Array, "*batch"]


class EpisodePlan(PyTreeNode):
    """The policy, the seed and the load of each episode in a batch."""

    policy: Any  # with a leading axis on each knob and weight
    seed: Int[np.ndarray | Array, "*batch"]
    replica: Int[np.ndarray | Array, "*batch"]
    load_factor: Float[np.ndarray | Array, "*batch"]
    sim: Any = None  # each episode's own, if they differ
    settings: dict[str, Any] = struct.field(default_factory=dict)  # for `Sim.with_settings`
    changes: Changes | None = None  # what those do to the world, once the jobs are drawn

    def own_sim(self, shared: Sim) -> Sim:
        sim: Sim = self.sim or shared
        if self.changes is None:
            return sim
        return sim.replace(world=self.changes.applied(sim.world, self.policy)[0])

    @staticmethod
    def of(policies: Any, seed: int, replicas: np.ndarray) -> "EpisodePlan":
        """Plans one episode for each of some stacked policies, at the scenario's own load."""
        seeds, loads = np.full(len(replicas), seed, np.uint32), np.ones(len(replicas), np.float32)
        return EpisodePlan(policies, seeds, replicas.astype(np.int32), loads)


class Recorder:
    """Says what `rollout` keeps of an episode: a row for each step, and anything besides.

    A subclass is a frozen dataclass, since equal recorders share their compiled programs.
    """

    rows_per_job: ClassVar[int]  # in a longer episode, neighbouring steps are merged

    def row(self, sim: Sim, plan: EpisodePlan, before: Episode, after: Episode) -> Any:
        raise NotImplementedError

    def merge(self, row: Any, later: Any) -> Any:
        raise NotImplementedError

    def init(self, begun: Episode) -> Any:
        """Gives what is kept besides the rows, before the first step."""
        return ()

    def keep(self, kept: Any, plan: EpisodePlan, after: Episode, step: Array, decided: Flag) -> Any:
        return kept

    def result(self, ended: Episode, kept: Any, rows: Any, buffer: Buffer[Any, Any]) -> Any:
        """Gives the rollout's result. Past the last step, the rows describe the end."""
        raise NotImplementedError


def shortened(source: Source, jobs: int) -> Source:
    """Gives episodes of so many jobs. With 0, only a long trace is cut into excerpts."""
    if isinstance(source, Replay):
        jobs = jobs or _TRACE_EPISODE_JOBS
        return source.replace(excerpt=jobs) if jobs < source.num_jobs else source
    if isinstance(source, Custom) and jobs not in (0, source.num_jobs):
        raise InputError("train.episode_jobs cannot change the jobs of your workload.generator")
    return source.replace(num_jobs=jobs or source.num_jobs)


def training_sim(world: World, source: Source, window: int) -> Sim:
    """Makes a simulator with the window of a recipe, in which 0 stands for that of `make_sim`."""
    return Sim(world, source, window or default_window(world, source))


def stacked(tree: Any, count: int) -> Any:
    def stack(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        return np.broadcast_to(array, (count, *array.shape))

    return jax.tree.map(stack, tree)


def new_replicas(key: PRNGKeyArray, count: int) -> Int[Array, " count"]:
    """Draws replicas' numbers. Replica 0 of a trace is the file itself, which is for reports."""
    return 1 + jax.random.randint(key, (count,), 0, 2**30)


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
        fault=state.fault,
        jobs=jnp.int32(len(jct)),
        ended_share=state.ended / len(jct),
    )


def rollout(recorder: Recorder | None, sim: Sim, plan: EpisodePlan, begun: Episode) -> Any:
    """Plays an episode to its end. Gives the recorder's result, or without one the `Totals`."""
    sim = plan.own_sim(sim)
    if recorder is None:
        return totals(
            while_any(lambda now: ~now.done, lambda now, _: sim.step(plan.policy, now), begun)
        )
    Carry = tuple[Episode, Any]

    def step(carry: Carry, number: Array, active: Flag) -> tuple[Carry, Any]:
        before, kept = carry
        after = sim.step(plan.policy, before)
        decided = active & (after.state.decisions > before.state.decisions)
        row = recorder.row(sim, plan, before, after)
        return (after, recorder.keep(kept, plan, after, number, decided)), row

    buffer = record_loop(
        lambda carry: ~carry[0].done,
        step,
        (begun, recorder.init(begun)),
        merge=recorder.merge,
        like=jax.eval_shape(recorder.row, sim, plan, begun, begun),
        length=recorder.rows_per_job * len(begun.jobs.duration),
    )
    ended, kept = buffer.carry
    rows = buffer.closed_by(recorder.row(sim, plan, ended, ended))
    return recorder.result(ended, kept, rows, buffer)


def _begin(
    sim: Sim, plans: EpisodePlan, *, vectorised: bool, devices: int
) -> tuple[Episode, Changes | None]:
    def draw(plan: Any) -> tuple[Jobs, Changes | None]:
        usual = plan.own_sim(sim)
        own = usual.with_settings(plan.settings) if plan.settings else usual
        jobs = draw_jobs(own.source, replica_key(plan.seed, plan.replica))
        jobs = jobs.replace(submit=Split.of(jobs.submit.high / plan.load_factor))
        return jobs, Changes.between(usual.world, own.world) if plan.settings else None

    def start(plan: Any, jobs: Jobs) -> Episode:
        state = start_replica(plan.own_sim(sim), plan.policy, jobs, plan.seed, plan.replica)
        return Episode(jobs, state)

    jobs, changes = side_by_side(draw, devices, plans)
    plans = plans.replace(changes=changes)
    return for_each_replica(start, vectorised, devices, plans, jobs), changes


def _play(
    sim: Sim,
    plans: EpisodePlan,
    begun: Episode,
    *,
    recorder: Recorder | None,
    vectorised: bool,
    devices: int,
) -> Any:
    play = functools.partial(rollout, recorder, sim)
    return for_each_replica(play, vectorised, devices, plans, begun)


def run_plans(sim: Sim, plans: EpisodePlan, recorder: Recorder | None = None) -> Any:
    """Runs a batch of episodes, in turn or side by side as `sim` says, as a pure function."""
    begun, changes = _begin(sim, plans, vectorised=True, devices=1)
    plans = plans.replace(changes=changes)
    return jax.vmap(sim.by_replica(functools.partial(rollout, recorder, sim)))(plans, begun)


class Variant(NamedTuple):
    """One of several simulators of the same shapes, with the fields that it sets in a policy."""

    sim: Sim
    fields: Mapping[str, Any]


@dataclass
class Episodes(HostLoop):
    """Runs batches of planned episodes on a `Sim`, from the host.

    An episode in which more jobs are present than the window holds stops, unfinished.
    """

    sim: Sim
    chunk: int = 4  # episodes that a CPU core takes at a time
    variants: Sequence[Variant] = ()  # if any, replica r runs in number r modulo their count

    def run(self, plans: EpisodePlan, recorder: Recorder | None = None) -> Any:
        """Gives each episode's result of `rollout`."""
        plans, count = jax.tree.map(np.asarray, plans), len(plans.replica)
        # The jobs are drawn apart, so workloads of one shape share the longer program.
        stepped = self.sim.replace(source=None, takes_turns=False)

        def run_chunk(rows: np.ndarray, _: object) -> Any:
            chunk = self.in_variants(jax.tree.map(lambda array: array[rows], plans))
            chunk = chunk.replace(replica=np.where(rows < 0, rows, chunk.replica))
            begun, changes = self.prepare(_begin, self.sim, chunk)(self.sim, chunk)
            chunk = chunk.replace(changes=changes)
            play = self.prepare(_play, stepped, chunk, begun, recorder=recorder)
            return jax.device_get(play(stepped, chunk, begun))

        size = self.chunk_size(count, self.chunk, count)
        chunks = self.in_chunks({"episodes": run_chunk}, count, size)["episodes"]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *chunks)

    def in_variants(self, plans: EpisodePlan) -> EpisodePlan:
        if not self.variants:
            return plans
        own = jax.tree.map(lambda array: array[plans.replica % len(self.variants)], self._stacked)
        return plans.replace(sim=own.sim, policy=plans.policy.replace(**own.fields))

    @functools.cached_property
    def _stacked(self) -> Any:
        return jax.tree.map(lambda *each: np.concatenate(stacked(each, 1)), *self.variants)
