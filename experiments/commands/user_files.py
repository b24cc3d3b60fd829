"""Tracks the files that a user's policy depends on, so that a sweep notices an edit to any.

Reading the source finds every import statement, even one inside a function that has not run yet.
An audit hook finds the rest as the policy runs: its data files, and modules imported by name.
"""

import ast
import functools
import importlib.util
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

import jax

import sched_jax
from sched_jax.backend.digests import file_digest

_INSTALLED = {"site-packages", "dist-packages"}
_IMPORTS_BY_NAME = {"import_module", "__import__"}

# Python runs a module once, so a file's digest is that of the moment when it was first needed.
_digests: dict[Path, str | None] = {}
_modules: set[str] = set()  # the user's own source files
_imports: defaultdict[Path, set[Path]] = defaultdict(set)  # by source file
_reads: defaultdict[Path, set[Path]] = defaultdict(set)  # by source file
_written: set[Path] = set()  # such as logs, which are no input
_imports_by_name: set[Path] = set()


def track(path: Path) -> None:
    """Starts to follow a source file, and all that it imports and reads."""
    _listen()
    if path in _digests and (str(path) in _modules or path.suffix != ".py"):
        return
    _note(path)
    if path.suffix != ".py":
        return
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # Python reports it if the module is ever imported
        tree = ast.Module([], [])
    _modules.add(str(path))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for imported in _imported_files(node, path):
                _imports[path].add(_dependency(imported))
        elif isinstance(node, ast.Constant):
            note_named_file(path, node.value)
        elif getattr(node, "id", getattr(node, "attr", None)) in _IMPORTS_BY_NAME:
            _imports_by_name.add(path)


def track_module(name: str) -> set[Path]:
    """Starts to follow a module that is about to be imported, and the packages that hold it."""
    return set(map(_dependency, _module_files(name.split("."), None)))


def link(source: Path, needed: set[Path]) -> None:
    """Records that a source file depends on files that `track_module` gave."""
    _imports[_note(source)] |= needed


def note_named_file(source: Path, name: object) -> None:
    """Counts a file that a string names as read, since compiled libraries open files unseen."""
    if isinstance(name, str) and not name.endswith(".py"):
        for folder in (source.parent, Path.cwd()):
            if os.path.isfile(path := folder / os.path.expanduser(name)) and _is_input(path):
                _reads[source].add(_note(path))


def digests(source: Path) -> dict[str, str | None]:
    """Lists the digests of all that a source file has needed so far, by path from its folder."""
    needed = _reachable(source, _imports, _reads)
    if needed & _imports_by_name:  # it may have got a module that another policy had loaded
        needed |= set(map(Path, _modules))
    return {_name(path, source): _digests[path] for path in sorted(needed - _written)}


def changed_file(source: Path, recorded: Mapping[str, str | None]) -> str | None:
    """Names a file that has changed since `digests` gave `recorded`, if there is one."""
    for name, digest in recorded.items():
        if file_digest(Path(os.path.normpath(source.parent / name))) != digest:
            return name
    imported = {_name(path, source) for path in _reachable(source, _imports) - _written}
    return min(imported - recorded.keys(), default=None)


def unload_if_edited() -> None:
    """Forgets the user's modules if any file has changed, so that they are imported afresh."""
    if all(file_digest(path) == _digests[path] for path in _digests.keys() - _written):
        return
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and os.path.abspath(file) in _modules:
            del sys.modules[name]
    for record in (_digests, _modules, _imports, _reads, _imports_by_name):
        record.clear()
    importlib.invalidate_caches()


def _note(path: Path) -> Path:
    path = Path(os.path.abspath(path))
    if path not in _digests:
        _digests[path] = None  # first, because the hook also hears this file being opened
        _digests[path] = file_digest(path)
    return path


def _name(path: Path, source: Path) -> str:
    """Gives a name that stays the same when a project's folder is moved or copied."""
    return str(path) if _INSTALLED & set(path.parts) else os.path.relpath(path, source.parent)


def _reachable(source: Path, *links: Mapping[Path, set[Path]]) -> set[Path]:
    found, new = set[Path](), {source}
    while new:
        found |= new
        new = {other for path in new for link in links for other in link.get(path, ())} - found
    return found


def _imported_files(node: ast.Import | ast.ImportFrom, source: Path) -> Iterator[Path]:
    """Finds the modules of an import statement, and their packages, without running any."""
    start, prefix = None, []
    if isinstance(node, ast.ImportFrom):
        prefix = node.module.split(".") if node.module else []
        if node.level:
            start = [os.path.normpath(source.joinpath(*[".."] * node.level))]
            yield from Path(start[0]).glob("__init__.py")
    for alias in node.names:
        parts = [*prefix, *alias.name.split(".")]
        if start or parts[0] not in ("sched_jax", *sys.stdlib_module_names):
            yield from _module_files(parts, start)


def _module_files(parts: list[str], folders: list[str] | None) -> Iterator[Path]:
    for part in parts:
        if (spec := _find(part, folders)) is None:
            return
        if spec.has_location and spec.origin:
            yield Path(os.path.abspath(spec.origin))
        folders = list(spec.submodule_search_locations or ())


def _find(name: str, folders: list[str] | None) -> ModuleSpec | None:
    with suppress(ImportError, ValueError):
        if folders is None:
            return importlib.util.find_spec(name)
        return PathFinder.find_spec(name, folders)
    return None


def _dependency(module: Path) -> Path:
    """Tracks a module of the user's. For an installed one, its package's file list stands in."""
    for top in (module, *module.parents):
        if top.parent.name in _INSTALLED:
            return _note(_record_of(top) or module)
    track(module)
    return module


@functools.cache
def _record_of(top: Path) -> Path | None:
    """Finds the `RECORD` in which the installer keeps a hash of each of a package's files."""
    start = f"\n{top.name}{'/' if top.is_dir() else ','}".encode()
    records = sorted(top.parent.glob("*.dist-info/RECORD"))
    return next((path for path in records if start in b"\n" + path.read_bytes()), None)


def _is_input(path: Path) -> bool:
    """Leaves out the files of the system, of Python, of this package and of compilation caches."""
    cache = jax.config.values["jax_compilation_cache_dir"]
    others = ["/proc", "/sys", os.path.dirname(os.__file__), *sched_jax.__path__]
    others += [os.path.abspath(cache)] if cache else []
    return not (_INSTALLED & set(path.parts) or any(map(path.is_relative_to, others)))


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or isinstance(arguments[0], int) or not (source := _caller()):
        return
    path = Path(os.path.abspath(os.fsdecode(arguments[0])))
    if path.suffix == ".pyc":
        with suppress(ValueError):
            path = Path(importlib.util.source_from_cache(path))
    if not _is_input(path):
        return
    if arguments[2] & (os.O_WRONLY | os.O_RDWR):
        _written.add(path)
    elif os.path.isfile(path) or not os.path.exists(path):  # a missing file may yet appear
        _reads[source].add(path)
        track(path)


def _caller() -> Path | None:
    """Finds the user's source file on whose behalf a file is being opened."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        code = frame.f_code
        if (file := os.path.abspath(code.co_filename)) in _modules:
            return Path(file)
        if code.co_name == "<module>" or code.co_filename == __file__:
            return None  # a library is being imported, or this module is itself reading
        frame = frame.f_back
    return None
