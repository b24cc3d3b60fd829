"""The file format that all trained networks share."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
from jaxtyping import PRNGKeyArray

from ..errors import InputError
from ..io.migrations import migrate_weights
from ..io.tensors import Arrays, read_tensors, shaped_like, write_tensors
from ..policies.weights import Params
from ..sim.interface import Policy

Own = TypeVar("Own", bound=Policy)

WEIGHTS_VERSION = 3
CHECKPOINT_FILE = "checkpoint.safetensors"
OWN_POLICY = "own"  # in place of a built-in policy's name


def write_network_file(path: Path, policy: str, header: Mapping[str, Any], tree: Any) -> None:
    """Writes the arrays of a named policy. `header` must have its `knobs`."""
    header = {"format_version": WEIGHTS_VERSION, "policy": policy, **header}
    write_tensors(path, "weights", header, tree)


def read_weights(path: Path, *sections: str) -> tuple[dict[str, Any], Arrays]:
    """Reads the header and the arrays of any policy's file, as today's format has them."""
    return migrate_weights(*read_tensors(path, "weights", WEIGHTS_VERSION, "knobs", *sections))


def read_network_file(path: Path, *policies: str) -> tuple[dict[str, Any], Arrays]:
    """Reads the header and the arrays of a file, which must be for one of the named policies."""
    header, arrays = read_weights(path)
    if header.get("policy") not in policies:
        raise InputError(f"{path}: holds {header.get('policy')}, but not {' or '.join(policies)}")
    return header, arrays


def load_params(policy: Own, checkpoint: str | os.PathLike[str]) -> Own:
    """Gives a policy of your own with the parameters that `train` saved for it.

    Args:
        policy: The policy, whose `params` must have the shapes that it was trained with.
        checkpoint: The file `checkpoint.safetensors`, or the folder that holds it.

    Returns:
        A copy of the policy with those `params`.
    """
    path = Path(checkpoint).expanduser()
    path = path / CHECKPOINT_FILE if path.is_dir() else path
    if not jax.tree.leaves(getattr(policy, "params", None)):
        raise InputError(f"{type(policy).__name__} has no params to load {path} into")
    header, arrays = read_weights(path)
    if header.get("policy") != OWN_POLICY:
        raise InputError(f"{path}: holds {header.get('policy')}; give it to make_policy instead")
    with jax.enable_x64(False):
        like = jax.eval_shape(lambda: {"params": policy.params})  # type: ignore[attr-defined]
    return policy.replace(**shaped_like(like, arrays, path))


def part_of(arrays: Arrays, name: str, like: Any, path: Path) -> Any:
    """Gives the arrays that a file stores under `name`, in the structure of `like`."""
    own = {key: array for key, array in arrays.items() if key.startswith(f"{name}/")}
    return shaped_like({name: like}, own, path)[name]


@functools.cache
def shapes_of(initial_params: Callable[[PRNGKeyArray], Params]) -> Params:
    """Gives the shapes of a network's parameters, without computing them."""
    with jax.enable_x64(False):
        return dict(jax.eval_shape(lambda: initial_params(jax.random.key(0))))
