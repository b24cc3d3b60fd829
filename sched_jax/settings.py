"""Where a built-in policy's knobs come from: its paper, tuning, a scenario, a file, the user."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from .errors import InputError, check_choice
from .io.tensors import read_tensors, shaped_like, write_tensors
from .io.versioned import damaged, read_versioned
from .nets.weights import Params, Weights
from .policies import POLICIES, knobs_of, with_knobs
from .policies.dars.network import initial_params
from .policies.dars.policy import Dars
from .presets import Scenario
from .scenario import make_scenario
from .sim.interface import Policy

CHECKPOINT_VERSION = 1
WEIGHTS_VERSION = 1
TUNED = Path(__file__).parent / "policies" / "tuned"
_TRAINED = Path(__file__).parent / "policies" / "trained"


def make_policy(name: str, scenario: Scenario | str | None = None, /, **knobs: Any) -> Policy:
    """A built-in policy, such as `make_policy("srtf", placer="pack")`.

    With a scenario it starts from the knobs that `compare` would use there, and otherwise from
    its defaults. `checkpoint=FILE` takes the knobs, or the network, that `sched-jax train` made.
    """
    check_choice("policy", name, POLICIES)
    scenario = make_scenario(scenario) if isinstance(scenario, str) else scenario
    conventions = {} if scenario is None else scenario.conventions.get(name, {})
    checkpoint = knobs.pop("checkpoint", None)
    path = None if checkpoint is None else Path(str(checkpoint)).expanduser()
    if name == "dars":
        kind = "genai" if scenario is not None and scenario.name == "genai" else "pollux"
        stored, weights = read_weights(path or _TRAINED / f"dars_{kind}.safetensors")
        start = {**conventions, **stored} if path else {**stored, **conventions}
        return with_knobs(name, start | knobs).replace(weights=weights)
    start = {}
    if scenario is not None and scenario.has_own_jobs:
        start |= read_checkpoint(TUNED / f"{scenario.name}.json").get(name, {})
    start |= conventions
    if path is not None:
        start |= _knobs_in(path, name)
    return with_knobs(name, start | knobs)


def _knobs_in(path: Path, name: str) -> dict[str, Any]:
    if path.suffix == ".safetensors":
        raise InputError(f"{path}: holds a network, but {name} takes knobs from a checkpoint.json")
    stored = read_checkpoint(path)
    if name not in stored:
        raise InputError(f"{path}: holds {', '.join(stored)}, but not {name}")
    return stored[name]


def read_checkpoint(path: Path) -> dict[str, dict[str, Any]]:
    """The knobs, by policy."""
    knobs = read_versioned(path, "checkpoint", CHECKPOINT_VERSION, "knobs")["knobs"]
    if not all(isinstance(values, dict) for values in knobs.values()):
        raise damaged(path, "checkpoint")
    return dict(knobs)


def read_weights(path: Path) -> tuple[dict[str, Any], Weights]:
    """The knobs with which the network was trained, and its weights."""
    header, arrays = read_tensors(path, "weights", WEIGHTS_VERSION, "knobs")
    if header.get("policy") != "dars":
        raise InputError(f"{path}: holds {header.get('policy')}, but not dars")
    return header["knobs"], Weights(shaped_like(_network_shapes(), arrays, path))


def write_weights(path: Path, policy: Dars, about: Mapping[str, Any]) -> None:
    header = {"format_version": WEIGHTS_VERSION, "policy": "dars", "knobs": knobs_of(policy)}
    write_tensors(path, "weights", {**header, **about}, policy.params)


@functools.cache
def _network_shapes() -> Params:
    with jax.enable_x64(False):
        return dict(jax.eval_shape(lambda: initial_params(jax.random.key(0))))
