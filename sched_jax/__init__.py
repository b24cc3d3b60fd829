"""Batched simulation of GPU-cluster schedulers. The names here are the public API."""

import ast
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .envs.environment import make_env, make_sim, make_vector_env
    from .errors import InputError, PolicyError
    from .learn.actor import Actor
    from .learn.checkpoints import load_params
    from .papers.dars_figures import plot_denoising
    from .placement.own import Placer
    from .placement.place import place
    from .policies.priority import Priority
    from .registry import make_policy
    from .run.asking import decide, make_observation
    from .run.comparison import OverloadWarning, compare
    from .run.contract import check_policy
    from .run.results import Results, load_results
    from .run.runs import load_runs
    from .run.training import adapt, make_trainer, train
    from .scenario.building import make_scenario
    from .scenario.presets import Scenario
    from .sim.core import Sim, replica_key
    from .sim.effects import Effect
    from .sim.interface import Decision, Observation, Policy, Services
    from .sim.stacking import stack
    from .workload.step_time import StepTimeModel

__all__ = [
    "Actor",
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
    "load_params",
    "load_results",
    "load_runs",
    "make_env",
    "make_observation",
    "make_policy",
    "make_scenario",
    "make_sim",
    "make_trainer",
    "make_vector_env",
    "place",
    "plot_denoising",
    "replica_key",
    "stack",
    "train",
]


def __getattr__(name: str) -> Any:
    """Carries out one of the imports above on first use, so that commands start without JAX."""
    for node in ast.walk(ast.parse(Path(__file__).read_bytes())) if name in __all__ else ():
        if isinstance(node, ast.ImportFrom) and any(alias.name == name for alias in node.names):
            module = importlib.import_module(f".{node.module}", __name__)
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
