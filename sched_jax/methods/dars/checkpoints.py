"""Makes DARS, in either of its spaces, from a checkpoint or from a network that ships."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax

from ...errors import InputError, check_choice
from ...io.tensors import shaped_like
from ...learn.checkpoints import read_network_file, shapes_of
from ...policies.weights import Weights, digest
from ...scenario.knobs import with_knobs
from ...scenario.presets import Scenario
from ...sim.interface import Policy
from .allocation.policy import AllocationDars
from .terms.network import initial_params
from .terms.policy import MAX_NODES, Dars

TRAINED = Path(__file__).with_name("trained")
SPACES = ("allocation", "terms")
_ONLY_IN = {"sampler": "terms"}
_ONLY_IN |= dict.fromkeys(("samples", "order", "denoiser", "schedule"), "allocation")
# The space with the lower mean JCT, where that is not `terms`.
BETTER_SPACE = dict.fromkeys(("genai", "contended", "llm"), "allocation")
# Where the network for a scenario was trained. None stands for all the other scenarios.
_HOMES: dict[str, dict[str | None, str]] = {
    "terms": {"genai": "genai", "contended": "genai", None: "pollux"},
    "allocation": {"genai": "genai", "contended": "contended", None: "mixture"},
}
MIXTURE = "mixture"  # as a checkpoint, the network that was trained across scenarios


def network_for(space: str, preset: str | None) -> tuple[str, str]:
    """Names the network that ships for a scenario, and where it was trained."""
    return "dars" if space == "terms" else space, _HOMES[space].get(preset, _HOMES[space][None])


def shipped_file(space: str, preset: str | None) -> Path:
    return TRAINED / f"{'_'.join(network_for(space, preset))}.safetensors"


def _file_of(checkpoint: Path) -> Path:
    return shipped_file("allocation", None) if checkpoint == Path(MIXTURE) else checkpoint


def space_of(checkpoint: Path | None, knobs: Mapping[str, Any], default: str = "allocation") -> str:
    """Finds the space that a checkpoint or the knobs call for, and refuses a contradiction."""
    calls = {f"policy.{knob}": _ONLY_IN[knob] for knob in knobs if knob in _ONLY_IN}
    if knobs.get("space") is not None:
        check_choice("dars.space", knobs["space"], SPACES)
        calls[f"policy.space={knobs['space']}"] = knobs["space"]
    if checkpoint is not None:
        stored = read_network_file(_file_of(checkpoint), "dars")[0]["knobs"]
        calls[str(checkpoint)] = stored.get("space")
    if len(set(calls.values())) > 1:
        needs = ", ".join(f"{cause} is for {space}" for cause, space in calls.items())
        raise InputError(f"dars can have only one space, but {needs}")
    return next(iter(calls.values()), default)


def untrained(
    scenario: Scenario | None, knobs: Mapping[str, Any], stored: Mapping[str, Any] | None = None
) -> AllocationDars:
    """Makes DARS with `space=allocation`, as yet without weights."""
    knobs = {**_conventions(scenario), **(stored or {}), **knobs, "space": "allocation"}
    denoiser, schedule = knobs.pop("denoiser", None), knobs.pop("schedule", None)
    if not isinstance(denoiser, nn.Module | None):
        raise InputError(f"dars.denoiser must be a flax.linen module, not {denoiser!r}")
    if schedule is not None and not callable(schedule):
        raise InputError(f"dars.schedule must be a function, not {schedule!r}")
    return with_knobs("dars", AllocationDars(denoiser=denoiser, schedule=schedule), knobs)


def _conventions(scenario: Scenario | None) -> Mapping[str, Any]:
    return {} if scenario is None else scenario.conventions.get("dars", {})


def make_dars(
    name: str, scenario: Scenario | None, checkpoint: Path | None, knobs: Mapping[str, Any]
) -> Policy:
    """Makes DARS from a checkpoint, or else from the network that ships for the scenario."""
    preset, conventions = scenario and scenario.preset, _conventions(scenario)
    is_large = scenario is not None and scenario.cluster.nodes > MAX_NODES
    default = "allocation" if is_large else BETTER_SPACE.get(preset or "", "terms")
    space = space_of(checkpoint, knobs, space_of(None, conventions, default))
    path = _file_of(checkpoint) if checkpoint else shipped_file(space, preset or None)
    header, arrays = read_network_file(path, name)
    start = {**conventions, **header["knobs"]} if checkpoint else {**header["knobs"], **conventions}
    if space == "terms":
        weights = shaped_like({"params": Weights(shapes_of(initial_params))}, arrays, path)
        return with_knobs(name, Dars(**weights), {**start, **knobs, "space": space})
    dars, own_parts = untrained(None, knobs, start), header.get("own_parts", ())
    for part in own_parts:
        if getattr(dars, part) is None:
            raise InputError(f"{path}: was trained with your own {part}; give it as policy.{part}")
    if dars.denoiser is not None and "denoiser" not in own_parts:
        raise InputError(
            f"{path}: is for the built-in denoiser; train your own, and give its checkpoint"
        )
    with jax.enable_x64(False):
        like = {"params": jax.eval_shape(lambda: dars.initial_params(jax.random.key(0)))}
    return dars.replace(**shaped_like(like, arrays, path))


def network_note(label: str, policy: Policy) -> str | None:
    """Names the network that a DARS runs."""
    if not isinstance(policy, AllocationDars | Dars):
        return None
    weights = digest(policy.params)
    shipped = _shipped_digests().get(weights)
    network = f"the shipped network {shipped}" if shipped else "a network of your own"
    return f"{label} runs {network} ({weights}), with space={policy.space} steps={policy.steps}."


@functools.cache
def _shipped_digests() -> dict[str, str]:
    files = {
        path.stem: read_network_file(path, "dars")[1] for path in TRAINED.glob("*.safetensors")
    }
    return {digest(arrays): name for name, arrays in files.items()}
