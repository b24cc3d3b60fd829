"""Means over replicas, with 95% intervals. One replica gives no interval: NaN."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

BOUND, GAP = "lower_bound", "gap_to_bound"
MEMBER = "member"  # the column that tells apart the trainings of one policy
_NUMBERED = r"#(\d+)(?= |$)"


class _Noise(NamedTuple):
    """One source of variance in each metric's mean."""

    variance: np.ndarray
    freedom: int

    def scaled(self, factor: np.ndarray) -> "_Noise":
        return _Noise(self.variance * factor**2, self.freedom)


def member_label(label: object, number: int) -> str:
    return f"{label}#{number}"


def pooled(replicas: pd.DataFrame) -> pd.DataFrame:
    """Gives the policies `A#1`, `A#2` and so on the label `A`, under which all here pools them."""
    labels = replicas["policy"].astype(str)
    member = labels.str.extract(_NUMBERED, expand=False)
    if member.isna().all():
        return replicas
    return replicas.assign(policy=labels.str.replace(_NUMBERED, "", regex=True), **{MEMBER: member})


def _half_width(samples: np.ndarray, *others: _Noise) -> np.ndarray:
    """Gives half the width of Student's 95% interval for the mean of each column.

    Further sources of noise add their variance, with Satterthwaite's degrees of freedom.
    """
    count = len(samples)
    if count < 2:
        return np.full(samples.shape[1], np.nan)
    noises = [_Noise(samples.var(axis=0, ddof=1) / count, count - 1), *others]
    variance, freedom = sum(noise.variance for noise in noises), count - 1
    if others:
        spread = sum(noise.variance**2 / noise.freedom for noise in noises)
        freedom = np.divide(variance**2, spread, out=np.ones_like(spread), where=spread > 0)
    return np.asarray(stdtrit(freedom, 0.975) * np.sqrt(variance))


def _by_policy(replicas: pd.DataFrame) -> dict[str, tuple[pd.DataFrame, list[_Noise]]]:
    return {
        str(policy): _over_members(rows.drop(columns="policy"))
        for policy, rows in replicas.groupby("policy", sort=False)
    }


def _over_members(rows: pd.DataFrame) -> tuple[pd.DataFrame, list[_Noise]]:
    """Gives each replica's mean over the trainings, and the noise that training adds."""
    metrics = rows.drop(columns=MEMBER, errors="ignore").set_index("replica").sort_index()
    if MEMBER not in rows or (members := rows[MEMBER].nunique()) < 2:
        return metrics, []
    # Trainings and replicas are crossed. What is left beside their effects is in both variances.
    means = metrics.groupby("replica").mean()
    residual = rows.set_index([MEMBER, "replica"]).sub(means, level="replica")
    effects, count = residual.groupby(MEMBER).mean(), len(means)
    left = (residual.sub(effects, level=MEMBER) ** 2).sum() / (members - 1) / max(count - 1, 1)
    variance = (effects.var() - left / count).clip(lower=0) / members
    return means, [_Noise(variance.to_numpy(), members - 1)]


def _interval(
    name: str, prefix: str, centre: np.ndarray, samples: np.ndarray, *others: _Noise
) -> dict[str, object]:
    half = _half_width(samples, *others)
    return {name: centre, f"{prefix}_low": centre - half, f"{prefix}_high": centre + half}


def _gap(rows: pd.DataFrame, training: list[_Noise]) -> dict[str, object]:
    """Gives the mean JCT over the mean bound, less 1, with an interval by the delta method."""
    jct, bound = (rows[[name]].to_numpy() for name in ("mean_jct", BOUND))
    scale = np.where(bound.mean(axis=0) > 0, bound.mean(axis=0), np.nan)
    ratio = jct.mean(axis=0) / scale
    is_jct = rows.columns == "mean_jct"
    noises = (_Noise(own.variance[is_jct], own.freedom).scaled(1 / scale) for own in training)
    return _interval("mean", "ci", ratio - 1, (jct - ratio * bound) / scale, *noises)


def summarise(replicas: pd.DataFrame) -> pd.DataFrame:
    tables = []
    for policy, (rows, training) in _by_policy(replicas).items():
        values = rows.to_numpy()
        columns = _interval("mean", "ci", values.mean(axis=0), values, *training)
        tables.append(pd.DataFrame({"policy": policy, "metric": rows.columns, **columns}))
        if BOUND in rows and "mean_jct" in rows:
            tables.append(pd.DataFrame({"policy": policy, "metric": GAP, **_gap(rows, training)}))
    return pd.concat(tables, ignore_index=True)


def pair_with_first(replicas: pd.DataFrame) -> pd.DataFrame:
    """Compares each policy with the first, replica by replica.

    `change` is the ratio of the means less one; its interval comes from the delta method.
    """
    policies = _by_policy(replicas)
    first = next(iter(policies))
    base, theirs = policies[first][0].to_numpy(), policies[first][1]
    scale = np.where(base.mean(axis=0) == 0, np.nan, base.mean(axis=0))
    tables = []
    for policy, (rows, own) in policies.items():
        values = rows.to_numpy()
        ratio = values.mean(axis=0) / scale
        gaps = values - base
        noises = [*(x.scaled(1 / scale) for x in own), *(x.scaled(ratio / scale) for x in theirs)]
        columns = {
            **_interval("difference", "ci", gaps.mean(axis=0), gaps, *own, *theirs),
            **_interval("change", "change", ratio - 1, (values - ratio * base) / scale, *noises),
        }
        labels = {"policy": policy, "baseline": first, "metric": rows.columns}
        tables.append(pd.DataFrame(labels | columns))
    paired = pd.concat(tables, ignore_index=True)
    return paired[paired["policy"] != first].reset_index(drop=True)


def against(baseline: pd.DataFrame, rows: pd.DataFrame, metric: str = "mean_jct") -> pd.Series:
    """Compares one policy's replicas with a baseline's, replica by replica."""
    both = pd.concat([baseline.assign(policy="baseline"), rows.assign(policy="it")])
    return pair_with_first(both).set_index("metric").loc[metric]
