"""How a chunk of replicas is laid out on the devices of this process."""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from ..errors import check_choice
from .native import kernel

_ASSUMED_BYTES = 8e9  # of a device that does not tell


def on_cpu() -> bool:
    return bool(jax.default_backend() == "cpu")


def is_vectorised(batching: object) -> bool:
    """Says whether replicas run side by side under this value of `batching`."""
    check_choice("batching", batching, ("auto", "vmap", "serial"))
    return not on_cpu() if batching == "auto" else batching == "vmap"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def bytes_of_a_device() -> float:
    return float((jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", _ASSUMED_BYTES))


def on_each_device(function: Callable[..., Any], devices: int, *replicas: Any) -> Any:
    """Gives each of that many devices an equal share of the rows. No device waits for another."""
    if devices > 1:
        mesh = Mesh(np.array(jax.local_devices()[:devices]), ("replicas",))
        split = PartitionSpec("replicas")
        function = jax.shard_map(
            function, mesh=mesh, in_specs=split, out_specs=split, check_vma=False
        )
    return function(*replicas)


def side_by_side(function: Callable[..., Any], devices: int, *replicas: Any) -> Any:
    return on_each_device(jax.vmap(function), devices, *replicas)


def for_each_replica(
    function: Callable[..., Any], vectorised: bool, devices: int, *replicas: Any
) -> Any:
    if vectorised:
        return side_by_side(function, devices, *replicas)
    return lax.map(lambda replica: kernel(lambda: function(*replica)), replicas)
