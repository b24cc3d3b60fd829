"""Writes the network of DARS to a file, and makes the policy from one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...io.tensors import shaped_like
from ...learn.checkpoints import read_network_file, shapes_of, write_network_file
from ...nets.weights import Weights
from ...scenario.knobs import default_knobs, knobs_of, with_knobs
from ...scenario.presets import Scenario
from .network import initial_params
from .policy import Dars

TRAINED = Path(__file__).with_name("trained")
_LIKE_GENAI = ("genai", "contended")  # the scenarios that get the network trained in `genai`


def write_weights(path: Path, policy: Dars, about: Mapping[str, Any]) -> None:
    write_network_file(path, "dars", {"knobs": knobs_of(policy), **about}, policy.params)


def make_dars(
    name: str, scenario: Scenario | None, checkpoint: Path | None, knobs: Mapping[str, Any]
) -> Dars:
    """Makes DARS from a checkpoint, or else from the network that ships for the scenario."""
    home = "genai" if scenario is not None and scenario.preset in _LIKE_GENAI else "pollux"
    path = checkpoint or TRAINED / f"{name}_{home}.safetensors"
    header, arrays = read_network_file(path, name)
    weights = Weights(shaped_like(shapes_of(initial_params), arrays, path))
    conventions = {} if scenario is None else scenario.conventions.get(name, {})
    start = {**conventions, **header["knobs"]} if checkpoint else {**header["knobs"], **conventions}
    return with_knobs(name, Dars(weights=weights), {**default_knobs(name), **start, **knobs})
