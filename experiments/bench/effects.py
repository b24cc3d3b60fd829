"""What failures, checkpoints, quotas, deadlines, limits and energy add to the cost of an event."""

from collections.abc import Sequence
from typing import Any

from sched_jax.report.table import grid
from sched_jax.run.comparison import Comparison
from sched_jax.scenario.building import make_scenario

from .timing import time_comparison

_OFF: dict[str, Any] = {
    "failures": {"rate": 0, "save_seconds": 0},
    "tenants": {"shares": None, "quotas": None},
    "energy": {"measure": False},
    "workload": {"deadline_share": 0, "limit_accuracy": None},
}


def measure_effects(policies: Sequence[str], replicas: int) -> list[str]:
    scenarios, rows = [make_scenario("production", **_OFF), make_scenario("production")], []
    for name in policies:
        off, on = (
            time_comparison(Comparison(each, [name], replicas=replicas)).seconds_per_decision
            for each in scenarios
        )
        rows.append([name, f"{off * 1e6:.1f}", f"{on * 1e6:.1f}", f"{on / off:.2f}x"])
    return [grid(["scenario=production", "µs an event, off", "on", "cost"], rows)]
