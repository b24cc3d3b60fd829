"""Nodes that fail and are repaired, and the checkpoints to which their jobs go back."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from ...backend.pytree import PyTreeNode
from ...backend.rows import first_true, get_row, narrow, set_row
from ...backend.split import Split
from ..interface import Observation
from .base import Effect

_BRIEFEST = 0.01  # seconds; a fault within one instant would stop no job
_NEVER = 1e30
_ROUNDING = 1e-6  # of progress, which must not put a job just short of its own checkpoint


class _Nodes(PyTreeNode):
    is_down: Bool[Array, " nodes"]
    changes: Split  # the time at which each node next fails or returns
    first: Int[Array, ""]  # the node whose change is the soonest

    @staticmethod
    def of(is_down: Array, changes: Split) -> "_Nodes":
        soonest = narrow(jnp.ones_like(is_down), -changes.high, -changes.low)
        return _Nodes(is_down, changes, first_true(soonest))


class RandomFaults(Effect):
    """Each node fails on its own, at a constant rate. Repair times are exponential too."""

    mean_uptime: float
    mean_repair: float

    def init(self, seen: Observation, key: PRNGKeyArray) -> _Nodes:
        has_gpus = seen.cluster.has_gpu.any(axis=1)
        # A key for each node keeps the faults the same when a batch pads the cluster.
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(has_gpus)))
        # As many nodes start out down as are in the long run.
        luck, rest = jax.vmap(lambda key: jax.random.uniform(key, (2,), minval=2.0**-24))(keys).T
        is_down = has_gpus & (luck * (self.mean_uptime + self.mean_repair) < self.mean_repair)
        seconds = -jnp.log(rest) * jnp.where(is_down, self.mean_repair, self.mean_uptime)
        return _Nodes.of(is_down, Split.of(jnp.where(has_gpus, seconds, _NEVER)))

    def next_event(self, memory: _Nodes, seen: Observation) -> tuple[Array, Array]:
        time = get_row(memory.changes, memory.first)
        return time.high, time.low

    def on_event(self, memory: _Nodes, seen: Observation, key: PRNGKeyArray) -> _Nodes:
        was_down, time = get_row((memory.is_down, memory.changes), memory.first)
        seconds = jnp.where(was_down, self.mean_uptime, self.mean_repair)
        seconds = jnp.maximum(seconds * jax.random.exponential(key), _BRIEFEST)
        row = (~was_down, time.plus(seconds))
        return _Nodes.of(*set_row((memory.is_down, memory.changes), memory.first, row))

    def available(self, memory: _Nodes, seen: Observation) -> Bool[Array, " nodes"]:
        return ~memory.is_down


class _Cursor(PyTreeNode):
    faults: Int[Array, " nodes"]  # that are open; those of one node can overlap
    event: Int[Array, ""]
    start: Float[Array, ""]


class RecordedFaults(Effect):
    """Replays a record of faults. Its last event must lie beyond the end of any run."""

    time: Split  # in order
    node: Int[Array, " events"]
    change: Int[Array, " events"]  # 1 where a fault begins, and -1 where it ends
    starts: tuple[float, float]  # each replica draws its place in the record from this range

    def init(self, seen: Observation, key: PRNGKeyArray) -> _Cursor:
        start = jax.random.uniform(key, (), jnp.float32, *self.starts)
        return _Cursor(jnp.zeros(seen.cluster.num_nodes, jnp.int32), jnp.int32(0), start)

    def next_event(self, memory: _Cursor, seen: Observation) -> tuple[Array, Array]:
        time = get_row(self.time, memory.event).plus(-memory.start)
        return time.high, time.low

    def on_event(self, memory: _Cursor, seen: Observation, key: PRNGKeyArray) -> _Cursor:
        node, change = get_row((self.node, self.change), memory.event)
        faults = set_row(memory.faults, node, get_row(memory.faults, node) + change)
        return memory.replace(faults=faults, event=memory.event + 1)

    def available(self, memory: _Cursor, seen: Observation) -> Bool[Array, " nodes"]:
        return memory.faults == 0


class _Losses(PyTreeNode):
    saved: Float[Array, " slots"]  # the progress at which each job last started
    gpu_time: Float[Array, ""]
    failures: Int[Array, ""]


class Checkpoints(Effect):
    """Sends a job that fails back to its last checkpoint.

    The time to save one is spread over the work before it, which needs no events. A job reaches
    each checkpoint at the same time as if it had stopped to save.
    """

    interval: float  # seconds of work
    save_seconds: float
    preemption_loses_work: bool

    def init(self, seen: Observation, key: PRNGKeyArray) -> _Losses:
        return _Losses(jnp.zeros(seen.num_slots), jnp.float32(0), jnp.int32(0))

    def speed_factor(self, memory: Any, seen: Observation) -> Float[Array, " slots"]:
        return 1 / (1 + seen.speed * self.save_seconds / self.interval)

    def accrue(self, memory: _Losses, seen: Observation, seconds: Array) -> _Losses:
        # A job that takes over a slot has no progress yet.
        return memory.replace(saved=jnp.minimum(memory.saved, seen.progress))

    def on_stop(
        self, memory: _Losses, seen: Observation, stopped: Bool[Array, " slots"], planned: bool
    ) -> tuple[_Losses, Float[Array, " slots"]]:
        since = jnp.maximum(seen.progress - memory.saved, 0)
        checkpoints = jnp.floor((since + _ROUNDING * seen.progress) / self.interval)
        loses = stopped & (self.preemption_loses_work if planned else True)
        lost = jnp.where(loses, jnp.maximum(since - checkpoints * self.interval, 0), 0)
        gpu_seconds = jnp.where(
            seen.speed > 0, lost * seen.request.in_gpus(seen.gpus) / seen.speed, 0
        )
        if seen.pairs is not None:
            gpu_seconds *= jnp.where(seen.pairs.partner >= 0, 0.5, 1)
        return _Losses(
            jnp.where(stopped, seen.progress - lost, memory.saved),
            memory.gpu_time + gpu_seconds.sum(),
            memory.failures + (0 if planned else stopped.sum(dtype=jnp.int32)),
        ), lost

    def metrics(self, memory: _Losses) -> dict[str, Array]:
        return {"lost_gpu_time": memory.gpu_time, "job_failures": memory.failures}
