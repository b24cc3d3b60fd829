"""The simulator's functions, for a chunk of replicas on some devices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from ..backend.devices import for_each_replica, on_each_device, side_by_side
from ..backend.native import kernel
from ..backend.packing import Packed, pack, unpack
from ..backend.pytree import PyTreeNode
from ..backend.split import Split
from ..workload.jobs import Jobs
from ..workload.sources import Source
from . import core, engine
from .core import Sim, replica_key
from .interface import Policy
from .state import State
from .timeline import Tape
from .varying import Changes

# A chunk's states. They are packed where a CPU core takes the replicas one after another.
States = State | Packed


def opened(states: States) -> State:
    """Gives the states for the host to read."""
    return unpack(states.on_host()) if isinstance(states, Packed) else states


def draw(
    source: Source, seed: Int[Array, ""], replicas: Int[Array, " chunk"], *, devices: int = 1
) -> Jobs:
    jobs: Jobs = side_by_side(
        lambda replica: core.draw_jobs(source, replica_key(seed, replica)), devices, replicas
    )
    return jobs


def draw_varied(
    sim: Sim,
    seed: Int[Array, ""],
    replicas: Int[Array, " chunk"],
    settings: dict[str, Split],
    *,
    devices: int = 1,
) -> tuple[Jobs, Changes]:
    """Is `draw` for replicas that each have their own value of some settings."""

    def draw_one(replica: Array, settings: dict[str, Any]) -> tuple[Jobs, Changes]:
        own = sim.with_settings(settings)
        jobs = core.draw_jobs(own.source, replica_key(seed, replica))
        return jobs, Changes.between(sim.world, own.world)

    drawn: tuple[Jobs, Changes] = side_by_side(draw_one, devices, replicas, settings)
    return drawn


def _of_replica(sim: Sim, policy: Policy, changes: Changes | None) -> tuple[Sim, Policy]:
    if changes is None:
        return sim, policy
    world, policy = changes.applied(sim.world, policy)
    return sim.replace(world=world), policy


def start_replica(
    sim: Sim, policy: Policy, jobs: Jobs, seed: Int[Array, ""], replica: Int[Array, ""]
) -> State:
    """A negative replica pads the chunk: it starts out finished, so it costs nothing."""
    state = core.start(sim, policy, jobs, replica_key(seed, replica)).state
    done = jnp.where(replica < 0, len(jobs.duration), 0).astype(jnp.int32)
    return state.replace(arrived=done, ended=done)


def start(
    sim: Sim,
    policy: Policy,
    jobs: Jobs,
    seed: Int[Array, ""],
    replicas: Int[Array, " chunk"],
    changes: Changes | None = None,
    *,
    vectorised: bool,
    devices: int = 1,
) -> States:
    def start_one(jobs: Jobs, replica: Array, changes: Changes | None) -> States:
        state = start_replica(*_of_replica(sim, policy, changes), jobs, seed, replica)
        return state if vectorised else pack(state)

    state: States = for_each_replica(start_one, vectorised, devices, jobs, replicas, changes)
    return state


class Progress(PyTreeNode):
    """What the host needs to know after a segment, in one array so that it is one transfer."""

    table: Int[Array, "chunk 4"]

    @property
    def columns(self) -> np.ndarray:
        """By replica: the budget spent, the jobs ended, the fault, and if the window is full."""
        return np.asarray(self.table).T


def advance(
    sim: Sim,
    policy: Policy,
    jobs: Jobs,
    state: States,
    tape: Tape,
    budget: Int[Array, ""],
    changes: Changes | None = None,
    *,
    vectorised: bool,
    devices: int = 1,
) -> tuple[States, Progress, Tape]:
    """Runs each replica on, for at most the budget of `engine.run_segment`.

    The tape comes back with a row for each device; the first is that of the chunk's first replica.
    """
    Advanced = tuple[tuple[States, Progress], Tape]

    def advance_one(jobs: Jobs, held: Any, changes: Any, tape: Tape) -> Advanced:
        state = held if vectorised else unpack(held)
        own, own_policy = _of_replica(sim, policy, changes)
        spent, state, tape = engine.run_segment(own.world, own_policy, jobs, state, tape, budget)
        progress = jnp.stack([spent, state.ended, state.fault, engine.is_full(jobs, state)])
        return (state if vectorised else pack(state), Progress(progress)), tape

    def in_turn(jobs: Jobs, state: States, changes: Any, tape: Tape) -> Advanced:
        def take_next(before: Tape, replica: tuple[Array, Jobs, States, Any]) -> tuple[Tape, Any]:
            # Only the first records, and the others must not stop when its tape is full.
            own = before.replace(stride=tape.stride * (replica[0] == 0), count=jnp.int32(0))
            advanced, after = kernel(lambda: advance_one(*replica[1:], own))
            return after.replace(count=before.count + after.count), advanced

        replicas = (jnp.arange(len(jobs.duration)), jobs, state, changes)
        recorded, advanced = lax.scan(take_next, tape, replicas)
        return advanced, recorded

    def on_one_device(jobs: Jobs, state: States, changes: Any) -> tuple[States, Progress, Tape]:
        run = jax.vmap(advance_one, (0, 0, 0, None), (0, None)) if vectorised else in_turn
        advanced, recorded = run(jobs, state, changes, tape)
        return *advanced, jax.tree.map(lambda array: array[None], recorded)

    results: tuple[States, Progress, Tape] = on_each_device(
        on_one_device, devices, jobs, state, changes
    )
    return results
