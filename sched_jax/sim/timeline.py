"""One replica over time: snapshots taken on the device, and the tables made of them."""

import itertools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import Bool, Float, Int

from ..backend.lanes import Flag, first_lane, while_any
from ..backend.pytree import PyTreeNode
from ..backend.rows import gather, set_row
from ..backend.split import Split
from ..cluster.cluster import NIC_LEVEL, RACK_LEVEL, Cluster
from ..workload.resources import MILLI
from .interface import IDLE
from .state import State

MAX_GPUS = 256  # of the cluster's first, whose jobs are kept
_MAX_SNAPSHOTS = 400
_TAPE_LENGTH = 128
_SHARED = -2  # less its thousandths in use, this stands for the job of a GPU with shares on it
_LEVELS = {"nic": NIC_LEVEL, "uplink": RACK_LEVEL}


def racks_of(cluster: Cluster) -> list[list[int]]:
    """Counts the GPUs that a timeline follows, by rack and node."""
    node_of_gpu = np.nonzero(np.asarray(cluster.has_gpu))[0][:MAX_GPUS]
    nodes, gpus = np.unique(node_of_gpu, return_counts=True)
    new_racks = np.flatnonzero(np.diff(np.asarray(cluster.rack)[nodes])) + 1
    return [rack.tolist() for rack in np.split(gpus, new_racks)]


class Snapshot(PyTreeNode):
    """What held during one step, and the time at which it ended."""

    until: Split
    job: Int[Array, "*steps gpus"]  # by its number in the replica, or -1
    total_load: Float[Array, "*steps levels"]
    highest_load: Float[Array, "*steps levels"]
    partner: Int[Array, "*steps gpus"] | None = None  # the second job, if the policy pairs them


class Tape(PyTreeNode):
    """Room for some snapshots of a batch's first replica, so that no event has to call the host."""

    places: Int[Array, " gpus"]  # of the GPUs that are followed, in `gpu_job.ravel()`
    in_level: Bool[Array, "levels links"]
    stride: Int[Array, ""]  # steps between snapshots; 0 records nothing
    steps: Int[Array, ""]  # since the last snapshot
    count: Int[Array, ""]
    snapshots: Snapshot

    @staticmethod
    def blank(cluster: Cluster) -> "Tape":
        places = np.flatnonzero(cluster.has_gpu)[:MAX_GPUS].astype(np.int32)
        links, above = np.arange(len(cluster.topology.capacity)), cluster.topology.link_above
        in_level = np.array([np.isin(links, np.asarray(above)[i]) for i in _LEVELS.values()])
        times, loads = (
            np.zeros((_TAPE_LENGTH, *rest), np.float32) for rest in ((), (len(_LEVELS),))
        )
        jobs, zero = np.zeros((_TAPE_LENGTH, len(places)), np.int32), np.int32(0)
        snapshots = Snapshot(Split(times, times), jobs, loads, loads)  # type: ignore[arg-type]
        return Tape(places, in_level, zero, zero, zero, snapshots)  # type: ignore[arg-type]

    def suited_to(self, state: State) -> "Tape":
        """Gives a blank tape room for the GPUs' second holders, if the state has any."""
        partner = None if state.gpu_partner is None else self.snapshots.job
        return self.replace(snapshots=self.snapshots.replace(partner=partner))

    @property
    def has_room(self) -> Bool[Array, ""]:
        return self.count < _TAPE_LENGTH

    def record(self, state: State, active: Flag, is_last: Bool[Array, ""]) -> "Tape":
        """Counts a step, given the state at its end and before any job leaves."""
        follows = first_lane(active & (self.stride > 0))
        steps = self.steps + follows
        due = follows & ((steps >= self.stride) | first_lane(is_last))

        def job_on(holder: Array) -> Array:
            slot = gather(first_lane(holder).ravel(), self.places)
            return jnp.where(slot == IDLE, IDLE, gather(first_lane(state.slots.facts.index), slot))

        def write(carry: tuple[Array, Snapshot], _: Flag) -> tuple[Array, Snapshot]:
            job, partner = jax.tree.map(job_on, (state.gpu_job, state.gpu_partner))
            if state.ledger is not None:
                shared = gather(first_lane(state.ledger.occupancy.gpu_milli).ravel(), self.places)
                job = jnp.where(shared > 0, _SHARED - shared, job)
            loads = jnp.where(self.in_level, first_lane(state.rates.link_load), 0)
            now = Split(first_lane(state.now.high), first_lane(state.now.low))
            snapshot = Snapshot(now, job, loads.sum(axis=1), loads.max(axis=1), partner)
            return carry[0] + 1, set_row(carry[1], self.count, snapshot)

        # A loop of one turn or none, since a branch would copy the tape.
        start = (self.count, self.snapshots)
        count, snapshots = while_any(lambda carry: carry[0] < self.count + due, write, start)
        return self.replace(steps=jnp.where(due, 0, steps), count=count, snapshots=snapshots)


