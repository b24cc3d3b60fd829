"""Builds a user's own parts, which a config names by `_target_`."""

import hashlib
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.utils import instantiate

from sched_jax import InputError, Policy, Priority, load_params
from sched_jax.backend.digests import file_digest
from sched_jax.registry import as_placer
from sched_jax.scenario.knobs import with_knobs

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


def own_folders() -> list[str]:
    """Lists the folders of `--config-dir`."""
    sources = HydraConfig.get().runtime.config_sources
    return [source.path for source in sources if source.schema == "file"]


def built(key: str, node: Any, sources: Sources) -> Any:
    """Copies a piece of config with each `_target_` node built, and adds to `sources`."""
    count, located = len(sources), _located(key, node, sources)
    if len(sources) == count:
        return node
    try:
        return instantiate(located, _convert_="all")
    except InstantiationException as error:
        cause = error.__cause__ or error
        raise InputError(f"{key}: {explained(cause)}") from cause


def built_policy(label: str, node: Mapping[str, Any], sources: Sources) -> Policy:
    """Builds a policy from a `Policy`, a class or function that makes one, or a priority rule."""
    target, knobs = node["_target_"], {key: node[key] for key in node if key != "_target_"}
    with _as_message(target):
        found, _, path = _find(target)
        policy = _policy(found, dict(built(label, knobs, sources)))
    if not isinstance(policy, Policy):
        raise InputError(f"_target_={target} gave {type(policy).__name__}, not a Policy")
    sources[label] = Source(path, {**knobs, "source": file_digest(path)})
    return policy


def _located(key: str, node: Any, sources: Sources) -> Any:
    """Rewrites each `_target_` as a name that Hydra can import."""
    if isinstance(node, list):
        return [_located(f"{key}.{at}", member, sources) for at, member in enumerate(node)]
    if not isinstance(node, Mapping):
        return node
    own = {name: _located(f"{key}.{name}", member, sources) for name, member in node.items()}
    if "_target_" not in node:
        return own
    with _as_message(target := own.pop("_target_")):
        found, name, path = _find(target)
        sources[key] = Source(path, {**node, "source": file_digest(path)})
        if not callable(found):  # an instance, whose fields the other keys change
            as_it_is = {"_target_": "hydra.utils.get_object", "path": name}
            return own | {"_target_": f"{name}.replace"} if own else as_it_is
        # A function that still lacks arguments is itself the part.
        if is_partial := own.pop("_partial_", False) or _lacks_arguments(found, own):
            inspect.signature(found).bind_partial(**own)  # refuses an unknown one now
    return own | {"_target_": name, "_partial_": is_partial}


def _find(target: object) -> tuple[Any, str, Path]:
    """Imports a target, and gives it with the name that it can now be imported by, and its file."""
    name = name_in(str(target))
    if not isinstance(target, str) or not name.isidentifier() or name == target:
        raise InputError(f"_target_ must be FILE.py:NAME or MODULE.NAME, not {target!r}")
    module = _module(target[: -len(name) - 1], is_target(target), ["", *own_folders()])
    if not hasattr(module, name):
        raise InputError(f"_target_={target}: {module.__file__} defines no {name}")
    path = Path(os.path.abspath(str(module.__file__)))
    return getattr(module, name), f"{module.__name__}.{name}", path


@contextmanager
def _as_message(target: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"_target_={target}: {explained(error)}") from error


def explained(error: BaseException) -> str:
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
        module = importlib.import_module(name)
        _LOADED.add(str(module.__file__))
        return module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import what lies beside it
    _LOADED.add(str(path))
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
    return found(**knobs) if callable(found) else found


def _takes(found: Any, name: str) -> bool:
    parameters = inspect.signature(found if callable(found) else type(found)).parameters
    return name in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


def _lacks_arguments(found: Callable[..., Any], arguments: Mapping[str, Any]) -> bool:
    return not inspect.isclass(found) and any(
        p.default is p.empty and p.name not in arguments and p.kind <= p.POSITIONAL_OR_KEYWORD
        for p in inspect.signature(found).parameters.values()
    )
