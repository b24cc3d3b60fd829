"""Batched simulation of GPU-cluster schedulers. The names here are the public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .asking import decide, make_observation
    from .comparison import OverloadWarning, compare
    from .contract import check_policy
    from .environment import make_env, make_sim, make_vector_env
    from .errors import InputError, PolicyError
    from .papers.dars import plot_denoising
    from .placement.own import Placer
    from .placement.place import place
    from .policies.priority import Priority
    from .presets import Scenario
    from .results import Results, load_results
    from .runs import load_runs
    from .scenario import make_scenario
    from .settings import make_policy
    from .sim.core import Sim, replica_key
    from .sim.interface import Decision, Observation, Policy, Services
    from .sim.stacking import stack
    from .training import adapt, train

__all__ = [
    "Decision",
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
    "training": ("adapt", "train"),
    "papers.dars": ("plot_denoising",),
    "asking": ("decide", "make_observation"),
    "comparison": ("OverloadWarning", "compare"),
    "contract": ("check_policy",),
    "environment": ("make_env", "make_sim", "make_vector_env"),
    "errors": ("InputError", "PolicyError"),
    "placement.own": ("Placer",),
    "placement.place": ("place",),
    "policies.priority": ("Priority",),
    "presets": ("Scenario",),
    "results": ("Results", "load_results"),
    "runs": ("load_runs",),
    "scenario": ("make_scenario",),
    "settings": ("make_policy",),
    "sim.core": ("Sim", "replica_key"),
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
