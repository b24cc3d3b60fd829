"""Predicts a job's duration from the earlier jobs of its user and its recurring group."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..errors import InputError

PREDICTORS = ("forest", "mean", "median", "oracle")
UNSEEN_RULES = ("zero", "user")
MAX_REFITS = 1000
_FEATURES = ["user", "group"]
_TREES = 100
_MOST_ROWS_A_TREE = 100_000


def identify(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns a trace's times, with its users and groups numbered in order of first appearance.

    A job without a group is grouped with those of the same user, model and GPU count.
    """
    alike = rows["model"] + "\0" + rows["num_gpus"].astype(str)
    group = rows["user"] + "\0" + rows["group"].where(rows["group"] != "", "\0" + alike)
    numbered = {"user": pd.factorize(rows["user"])[0], "group": pd.factorize(group)[0]}
    return rows[["submit_time", "duration"]].assign(**numbered)


@dataclass(frozen=True)
class Predictor:
    name: str
    unseen: str = "zero"  # the paper's rule, by which a job of a new group is tried at once
    refit_every: float | None = None  # seconds

    def predict(self, history: pd.DataFrame, jobs: pd.DataFrame) -> np.ndarray:
        """Predicts the durations of `jobs`. Only the oracle reads more than user and group."""
        if self.name == "oracle":
            return np.asarray(jobs["duration"], np.float64)
        jobs = jobs[_FEATURES]
        if history.empty:
            return np.zeros(len(jobs))
        statistic = "median" if self.name == "median" else "mean"

        def typical(key: str) -> pd.Series:
            return jobs[key].map(history.groupby(key)["duration"].agg(statistic))

        predicted = typical("group")
        if self.name == "forest":
            predicted = predicted.mask(predicted.notna(), _forest(history, jobs))
        if self.unseen == "user":
            predicted = predicted.fillna(typical("user")).fillna(history["duration"].agg(statistic))
        return np.asarray(predicted.fillna(0), np.float64)

    def replay(self, rows: pd.DataFrame, first: int) -> np.ndarray:
        """Predicts the durations of the jobs from row `first` on, refitting as time passes.

        A fit sees only the jobs that would have ended by then if they had not waited.
        """
        submit, jobs = rows["submit_time"].to_numpy(), rows.iloc[first:]
        fitted_at = np.full(len(jobs), submit[first])
        if self.refit_every is not None:
            fitted_at += (submit[first:] - submit[first]) // self.refit_every * self.refit_every
        if (refits := len(np.unique(fitted_at))) > MAX_REFITS:
            raise InputError(
                f"estimator.refit_every={self.refit_every:g} makes {refits:,} fits, past the limit "
                f"of {MAX_REFITS:,}; it is in seconds"
            )
        ends = submit + rows["duration"].to_numpy()
        parts = (self.predict(rows[ends <= time], part) for time, part in jobs.groupby(fitted_at))
        return np.concatenate(list(parts))


def _forest(history: pd.DataFrame, jobs: pd.DataFrame) -> np.ndarray:
    from sklearn.ensemble import RandomForestRegressor  # slow to import, and only needed here

    forest = RandomForestRegressor(
        _TREES, max_samples=min(len(history), _MOST_ROWS_A_TREE), random_state=0
    )
    # The last bits of a generated duration differ between processors, and would break the ties
    # between a tree's splits differently.
    durations = history["duration"].astype(np.float32)
    return np.asarray(forest.fit(history[_FEATURES], durations).predict(jobs))