def _in_steady_order(held: Int[np.ndarray, "steps gpus holders"]) -> np.ndarray:
    """Keeps a job in one column for as long as it holds a GPU, so that its spell is one row."""
    for before, now in itertools.pairwise(held if held.shape[2] > 1 else ()):
        swapped = ((now == before[:, ::-1]) & (now >= 0)).any(axis=1)
        now[swapped] = now[swapped, ::-1]
    return held


@dataclass
class Timeline:
    """A snapshot stands for the time since the one before, which is exact while `stride` is 1."""

    stride: int  # engine steps between snapshots
    _snapshots: list[tuple[float, np.ndarray, np.ndarray]] = field(default_factory=list)

    @staticmethod
    def of(num_jobs: int) -> "Timeline":
        return Timeline(-(-2 * num_jobs // _MAX_SNAPSHOTS))

    def take(self, tape: Tape) -> None:
        """Keeps the snapshots of a tape on the host, and thins them out once there are many."""
        taken, count = tape.snapshots, int(tape.count)
        means = np.asarray(taken.total_load, np.float64) / np.sum(tape.in_level, axis=1)
        loads = np.stack([means, taken.highest_load], axis=2)
        jobs = np.stack([own for own in (taken.job, taken.partner) if own is not None], axis=2)
        self._snapshots += list(zip(taken.until.to_float64(), jobs, loads, strict=True))[:count]
        if len(self._snapshots) > 2 * _MAX_SNAPSHOTS:
            self._snapshots, self.stride = self._snapshots[::-2][::-1], 2 * self.stride

    def allocation(self) -> pd.DataFrame:
        """A row for each spell of a job on a GPU. Those of a pair overlap.

        A GPU with shares on it has the job -1, and the column `shared` says how full it is.
        """
        times = np.array([0, *(time for time, _, _ in self._snapshots)])
        held = _in_steady_order(np.array([job for _, job, _ in self._snapshots]))
        jobs = held.reshape(len(held), -1).T
        edges = np.diff(jobs, prepend=-2, append=-2) != 0
        (gpu, first), (_, last) = np.nonzero(edges[:, :-1]), np.nonzero(edges[:, 1:])
        spells = {
            "gpu": gpu // held.shape[2],
            "job": jobs[gpu, first],
            "start": times[first],
            "end": times[last + 1],
        }
        table = pd.DataFrame(spells).query("job != -1 and end > start").reset_index(drop=True)
        if (table["job"] >= 0).all():
            return table
        shared = (_SHARED - table["job"]).clip(lower=0) / MILLI
        return table.assign(job=table["job"].clip(lower=IDLE), shared=shared)

    def links(self) -> pd.DataFrame:
        """Until each time, the summed sending shares on the NICs and on the racks' uplinks."""
        loads = np.array([load for _, _, load in self._snapshots], np.float64)
        columns = {"time": np.array([time for time, _, _ in self._snapshots])}
        for at, name in enumerate(_LEVELS):
            columns |= {f"{name}_mean": loads[:, at, 0], f"{name}_max": loads[:, at, 1]}
        return pd.DataFrame(columns)
