"""Turns the runner's chunks of replicas into the tables of a run."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..sim.metrics import Outcome
from ..sim.timeline import Timeline

Outcomes = Mapping[str, list[Outcome]]  # by policy


@dataclass(frozen=True)
class JobNames:
    """The text that stands in the table of jobs for the engine's numbers."""

    models: tuple[str, ...]
    trace: pd.DataFrame | None  # the rows that are simulated
    resampled: bool
    tenants: tuple[str, ...] = ()
    keeps_times: bool = True  # whether the trace's jobs arrive as they really did

    @functools.cached_property
    def of_trace(self) -> dict[str, pd.Categorical]:
        assert self.trace is not None
        return {key: pd.Categorical(self.trace[key]) for key in ("user", "model")}

    def users_and_models(
        self, origin: np.ndarray, user: np.ndarray, model: np.ndarray
    ) -> dict[str, pd.Categorical]:
        """Names each job's user and model. A trace's own names take precedence."""
        if self.trace is None:
            codes, numbers = pd.factorize(user, sort=True)
            return {
                "user": pd.Categorical.from_codes(codes, numbers.astype(str)),
                "model": pd.Categorical.from_codes(model, self.models),
            }
        given = self.of_trace["model"]
        both = pd.Index(self.models).append(given.categories.difference([""])).unique()
        named = both.get_indexer(given.categories).astype(np.int32)[given.codes[origin]]
        models = pd.Categorical.from_codes(np.where(named < 0, model, named), both)
        return {"user": self.of_trace["user"].take(origin), "model": models}


def replica_table(
    outcomes: Outcomes, replicas: int, settings: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    """Makes a row for each policy and replica, with the `settings` that vary and the metrics."""
    chunks = [chunk.metrics for of_policy in outcomes.values() for chunk in of_policy]
    labels = {
        "policy": np.repeat(list(outcomes), replicas),
        "replica": np.tile(np.arange(replicas), len(outcomes)),
        **{key: np.tile(values, len(outcomes)) for key, values in settings.items()},
    }
    return pd.DataFrame(labels | {m: np.concatenate([c[m] for c in chunks]) for m in chunks[0]})


def job_table(outcomes: Outcomes, names: JobNames, first_replica: int = 0) -> pd.DataFrame:
    """Makes a row for each policy, replica and job. This empties the outcomes' columns of jobs."""
    chunks = [chunk.jobs for of_policy in outcomes.values() for chunk in of_policy]
    num_jobs = chunks[0]["origin"].shape[1]
    # Popping frees each column's chunks before the next is joined.
    values = {
        key: np.concatenate([chunk.pop(key).ravel() for chunk in chunks]) for key in list(chunks[0])
    }
    origin = values.pop("origin")
    shape = (len(outcomes), len(origin) // (len(outcomes) * num_jobs), num_jobs)
    policy, replica, position = (
        np.broadcast_to(axis, shape).ravel() for axis in np.indices(shape, np.int32, True)
    )
    replica = replica + np.int32(first_replica)
    values |= names.users_and_models(origin, values["user"], values["model"])
    if "tenant" in values:
        values["tenant"] = pd.Categorical.from_codes(values["tenant"], names.tenants)
    numbers = pd.Index(np.arange(num_jobs).astype(str))
    job_id = pd.Categorical.from_codes(position, numbers)
    if names.trace is not None:
        ids = pd.Index(names.trace["job_id"])
        # A resampled replica can hold one job of the trace twice, so its jobs go by number.
        both = ids.append(numbers).unique()
        is_trace = (replica == 0) | (not names.resampled)
        codes = np.where(is_trace, position, both.get_indexer(numbers)[position])
        job_id = pd.Categorical.from_codes(codes, both)
        values["trace_job_id"] = pd.Categorical.from_codes(origin, ids)
        if names.keeps_times and names.trace.get("real_wait", pd.Series()).notna().any():
            values["real_wait"] = np.where(
                is_trace, names.trace["real_wait"].to_numpy()[origin], np.nan
            )
    labels = {"policy": pd.Categorical.from_codes(policy, list(outcomes)), "replica": replica}
    return pd.DataFrame(labels | {"job_id": job_id} | values, copy=False)


def timeline_tables(timelines: Mapping[str, Timeline]) -> list[pd.DataFrame]:
    """Makes the table of the allocation and that of the links, with rows for each policy."""
    return [
        pd.concat({label: table(line) for label, line in timelines.items()}, names=["policy"])
        .reset_index("policy")
        .reset_index(drop=True)
        for table in (Timeline.allocation, Timeline.links)
    ]
