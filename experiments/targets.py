"""A user's own scheduler, named by `_target_`."""

import hashlib
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from sched_jax import InputError, Policy, Priority
from sched_jax.digests import file_digest
from sched_jax.policies import with_knobs

from . import user_files

_LOADED: set[str] = set()  # the users' files


class Source(NamedTuple):
    """Where a user's policy came from."""

    path: Path
    config: dict[str, Any]  # the knobs that it was made with, and a digest of the file


def is_target(label: str) -> bool:
    return ".py:" in label


def name_in(target: str) -> str:
    return target.replace(":", ".").rpartition(".")[2]


def load(target: object, knobs: Mapping[str, Any], folders: Sequence[str]) -> tuple[Policy, Source]:
    """Makes the policy that `file.py:name` or `module.name` names, and says where it came from.

    The name may be a `Policy`, a class or function that makes one, or a priority rule.
    """
    if (
        not isinstance(target, str)
        or not name_in(target).isidentifier()
        or name_in(target) == target
    ):
        raise InputError(f"_target_ must be FILE.py:NAME or MODULE.NAME, not {target!r}")
    name = name_in(target)
    user_files.unload_if_edited()
    try:
        module = _module(target[: -len(name) - 1], is_target(target), ["", *folders])
        if not hasattr(module, name):
            raise InputError(f"_target_={target}: {module.__file__} defines no {name}")
        path = Path(os.path.abspath(str(module.__file__)))
        policy = _made(getattr(module, name), knobs)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"_target_={target}: {explained(error)}") from error
    if not isinstance(policy, Policy):
        raise InputError(f"_target_={target} gave {type(policy).__name__}, not a Policy")
    for value in knobs.values():
        user_files.note_named_file(path, value)
    return policy, Source(path, {**knobs, "source": file_digest(path)})


def explained(error: Exception) -> str:
    """In one line, with the place in the user's code."""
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


def _made(found: Any, knobs: Mapping[str, Any]) -> object:
    if isinstance(found, Policy):
        return found.replace(**knobs)
    if not callable(found):
        return found
    parameters = inspect.signature(found).parameters.values()
    unfilled = [p for p in parameters if p.default is p.empty and p.name not in knobs]
    is_rule = inspect.isfunction(found) and any(p.kind <= p.POSITIONAL_OR_KEYWORD for p in unfilled)
    if not is_rule:
        return found(**knobs)
    return with_knobs("fifo_skip", knobs, Priority(found))
