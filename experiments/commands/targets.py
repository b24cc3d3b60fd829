"""Builds a user's own parts, which a config names by `_target_`."""

import functools
import hashlib
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from sched_jax import InputError, Policy, Priority, load_params
from sched_jax.backend.digests import file_digest
from sched_jax.registry import as_placer
from sched_jax.scenario.conf_files import flattened
from sched_jax.scenario.knobs import with_knobs

from . import user_files
from .config import own_folders

_LOADED: set[str] = set()  # the users' files


class Source(NamedTuple):
    """Where a user's part came from."""

    path: Path
    config: dict[str, Any]  # the arguments that it was made with, and a digest of the file


Sources = dict[str, Source]  # by the part's key, such as `workload.generator`


def is_target(label: str) -> bool:
    return ".py:" in label


def name_in(target: str) -> str:
    return target.replace(":", ".").rpartition(".")[2]


def built(key: str, node: Any, sources: Sources) -> Any:
    """Copies a piece of config with each `_target_` node built, and adds to `sources`."""
    if isinstance(node, list):
        return [built(f"{key}.{at}", member, sources) for at, member in enumerate(node)]
    if not isinstance(node, Mapping):
        return node
    if "_target_" not in node:
        return {name: built(f"{key}.{name}", member, sources) for name, member in node.items()}
    part = _load(key, node, sources, _part)
    sources[key].config["_target_"] = node["_target_"]
    return part


def built_policy(label: str, node: Mapping[str, Any], sources: Sources) -> Policy:
    """Builds a policy from a `Policy`, a class or function that makes one, or a priority rule."""
    policy = _load(label, node, sources, _policy)
    if not isinstance(policy, Policy):
        raise InputError(f"_target_={node['_target_']} gave {type(policy).__name__}, not a Policy")
    return policy


def _load(
    key: str, node: Mapping[str, Any], sources: Sources, make: Callable[[Any, dict[str, Any]], Any]
) -> Any:
    knobs = dict(node)
    target = knobs.pop("_target_")
    if (
        not isinstance(target, str)
        or not name_in(target).isidentifier()
        or name_in(target) == target
    ):
        raise InputError(f"_target_ must be FILE.py:NAME or MODULE.NAME, not {target!r}")
    name = name_in(target)
    arguments = built(key, knobs, sources)
    try:
        module = _module(target[: -len(name) - 1], is_target(target), ["", *own_folders()])
        if not hasattr(module, name):
            raise InputError(f"_target_={target}: {module.__file__} defines no {name}")
        path = Path(os.path.abspath(str(module.__file__)))
        part = make(getattr(module, name), arguments)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"_target_={target}: {explained(error)}") from error
    for value in flattened(knobs).values():
        user_files.note_named_file(path, value)
    sources[key] = Source(path, {**knobs, "source": file_digest(path)})
    return part


def explained(error: Exception) -> str:
    """Describes an error in one line, with its place in the user's code."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename in _LOADED]
    where = f"{own[-1].filename}, line {own[-1].lineno}: " if own else ""
    return f"{where}{type(error).__name__}: {(str(error).splitlines() or [''])[0]}"


def is_from_user(error: Exception) -> bool:
    return any(frame.filename in _LOADED for frame in traceback.extract_tb(error.__traceback__))


def _module(name: str, is_file: bool, folders: Sequence[str]) -> ModuleType:
    relative = Path(name if is_file else name.replace(".", "/") + ".py").expanduser()
    places = (Path(os.path.abspath(Path(folder) / relative)) for folder in folders)
    path = next((place for place in places if place.is_file()), None)
    if path is None and is_file:
        raise InputError(f"{name}: no such file")
    if path is not None and not is_file and "." in name:  # in a package, with relative imports
        root = str(path.parents[name.count(".")])
        sys.path += [root] * (root not in sys.path)
        _LOADED.add(str(path))
        path = None
    if path is None:
        files = user_files.track_module(name)
        module = importlib.import_module(name)
        user_files.link(Path(os.path.abspath(str(module.__file__))), files)
        _LOADED.add(str(module.__file__))
        return module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import what lies beside it
    _LOADED.add(str(path))
    user_files.track(path)
    source = path.read_bytes()
    key = f"_sched_jax_user_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if key not in sys.modules:  # a sweep then compiles it once
        module = sys.modules[key] = ModuleType(key)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[key]
            raise
    return sys.modules[key]


def _part(found: Any, arguments: dict[str, Any]) -> Any:
    """Calls a class or a factory. A function that still lacks arguments is itself the part."""
    is_partial = arguments.pop("_partial_", False)
    if not callable(found):
        return found.replace(**arguments) if arguments else found
    if not (is_partial or _lacks_arguments(found, arguments)):
        return found(**arguments)
    inspect.signature(found).bind_partial(**arguments)  # refuses an unknown one now
    return functools.partial(found, **arguments) if arguments else found


def _policy(found: Any, knobs: dict[str, Any]) -> Any:
    if "checkpoint" in knobs and not _takes(found, "checkpoint"):
        checkpoint = knobs.pop("checkpoint")
        return load_params(_policy(found, knobs), str(checkpoint))
    if callable(knobs.get("placer")):
        knobs["placer"] = as_placer(knobs["placer"], None)
    if isinstance(found, Policy):
        return found.replace(**knobs)
    if callable(found) and _lacks_arguments(found, knobs):
        return with_knobs("fifo_skip", Priority(found), knobs)
    return _part(found, knobs)


def _takes(found: Any, name: str) -> bool:
    parameters = inspect.signature(found if callable(found) else type(found)).parameters
    return name in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


def _lacks_arguments(found: Callable[..., Any], arguments: Mapping[str, Any]) -> bool:
    return not inspect.isclass(found) and any(
        p.default is p.empty and p.name not in arguments and p.kind <= p.POSITIONAL_OR_KEYWORD
        for p in inspect.signature(found).parameters.values()
    )
