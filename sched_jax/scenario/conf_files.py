"""Reads the YAML files in `conf` without Hydra, so that the library and the commands share them."""

import functools
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

_PACKAGE = Path(str(resources.files("sched_jax")))
CONF = (_PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent) / "conf"  # or a checkout's


@functools.cache
def names_in(group: str) -> tuple[str, ...]:
    """Lists the shipped files of a group, such as `scenario`, without their endings."""
    return tuple(sorted(path.stem for path in (CONF / group).glob("*.yaml")))


@functools.cache
def read_conf(name: str) -> Mapping[str, Any]:
    """Reads a shipped file, such as `scenario/genai`."""
    return dict(yaml.safe_load((CONF / f"{name}.yaml").read_bytes()))


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Gives the values of a nested mapping by their dotted keys, such as `cluster.nodes`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        is_nested = isinstance(value, Mapping)
        flat |= flattened(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat
