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
    """Reads a shipped file, such as `scenario/genai`, on top of the files that it extends.

    A group that the file's `defaults` choose from becomes a key without a value.
    """
    content = yaml.safe_load((CONF / f"{name}.yaml").read_bytes())
    base: dict[str, Any] = {}
    for entry in content.pop("defaults", ()):
        if isinstance(entry, dict):
            base |= {group: None for group in entry if not group.startswith("override ")}
        elif entry != "_self_":
            base = merged(base, read_conf(Path(name).with_name(entry).as_posix()))
    return merged(base, content)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Lays one nested mapping over another."""
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if both else value
    return result


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Gives the values of a nested mapping by their dotted keys, such as `cluster.nodes`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        is_nested = isinstance(value, Mapping)
        flat |= flattened(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat
