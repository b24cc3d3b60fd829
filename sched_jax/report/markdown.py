"""Tables of built-in policies for the docs, from the rows of their replicas."""

from collections.abc import Mapping, Sequence

import pandas as pd

from .stats import BOUND, GAP, pair_with_first, summarise
from .table import GAP_HEADING, METRICS, change, gap, with_interval

_RANKED_METRICS = ("p99_jct", "utility", "restarts", "cross_rack_bytes")
_IN_PRODUCTION = ("p99_jct", "deadline_misses", "jain_index", "lost_gpu_time", "energy_kwh")


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left_aligned: int = 1) -> str:
    rule = ["---" if i < left_aligned else "---:" for i in range(len(header))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def knob(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(knob, value))}]"
    return f"{value:.10g}" if isinstance(value, float) else str(value).lower()


def _by_jct(replicas: pd.DataFrame) -> list[str]:
    return list(
        replicas.groupby("policy", sort=False)["mean_jct"].mean().sort_values(kind="stable").index
    )


def ranking(replicas: pd.DataFrame) -> str:
    order = _by_jct(replicas)
    replicas = pd.concat(replicas[replicas["policy"] == policy] for policy in order)
    means, changes = (
        f(replicas).set_index(["policy", "metric"]) for f in (summarise, pair_with_first)
    )
    shown = _IN_PRODUCTION if set(_IN_PRODUCTION) <= set(replicas) else _RANKED_METRICS
    metrics = [metric for metric in shown if replicas[metric].any()]
    has_bound = BOUND in replicas
    rows = [
        [
            policy,
            with_interval(means.loc[policy, "mean_jct"]),
            "" if policy == order[0] else change(changes.loc[policy, "mean_jct"]),
            *([gap(means.loc[policy, GAP])] if has_bound else []),
            *(with_interval(means.loc[policy, metric], METRICS[metric][1]) for metric in metrics),
        ]
        for policy in order
    ]
    titles = [GAP_HEADING] * has_bound + [METRICS[metric][0] for metric in metrics]
    return table(["policy", "mean JCT (s)", "against the best", *titles], rows)


def ranks_side_by_side(runs: Mapping[str, pd.DataFrame]) -> str:
    orders = [_by_jct(replicas) for replicas in runs.values()]
    means = [summarise(replicas).set_index(["policy", "metric"]) for replicas in runs.values()]
    rows = [
        [
            policy,
            *(
                f"{order.index(policy) + 1}: {with_interval(mean.loc[policy, 'mean_jct'])}"
                for order, mean in zip(orders, means, strict=True)
            ),
        ]
        for policy in orders[0]
    ]
    return table(["policy", *runs], rows)


def ratios(replicas: pd.DataFrame) -> str:
    """Tabulates each policy's JCT and makespan as ratios to the first policy's."""
    paired = pair_with_first(replicas).set_index(["policy", "metric"])

    def cell(policy: str, metric: str) -> str:
        mid, low, high = 1 + paired.loc[(policy, metric), ["change", "change_low", "change_high"]]
        return f"{mid:.3f} [{low:.3f}, {high:.3f}]"

    first, *others = replicas["policy"].unique()
    rows = [[policy, cell(policy, "mean_jct"), cell(policy, "makespan")] for policy in others]
    return table(["", "mean JCT", "makespan"], [[first, "1", "1"], *rows])
