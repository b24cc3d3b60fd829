"""Batched simulation of GPU-cluster schedulers. The names here are the public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .envs.environment import make_env, make_sim, make_vector_env
    from .errors import InputError, PolicyError
    from .papers.dars import plot_denoising
    from .placement.own import Placer
    from .placement.place import place
    from .policies.priority import Priority
    from .registry import make_policy
    from .run.asking import decide, make_observation
    from .run.comparison import OverloadWarning, compare
    from .run.contract import check_policy
    from .run.results import Results, load_results
    from .run.runs import load_runs
    from .run.training import adapt, train
    from .scenario.building import make_scenario
    from .scenario.presets import Scenario
    from .sim.core import Sim, replica_key
    from .sim.effects import Effect
    from .sim.interface import Decision, Observation, Policy, Services
    from .sim.stacking import stack
    from .workload.step_time import StepTimeModel

__all__ = [
    "Decision",
    "Effect",
    "InputError",
    "Observation",
    "OverloadWarning",
    "Placer",
    "Policy",
    "PolicyError",
    "Priority",
    "Results",
    "Scenario",
    "Services",
    "Sim",
    "StepTimeModel",
    "adapt",
    "check_policy",
    "compare",
    "decide",
    "load_results",
    "load_runs",
    "make_env",
    "make_observation",
    "make_policy",
    "make_scenario",
    "make_sim",
    "make_vector_env",
    "place",
    "plot_denoising",
    "replica_key",
    "stack",
    "train",
]

# Each is imported on first use, so that the command line starts without JAX.
_HOMES = {
    "run.training": ("adapt", "train"),
    "papers.dars": ("plot_denoising",),
    "run.asking": ("decide", "make_observation"),
    "run.comparison": ("OverloadWarning", "compare"),
    "run.contract": ("check_policy",),
    "envs.environment": ("make_env", "make_sim", "make_vector_env"),
    "errors": ("InputError", "PolicyError"),
    "placement.own": ("Placer",),
    "placement.place": ("place",),
    "policies.priority": ("Priority",),
    "scenario.presets": ("Scenario",),
    "run.results": ("Results", "load_results"),
    "run.runs": ("load_runs",),
    "scenario.building": ("make_scenario",),
    "registry": ("make_policy",),
    "sim.core": ("Sim", "replica_key"),
    "sim.effects": ("Effect",),
    "workload.step_time": ("StepTimeModel",),
    "sim.stacking": ("stack",),
    "sim.interface": ("Decision", "Observation", "Policy", "Services"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
