"""Named arrays and a versioned header, in one safetensors file."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from ..errors import InputError
from .versioned import check_version, damaged, write_bytes

MAX_BYTES = 256 * 2**20
Arrays = dict[str, np.ndarray]


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _digest(header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> str:
    content = b"".join(arrays[name].tobytes() for name in sorted(arrays))
    return hashlib.sha256(json.dumps(header).encode() + content).hexdigest()


def named_arrays(tree: Any) -> Arrays:
    # safetensors scrambles an array that is not contiguous.
    return {_name(at): np.array(leaf, order="C") for at, leaf in jax.tree.leaves_with_path(tree)}


def write_tensors(path: Path, kind: str, header: Mapping[str, Any], tree: Any) -> None:
    header, arrays = {**header, "kind": kind}, named_arrays(tree)
    text = json.dumps({**header, "sha256": _digest(header, arrays)})
    write_bytes(path, safetensors.numpy.save(arrays, {"sched_jax": text}))


def read_tensors(
    path: Path, kind: str, version: int, *sections: str
) -> tuple[dict[str, Any], Arrays]:
    if not path.is_file():
        raise InputError(f"{path}: {'is a folder' if path.is_dir() else 'no such file'}")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: past the limit of {MAX_BYTES // 2**20} MB for a {kind} file")
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})["sched_jax"])
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise damaged(path, kind) from error
    header = check_version(header, path, kind, version, *sections)
    if header.get("kind") != kind or header.pop("sha256", None) != _digest(header, arrays):
        raise damaged(path, kind)
    return header, arrays


def shaped_like(like: Any, arrays: Arrays, path: Path) -> Any:
    """Puts stored arrays into the structure of `like`, whose shapes they must have."""
    wanted = {_name(at): leaf for at, leaf in jax.tree.leaves_with_path(like)}
    for name in sorted(wanted.keys() | arrays.keys()):
        found, needed = (
            f"{table[name].dtype}{list(table[name].shape)}" if name in table else "absent"
            for table in (arrays, wanted)
        )
        if found != needed:
            raise InputError(f"{path}: is for another network: {name} is {found}, not {needed}")
        if not np.isfinite(arrays[name]).all():
            raise InputError(f"{path}: {name} holds NaN or infinity")
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])
