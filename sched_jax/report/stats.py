"""Means over replicas, with 95% intervals. One replica gives no interval: NaN."""

import numpy as np
import pandas as pd
from scipy.special import stdtrit

BOUND, GAP = "lower_bound", "gap_to_bound"


def _half_width(samples: np.ndarray) -> np.ndarray:
    """Gives half the width of Student's 95% interval for the mean of each column."""
    count = len(samples)
    if count < 2:
        return np.full(samples.shape[1], np.nan)
    return np.asarray(stdtrit(count - 1, 0.975) * samples.std(axis=0, ddof=1) / np.sqrt(count))


def _by_policy(replicas: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {
        str(policy): rows.drop(columns="policy").set_index("replica").sort_index()
        for policy, rows in replicas.groupby("policy", sort=False)
    }


def _interval(name: str, prefix: str, centre: np.ndarray, samples: np.ndarray) -> dict[str, object]:
    half = _half_width(samples)
    return {name: centre, f"{prefix}_low": centre - half, f"{prefix}_high": centre + half}


def _gap(rows: pd.DataFrame) -> dict[str, object]:
    """Gives the mean JCT over the mean bound, less 1, with an interval by the delta method."""
    jct, bound = (rows[[name]].to_numpy() for name in ("mean_jct", BOUND))
    scale = np.where(bound.mean(axis=0) > 0, bound.mean(axis=0), np.nan)
    ratio = jct.mean(axis=0) / scale
    return _interval("mean", "ci", ratio - 1, (jct - ratio * bound) / scale)


def summarise(replicas: pd.DataFrame) -> pd.DataFrame:
    tables = []
    for policy, rows in _by_policy(replicas).items():
        values = rows.to_numpy()
        columns = _interval("mean", "ci", values.mean(axis=0), values)
        tables.append(pd.DataFrame({"policy": policy, "metric": rows.columns, **columns}))
        if BOUND in rows and "mean_jct" in rows:
            tables.append(pd.DataFrame({"policy": policy, "metric": GAP, **_gap(rows)}))
    return pd.concat(tables, ignore_index=True)


def pair_with_first(replicas: pd.DataFrame) -> pd.DataFrame:
    """Compares each policy with the first, replica by replica.

    `change` is the ratio of the means less one; its interval comes from the delta method.
    """
    policies = _by_policy(replicas)
    first = next(iter(policies))
    base = policies[first].to_numpy()
    scale = np.where(base.mean(axis=0) == 0, np.nan, base.mean(axis=0))
    tables = []
    for policy, rows in policies.items():
        values = rows.to_numpy()
        ratio = values.mean(axis=0) / scale
        columns = {
            **_interval("difference", "ci", (values - base).mean(axis=0), values - base),
            **_interval("change", "change", ratio - 1, (values - ratio * base) / scale),
        }
        labels = {"policy": policy, "baseline": first, "metric": rows.columns}
        tables.append(pd.DataFrame(labels | columns))
    paired = pd.concat(tables, ignore_index=True)
    return paired[paired["policy"] != first].reset_index(drop=True)


def against(baseline: pd.DataFrame, rows: pd.DataFrame, metric: str = "mean_jct") -> pd.Series:
    """Compares one policy's replicas with a baseline's, replica by replica."""
    both = pd.concat([baseline.assign(policy="baseline"), rows.assign(policy="it")])
    return pair_with_first(both).set_index("metric").loc[metric]
