"""The scenarios. docs/scenarios.md says which of their numbers are measured and which assumed."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .cluster.spec import MAX_NODES, ClusterSpec
from .estimate.online import Online
from .sim.physics import Physics
from .workload.spec import WorkloadSpec
from .workload.trace import Trace


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """A cluster, its jobs, the physics and what schedulers may know. Made by `make_scenario`."""

    name: str
    cluster: ClusterSpec = field(default_factory=ClusterSpec)
    workload: WorkloadSpec = field(default_factory=WorkloadSpec)
    physics: Physics = field(default_factory=Physics)
    knowledge: str = "oracle"
    estimator: Online = field(default_factory=Online)
    load: float | None = None  # None: a trace as it is
    trace: Trace | None = None
    read: Mapping[str, Any] = field(default_factory=dict)  # the keys that the trace was read with
    resample: bool = True
    conventions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # knobs, by policy

    @property
    def has_own_jobs(self) -> bool:
        """Whether the jobs are of the kind that the policies were tuned on."""
        mix = self.workload.sizes if self.trace is None else self.trace.format
        return mix == SCENARIOS[self.name].workload.sizes


_FIXED_BATCH = {"adapt_batch": False}
_POLLUX_AUTHORS: dict[str, Mapping[str, Any]] = {
    "tiresias": {
        "placer": "emptiest",
        "thresholds": [16 * 3600],
        "count_gpus": True,
        "running_first": False,
    },
    "optimus": {"placer": "emptiest", **_FIXED_BATCH},
    "pollux": {"placer": "pack", "fairness": 1, "restart_cost": 30, "growth": 2, "interval": 60},
    **dict.fromkeys(("drf", "themis", "afs", "waterfill", "dars"), _FIXED_BATCH),
}

_PRESETS = (
    Scenario(name="pollux", load=0.7),
    Scenario(
        name="pollux_paper",
        physics=Physics(contention=0.0, round=60.0),
        load=0.7,
        conventions=_POLLUX_AUTHORS,
    ),
    Scenario(
        name="parameter_server",
        cluster=ClusterSpec(
            nodes=13,
            gpus_per_node=(2,) * 6 + (0,) * 7,
            cpus_per_node=(8,) * 6 + (16,) * 7,
            memory_gb=(48,) * 6 + (80,) * 7,
            nodes_per_rack=13,
            nic_gbps=1,
        ),
        workload=WorkloadSpec(jobs=64, sizes="parameter_server", sigma=0.8),
        physics=Physics(round=600.0),
        knowledge="online",
        load=0.8,
    ),
    Scenario(
        name="genai",
        cluster=ClusterSpec(
            nodes=32,
            gpus_per_node=8,
            gpu_type=("h100", "a100"),
            cpus_per_node=128,
            memory_gb=1024,
            nodes_per_rack=8,
            inside_node_gbps=2400,
            nic_gbps=200,
            uplink_gbps=400,
        ),
        workload=WorkloadSpec(
            sizes="genai", arrivals="bursty", burst_size=16, sigma=0.8, model="resnet50"
        ),
        physics=Physics(pause=60.0),
        knowledge="online",
        load=0.45,
    ),
    Scenario(
        name="interference",
        cluster=ClusterSpec(
            nodes=8,
            gpus_per_node=8,
            gpu_type="v100",
            cpus_per_node=96,
            memory_gb=768,
            inside_node_gbps=1200,
            nic_gbps=100,
            uplink_gbps=200,
        ),
        workload=WorkloadSpec(sizes="interference", sigma=0.8, model="resnet50_b64"),
        knowledge="online",
        load=0.5,  # each task has its own
        # Placers are compared here, so Tetris keeps their job order and only chooses nodes.
        conventions={"tetris": {"by_arrival": True, "placer": "emptiest"}},
    ),
    Scenario(
        name="pipeline",
        cluster=ClusterSpec(
            gpus_per_node=8,
            gpu_type="a100",
            cpus_per_node=96,
            memory_gb=1024,
            nodes_per_rack=MAX_NODES,  # one switch, at any size
            inside_node_gbps=2400,
            nic_gbps=10,
        ),
        workload=WorkloadSpec(jobs=800, sizes="pipeline", sigma=1.2, model="resnet50"),
        knowledge="online",
        estimator=Online(predictor="forest"),
        load=0.6,
    ),
)
SCENARIOS = {scenario.name: scenario for scenario in _PRESETS}


def differing_setting(stored: Mapping[str, Any], config: Mapping[str, Any]) -> str | None:
    """The first key on which a stored run differs, given the defaults of keys added since."""
    defaults = json.loads(json.dumps(dataclasses.asdict(Scenario(name=""))))

    def completed(key: str, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if key == "policies":
            return {label: _LATER_KNOBS | knobs for label, knobs in value.items()}
        return defaults[key] | value if isinstance(defaults.get(key), dict) else value

    def differs(key: str) -> bool:
        if key == "batching" or (key == "profiles_digest" and key not in stored):
            return False  # no result depends on the first, and older runs did not record the second
        old, new = (completed(key, settings.get(key)) for settings in (stored, config))
        # As text, because a knob that is NaN would otherwise differ from itself.
        same = old == new or json.dumps(old) == json.dumps(new)
        return not (same or (old in (None, {}) and new in (None, {})))

    return next(filter(differs, dict.fromkeys([*config, *stored])), None)


_LATER_KNOBS = {"mapper": "heavy_edge", "by_arrival": False}
