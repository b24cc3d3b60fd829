"""The files that `train` writes: tuned knobs, DARS's network, and learned placers."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..errors import InputError
from ..io.tensors import Arrays, read_tensors, shaped_like, write_tensors
from ..io.versioned import damaged, read_versioned
from ..methods.dars import network
from ..methods.dars.policy import Dars
from ..methods.meta import placers as learned
from ..methods.meta.placers import Greedy, Network
from ..methods.meta.slowdown import SlowdownModel
from ..nets.weights import Params, Weights
from .records import LEARNED_PLACERS, knobs_of

CHECKPOINT_VERSION = 1
WEIGHTS_VERSION = 1
CHECKPOINT_FILE = "checkpoint.safetensors"
TUNED = Path(__file__).parents[1] / "policies" / "tuned"
METHODS = Path(__file__).parents[1] / "methods"


def trained_file(name: str, scenario: str | None) -> Path:
    """Gives the path at which a network that was trained in a scenario would ship."""
    method = "dars" if name == "dars" else "meta"
    return METHODS / method / f"trained/{name}_{scenario}.safetensors"


def read_checkpoint(path: Path) -> dict[str, dict[str, Any]]:
    """Reads a file of tuned knobs, and gives them by policy."""
    knobs = read_versioned(path, "checkpoint", CHECKPOINT_VERSION, "knobs")["knobs"]
    if not all(isinstance(values, dict) for values in knobs.values()):
        raise damaged(path, "checkpoint")
    return dict(knobs)


def read_network_file(path: Path, *policies: str) -> tuple[dict[str, Any], Arrays]:
    header, arrays = read_tensors(path, "weights", WEIGHTS_VERSION, "knobs")
    if header.get("policy") not in policies:
        raise InputError(f"{path}: holds {header.get('policy')}, but not {' or '.join(policies)}")
    return header, arrays


def read_weights(path: Path) -> tuple[dict[str, Any], Weights]:
    """Reads DARS's network, and gives the knobs that it was trained with and its weights."""
    header, arrays = read_network_file(path, "dars")
    return header["knobs"], Weights(shaped_like(_shapes(network.initial_params), arrays, path))


def write_weights(path: Path, policy: Dars, about: Mapping[str, Any]) -> None:
    header = {"format_version": WEIGHTS_VERSION, "policy": "dars", "knobs": knobs_of(policy)}
    write_tensors(path, "weights", {**header, **about}, policy.params)


def write_placer(
    path: Path, name: str, placer: Greedy, about: Mapping[str, Any], **beside: Any
) -> None:
    """Writes a learned placer. `beside` holds the arrays that only further training needs."""
    header = {
        "format_version": WEIGHTS_VERSION,
        "policy": name,
        "knobs": {},
        "types": placer.model.types,
        "members": len(placer.model.excess),
    }
    write_tensors(path, "weights", {**header, **about}, {"placer": _float32(placer), **beside})


def read_placer(path: Path, *policies: str) -> Greedy:
    header, arrays = read_network_file(path, *(policies or LEARNED_PLACERS))
    types, members = header.get("types"), header.get("members")
    if not (isinstance(types, list) and isinstance(members, int)):
        raise damaged(path, "weights")
    is_linear = header["policy"] == "least_interference"
    model = SlowdownModel.shaped(types, members, gated=not is_linear)
    like = Greedy(model) if is_linear else Network(model, params=_shapes(learned.initial_params))
    placer: Greedy = part_of(arrays, "placer", _float32(like), path)
    return placer


def part_of(arrays: Arrays, name: str, like: Any, path: Path) -> Any:
    own = {key: array for key, array in arrays.items() if key.startswith(f"{name}/")}
    return shaped_like({name: like}, own, path)[name]


def _float32(placer: Greedy) -> Any:
    return jax.tree.map(lambda leaf: np.float32(leaf) if isinstance(leaf, float) else leaf, placer)


@functools.cache
def _shapes(initial_params: Any) -> Params:
    with jax.enable_x64(False):
        return dict(jax.eval_shape(lambda: initial_params(jax.random.key(0))))
