"""The `failures.` keys, and the effects that they call for."""

from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from ..errors import InputError, check_count, check_flag, check_number
from ..io.faults import read_faults
from ..ops.split import Split
from ..sim.effects import Effect
from ..sim.failures import Checkpoints, RandomFaults, RecordedFaults
from ..workload.jobs import MAX_SECONDS

_DAY = 86_400.0
_BRIEFEST = 1.0  # seconds for which a recorded fault lasts, at least
_NEVER = 1e30


@dataclass(frozen=True, kw_only=True)
class Failures:
    rate: float = 0.0  # faults in 1,000 node-days
    repair: float = 5.54 * _DAY  # mean seconds; the default is InfiniteHBD's
    file: str | None = None  # a record of faults, in place of both
    start: float | str = 0.0  # seconds into the record, or "random"
    nodes: int | None = None  # of the recorded cluster, with those that never failed
    checkpoint_interval: float = 3600.0  # seconds of work
    save_seconds: float = 0.0
    preemption_loses_work: bool = False

    @property
    def path(self) -> Path | None:
        return None if self.file is None else Path(str(self.file)).expanduser()

    def check(self) -> None:
        check_number("failures.rate", self.rate, 0, 1e8)
        check_number("failures.repair", self.repair, 0, MAX_SECONDS)
        check_number("failures.checkpoint_interval", self.checkpoint_interval, 0, MAX_SECONDS)
        check_number("failures.save_seconds", self.save_seconds, 0, 1e6)
        check_flag("failures.preemption_loses_work", self.preemption_loses_work)
        if self.start != "random":
            check_number("failures.start", self.start, 0, MAX_SECONDS)
        if self.nodes is not None:
            check_count("failures.nodes", self.nodes, 1, 10**9)
        if self.file is None and (self.start or self.nodes):
            raise InputError("failures.start and failures.nodes go only with failures.file")
        if self.file is not None and self.rate:
            raise InputError("failures.file replaces failures.rate; give only one of them")
        if self.save_seconds and not self.checkpoint_interval:
            raise InputError("failures.save_seconds needs a failures.checkpoint_interval above 0")

    def effects(self, nodes: int, notes: list[str]) -> dict[str, Effect]:
        effects: dict[str, Effect] = {}
        if self.rate:
            effects["failures.nodes"] = RandomFaults(1000 * _DAY / self.rate, float(self.repair))
        if self.path is not None:
            effects["failures.nodes"] = self._recorded(read_faults(self.path), nodes, notes)
        if effects or self.save_seconds or self.preemption_loses_work:
            interval = max(float(self.checkpoint_interval), 1e-3)
            effects["failures.checkpoints"] = Checkpoints(
                interval, float(self.save_seconds), self.preemption_loses_work
            )
        return effects

    def _recorded(self, faults: pd.DataFrame, nodes: int, notes: list[str]) -> RecordedFaults:
        span, node = float(faults["end"].max()), self._node_numbers(faults["node"], nodes)
        if not (is_here := node < nodes).all():
            notes.append(
                f"Of the record's {len(faults):,} faults, {is_here.sum():,} are on the "
                f"{nodes:,} nodes that stand for this cluster's."
            )
        faults, node = faults[is_here], node[is_here]
        ends = np.maximum(faults["end"], faults["start"] + _BRIEFEST)
        time = np.concatenate([faults["start"], ends, [_NEVER]])
        change = np.append(np.repeat([1, -1], len(faults)), 0)
        order = np.argsort(time, kind="stable")
        starts = (0.0, span) if isinstance(self.start, str) else (self.start + 0.0,) * 2
        return RecordedFaults(
            Split.from_float64(time[order]),
            jax.device_put(np.concatenate([node, node, [0]])[order].astype(np.int32)),
            jax.device_put(change[order].astype(np.int32)),
            starts,
        )

    def _node_numbers(self, names: pd.Series, nodes: int) -> np.ndarray:
        """Takes whole numbers as they are, and spreads other names over the recorded cluster."""
        if names.str.fullmatch("[0-9]{1,9}").all():
            return np.asarray(names.astype(int))
        rank, distinct = pd.factorize(names, sort=True)
        if (self.nodes or len(distinct)) < len(distinct):
            raise InputError(
                f"{self.file}: names {len(distinct):,} nodes, more than failures.nodes"
            )
        return np.asarray(rank * max(self.nodes or len(distinct), nodes) // len(distinct))
