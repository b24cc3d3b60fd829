"""A scenario: the cluster, the jobs, the physics and what schedulers may know."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .cluster.spec import ClusterSpec
from .errors import InputError, check_choice, check_flag, check_number
from .io.traces import read_trace
from .sim.physics import PHYSICS, Physics
from .sim.state import World
from .workload.catalog import shipped_models
from .workload.sources import Workload, generated, replayed
from .workload.spec import WorkloadSpec
from .workload.trace import Trace

Part = TypeVar("Part", ClusterSpec, WorkloadSpec, Physics)
KNOWLEDGE = ("oracle",)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """Made by `make_scenario`."""

    name: str
    cluster: ClusterSpec = field(default_factory=ClusterSpec)
    workload: WorkloadSpec = field(default_factory=WorkloadSpec)
    physics: Physics = PHYSICS["full"]
    knowledge: str = "oracle"
    load: float | None = None  # None: a trace as it is
    trace: Trace | None = None
    resample: bool = True


SCENARIOS = {"pollux": Scenario(name="pollux", load=0.7)}


def make_scenario(
    name: str = "pollux",
    *,
    trace: str | os.PathLike[str] | None = None,
    load: float | None = None,
    cluster: Mapping[str, Any] | None = None,
    workload: Mapping[str, Any] | None = None,
    physics: str | Mapping[str, Any] | None = None,
    knowledge: str | None = None,
    resample: bool = True,
) -> Scenario:
    """A preset with some of its settings changed. The keys are those of the command line.

    `physics` is the name of a preset, or keys such as `{"preset": "ideal", "round": 60}`.
    """
    check_choice("scenario", name, SCENARIOS)
    preset = SCENARIOS[name]
    physics = {"preset": physics} if isinstance(physics, str) else dict(physics or {})
    base = preset.physics
    if (physics_name := physics.pop("preset", None)) is not None:
        check_choice("physics", physics_name, PHYSICS)
        base = PHYSICS[physics_name]
    knowledge = preset.knowledge if knowledge is None else knowledge
    check_choice("knowledge", knowledge, KNOWLEDGE)
    if load is not None:
        load = check_number("load", load, 1e-4, 1e4)
    if trace is not None:
        for key in (workload or {}).keys() & _GENERATOR_KEYS:
            raise InputError(f"workload.{key} shapes generated jobs, so it cannot go with trace=")
    scenario = Scenario(
        name=name,
        cluster=_changed("cluster", preset.cluster, cluster),
        workload=_changed("workload", preset.workload, workload),
        physics=_changed("physics", base, physics).checked(),
        knowledge=knowledge,
        load=preset.load if load is None and trace is None else load,
        resample=check_flag("resample", resample),
        trace=None if trace is None else read_trace(trace),
    )
    scenario.workload.check()
    return scenario


_GENERATOR_KEYS = {key.name for key in dataclasses.fields(WorkloadSpec)} - {"model", "block"}


def _changed(section: str, part: Part, changes: Mapping[str, Any] | None) -> Part:
    if not isinstance(changes, Mapping | None):
        raise InputError(f"{section} takes keys, such as {section}.KEY=VALUE, not {changes!r}")
    for key in changes or {}:
        check_choice(f"{section} key", key, [known.name for known in dataclasses.fields(part)])
    return dataclasses.replace(part, **(changes or {}))


def build(scenario: Scenario) -> tuple[World, Workload]:
    """The arrays that the engine runs on."""
    cluster, models = scenario.cluster.build(), shipped_models()
    if scenario.trace is not None:
        workload = replayed(
            scenario.trace, scenario.workload, models, cluster, scenario.load, scenario.resample
        )
    else:
        assert scenario.load is not None
        workload = generated(scenario.workload, models, cluster, scenario.load)
    return World(cluster, workload.profiles, scenario.physics, workload.num_sizes), workload
