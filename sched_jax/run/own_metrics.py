"""A user's own metrics, each a function of one replica's table of jobs."""

import numbers
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from ..errors import InputError, to_python
from ..report.stats import BOUND, GAP
from ..sim.metrics import METRIC_NAMES, Outcome
from .tables import JobNames, job_table

MetricFn = Callable[[pd.DataFrame], Any]

# The other columns of the tables of a run and of a sweep.
_TAKEN = (
    *(*METRIC_NAMES, BOUND, GAP),
    *("policy", "replica", "run", "seed", "base", "x", "scenario", "trace", "trace_digest"),
    *("read", "load", "resample", "knowledge", "estimator", "trim"),
)


class OwnMetrics:
    """Adds the metrics to each chunk of replicas, before any of its jobs are dropped."""

    def __init__(
        self, functions: Mapping[str, MetricFn] | None, names: JobNames, of_effects: Sequence[str]
    ) -> None:
        if not isinstance(functions, Mapping | None):
            raise InputError(f"metrics must map names to functions, not {functions!r}")
        self.functions, self._names, self._lock = dict(functions or {}), names, threading.Lock()
        self.of_effects = of_effects
        for name in (*of_effects, *self.functions):
            if not (isinstance(name, str) and name.strip() and name.isprintable()) or "." in name:
                raise InputError(f"a metric's name must be text without a dot, not {name!r}")
            if name in _TAKEN or (name in of_effects and name in self.functions):
                raise InputError(f"the results have a column {name} already; rename that metric")
        for name, function in self.functions.items():
            if not callable(function):
                raise InputError(f"metric {name} must be a function of jobs, not {function!r}")

    def __call__(self, policy: str, replicas: Int[np.ndarray, " n"], outcome: Outcome) -> Outcome:
        if not self.functions:
            return outcome
        with self._lock:  # cores finish chunks at once, and a user's function may not expect that
            chunk = {policy: [Outcome({}, dict(outcome.jobs))]}
            table = job_table(chunk, self._names, first_replica=int(replicas[0]))
            table = table.astype(dict.fromkeys(table.select_dtypes("category"), str))
            size = len(table) // len(replicas)
            jobs = [table.iloc[at : at + size] for at in range(0, len(table), size)]
            found = {
                name: np.array([self._value(name, own) for own in jobs]) for name in self.functions
            }
        return Outcome(outcome.metrics | found, outcome.jobs)

    def first_changed(self, jobs: pd.DataFrame, replicas: pd.DataFrame) -> str | None:
        """Names a metric that no longer gives its stored value for a stored replica's jobs."""
        stored = replicas.set_index(["policy", "replica"])
        for replica, own in jobs.groupby(["policy", "replica"]):
            for name in self.functions:
                if not np.array_equal(self._value(name, own), stored.at[replica, name], True):
                    return name
        return None

    def _value(self, name: str, jobs: pd.DataFrame) -> float:
        try:
            value = self.functions[name](jobs.reset_index(drop=True))
        except Exception as error:
            raise InputError(
                f"metric {name} failed on replica {jobs['replica'].iloc[0]} of policy "
                f"{jobs['policy'].iloc[0]}, with {type(error).__name__}: {error}. "
                f"The columns are: {', '.join(jobs)}"
            ) from error
        if not isinstance(number := to_python(name, value), numbers.Real):
            raise InputError(f"metric {name} must return one number, not {type(value).__name__}")
        return float(number)
