"""Batched simulation of GPU-cluster schedulers. The names here are the public API."""

from .comparison import OverloadWarning, compare
from .errors import InputError, PolicyError
from .placement.place import place
from .policies import make_policy
from .policies.priority import Priority
from .results import Results, load_results
from .scenario import Scenario, make_scenario
from .sim.interface import Decision, Observation, Policy

__all__ = [
    "Decision",
    "InputError",
    "Observation",
    "OverloadWarning",
    "Policy",
    "PolicyError",
    "Priority",
    "Results",
    "Scenario",
    "compare",
    "load_results",
    "make_policy",
    "make_scenario",
    "place",
]
