"""JSON files that carry a format version."""

import json
import os
from pathlib import Path
from typing import Any

from ..backend import hosts
from ..errors import InputError
from .folders import staged

_MAX_BYTES = 256 * 2**20


class DamagedError(InputError):
    """One of this package's files is cut short, or holds something else."""


def damaged(path: Path, kind: str, detail: str = "") -> DamagedError:
    message = f"{path}: damaged, or not a {kind} file of sched_jax"
    return DamagedError(f"{message} ({detail})" if detail else message)


def read_versioned(path: Path, kind: str, version: int, *sections: str) -> dict[str, Any]:
    """Reads a JSON file of the given format version. Each of `sections` must be an object in it."""
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(_MAX_BYTES))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise damaged(path, kind, "it is not UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, kind) from error
    return check_version(content, path, kind, version, *sections)


def check_version(
    content: Any, path: Path, kind: str, version: int, *sections: str
) -> dict[str, Any]:
    found = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(found, int) and found > version:
        raise InputError(f"{path}: format version {found} needs a newer sched_jax")
    is_known = found in range(1, version + 1)  # the reader migrates an earlier one
    if not (is_known and all(isinstance(content.get(key), dict) for key in sections)):
        raise damaged(path, kind)
    return dict(content)


def write_file(path: Path, text: str) -> None:
    write_bytes(path, (text + "\n").encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Writes a file atomically: after a crash, `path` holds the old content or the new."""
    if not hosts.is_first():
        return
    with staged(path.parent) as scratch, open(scratch / path.name, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
