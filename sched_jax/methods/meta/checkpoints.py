"""Writes a learned placer to a file, and makes a policy from one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ...errors import InputError
from ...io.versioned import damaged
from ...learn.checkpoints import part_of, read_network_file, shapes_of, write_network_file
from ...placement.placers import ModelPlacer
from ...policies.base import Heuristic
from ...policies.priority import Priority, Rule
from ...scenario.knobs import default_knobs, scenario_knobs, with_knobs
from ...scenario.presets import Scenario
from ...workload import catalog
from .placers import Greedy, Network, initial_params
from .policy import Meta
from .slowdown import SlowdownModel

TRAINED = Path(__file__).with_name("trained")
# The policies that give the counts of GPUs, with a blank where the placer will be.
META = Meta(placer=ModelPlacer())
IN_ORDER = Priority(Rule.named("arrival"), placer=ModelPlacer())


def shipped_file(name: str, scenario: Scenario | None) -> Path:
    """Finds the placer that ships for a scenario, or else the one for `interference`."""
    own = TRAINED / f"{name}_{scenario and scenario.preset}.safetensors"
    return own if own.exists() else TRAINED / f"{name}_interference.safetensors"


def write_placer(
    path: Path, name: str, placer: Greedy, about: Mapping[str, Any], **beside: Any
) -> None:
    """Writes a learned placer. `beside` holds the arrays that only further training needs."""
    header = {"knobs": {}, "types": placer.model.types, "members": len(placer.model.excess)}
    write_network_file(path, name, {**header, **about}, {"placer": _float32(placer), **beside})


def read_placer(path: Path, name: str | None = None) -> Greedy:
    """Reads a learned placer. With a `name`, the file must be that policy's."""
    names = (name,) if name else ("least_interference", "harmony", "meta")
    header, arrays = read_network_file(path, *names)
    types, members = header.get("types"), header.get("members")
    if not (isinstance(types, list) and isinstance(members, int)):
        raise damaged(path, "weights")
    is_linear = header["policy"] == "least_interference"
    model = SlowdownModel.shaped(types, members, gated=not is_linear)
    like = Greedy(model) if is_linear else Network(model, params=shapes_of(initial_params))
    placer: Greedy = part_of(arrays, "placer", _float32(like), path)
    return placer


def _float32(placer: Greedy) -> Any:
    return jax.tree.map(lambda leaf: np.float32(leaf) if isinstance(leaf, float) else leaf, placer)


def allocator_of(name: str, scenario: Scenario | None, knobs: Mapping[str, Any]) -> Heuristic:
    """Makes a policy that normally has a learned placer, with the rule `pack` in its place."""
    blank, tuned_as = (META, "waterfill") if name == "meta" else (IN_ORDER, name)
    start = default_knobs(name) | scenario_knobs(tuned_as, scenario)
    start.pop("placer", None)
    return with_knobs(name, blank, {**start, **knobs}).replace(placer="pack")


def make_learned(
    name: str, scenario: Scenario | None, checkpoint: Path | None, knobs: Mapping[str, Any]
) -> Heuristic:
    """Makes a policy whose placer is read from a checkpoint, or else from the shipped file."""
    placer = read_placer(checkpoint or shipped_file(name, scenario), name)
    return allocator_of(name, scenario, knobs).replace(placer=placer)


def make_oracle(
    name: str, scenario: Scenario | None, checkpoint: Path | None, knobs: Mapping[str, Any]
) -> Heuristic:
    """Makes the policy whose greedy placer knows the true table of slowdowns."""
    if checkpoint is not None:
        raise InputError(f"{name} takes no checkpoint: it reads the true table")
    types = tuple(catalog.shipped()["slowdowns"])
    strength = 1.0 if scenario is None else scenario.physics.interference
    excess = strength * catalog.excess_slowdowns([*types, ""])
    # The terms are in seconds for each second of compute, so for these types this is their truth.
    weights: Any = np.array([[1, 1, 0, 1]], np.float32)
    placer = Greedy(SlowdownModel(types, excess[None], weights, None))
    return allocator_of(name, scenario, knobs).replace(placer=placer)
