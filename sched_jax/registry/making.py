"""Makes the built-in policies.

A knob comes from the last of these that gives it: the policy's file in `conf/policy`, the knobs
tuned for the scenario, the scenario's conventions, a checkpoint, and the user.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from ..errors import InputError, check_choice
from ..methods.meta.placers import Greedy
from ..methods.meta.slowdown import SlowdownModel
from ..placement.placers import PLACERS, ModelPlacer, Need, NextNode, NodeRule
from ..policies.base import Heuristic
from ..scenario.building import make_scenario
from ..scenario.conf_files import read_conf
from ..scenario.presets import Scenario
from ..sim.interface import Observation, Policy
from ..workload import catalog
from .checkpoints import TUNED, read_checkpoint, read_placer, read_weights, trained_file
from .records import LEARNED_PLACERS, MODEL_PLACERS, POLICIES, with_knobs


def make_policy(name: str, scenario: Scenario | str | None = None, /, **knobs: Any) -> Policy:
    """Makes a built-in policy, as in `make_policy("srtf", placer="pack")`.

    Args:
        name: The policy's name, as in docs/policies.md.
        scenario: If given, the knobs start from those that `compare` would use in this scenario,
            and otherwise from the policy's defaults.
        **knobs: Settings of the policy. `checkpoint=FILE` takes the knobs, or the network, that
            `sched-jax train` made. `placer` may also be a function of your own.

    Returns:
        The `Policy`.
    """
    check_choice("policy", name, POLICIES)
    scenario = make_scenario(scenario) if isinstance(scenario, str) else scenario
    checkpoint = knobs.pop("checkpoint", None)
    path = None if checkpoint is None else Path(str(checkpoint)).expanduser()
    if name == "dars":
        conventions = {} if scenario is None else scenario.conventions.get(name, {})
        kind = "genai" if scenario is not None and scenario.preset == "genai" else "pollux"
        stored, weights = read_weights(path or trained_file("dars", kind))
        start = {**conventions, **stored} if path else {**stored, **conventions}
        return with_knobs(name, _defaults(name) | start | knobs).replace(weights=weights)
    if name in MODEL_PLACERS:
        return allocator_of(name, scenario, knobs).replace(placer=_placer_of(name, scenario, path))
    start = _defaults(name) | _for_scenario(name, scenario)
    if path is not None:
        start |= _knobs_in(path, name)
    knobs = start | knobs
    if "placer" in knobs:
        knobs["placer"] = as_placer(knobs["placer"], scenario)
    return with_knobs(name, knobs)


def allocator_of(name: str, scenario: Scenario | None, knobs: Mapping[str, Any]) -> Heuristic:
    """Makes a policy that normally has a learned placer, with the rule `pack` in its place."""
    start = _for_scenario("waterfill" if name == "meta" else name, scenario)
    start.pop("placer", None)
    policy = with_knobs(name, {**_defaults(name), **start, **knobs})
    assert isinstance(policy, Heuristic)
    return policy.replace(placer="pack")


def _defaults(name: str) -> dict[str, Any]:
    return {knob: value for knob, value in read_conf(f"policy/{name}").items() if knob != "name"}


def _for_scenario(name: str, scenario: Scenario | None) -> dict[str, Any]:
    if scenario is None:
        return {}
    tuned = read_checkpoint(TUNED / f"{scenario.preset}.json") if scenario.has_own_jobs else {}
    return {**tuned.get(name, {}), **scenario.conventions.get(name, {})}


def _knobs_in(path: Path, name: str) -> dict[str, Any]:
    if path.suffix == ".safetensors":
        raise InputError(f"{path}: holds a network, but {name} takes knobs from a checkpoint.json")
    stored = read_checkpoint(path)
    if name not in stored:
        raise InputError(f"{path}: holds {', '.join(stored)}, but not {name}")
    return stored[name]


class RulePlacer(ModelPlacer):
    """A user's function that chooses a job's next node, and the most GPUs to take there."""

    rule: NodeRule = struct.field(pytree_node=False)

    def for_job(self, observation: Observation, start: Need) -> NextNode:
        def next_node(need: Need) -> tuple[Array, Array]:
            choice = self.rule(observation, need)
            if not isinstance(choice, tuple) or [jnp.shape(part) for part in choice] != [(), ()]:
                raise InputError("a placer must return two whole numbers: a node and a GPU count")
            node, most = (jnp.asarray(part, jnp.int32) for part in choice)
            return node, jnp.minimum(most, need.gpus)

        return next_node


def as_placer(placer: object, scenario: Scenario | None) -> object:
    """Finds the placer that a function, a checkpoint or a policy's name stands for."""
    if callable(placer) and not isinstance(placer, ModelPlacer):
        return RulePlacer(placer)
    if isinstance(placer, os.PathLike) or str(placer).endswith(".safetensors"):
        return read_placer(Path(str(placer)).expanduser())
    if not isinstance(placer, str):
        return placer
    check_choice("placer", placer, [*PLACERS, *MODEL_PLACERS])
    return _placer_of(placer, scenario, None) if placer in MODEL_PLACERS else placer


def shipped_placer_file(name: str, scenario: Scenario | None) -> Path:
    own = trained_file(name, scenario and scenario.preset)
    return own if own.exists() else trained_file(name, "interference")


def _placer_of(name: str, scenario: Scenario | None, path: Path | None) -> ModelPlacer:
    if name in LEARNED_PLACERS:
        return read_placer(path or shipped_placer_file(name, scenario), name)
    if path is not None:
        raise InputError(f"{name} takes no checkpoint: it reads the true table")
    types = tuple(catalog.shipped()["slowdowns"])
    strength = 1.0 if scenario is None else scenario.physics.interference
    excess = strength * catalog.excess_slowdowns([*types, ""])
    # The terms are in seconds for each second of compute, so for these types this is their truth.
    weights: Any = np.array([[1, 1, 0, 1]], np.float32)
    return Greedy(SlowdownModel(types, excess[None], weights, None))
