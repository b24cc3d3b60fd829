"""Reads a long JSON list an object at a time, so that errors can name the line."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...errors import InputError

_NEXT_OBJECT = re.compile(r"[\[,\s]*\{")
_FIRST_OBJECT = re.compile(r'(?<=[\r\n])[ \t]*(?:\[\s*)?\{\s*"')
_LONGEST_BANNER = 2**16
_NO_VALUE = 2**32 - 2  # Slurm's NO_VAL; INFINITE is the next number
_LIST_END = re.compile(r"\s*\]")


def is_json(text: str) -> bool:
    return bool(_NEXT_OBJECT.match(text, 0, 4096))


def without_banner(text: str, keys: str) -> str:
    """Blanks the lines above JSON that has one of `keys`, such as a login banner or warnings.

    `keys` is a pattern. It keeps a table with some JSON in its cells from being taken for JSON.
    """
    found = None if is_json(text) else _FIRST_OBJECT.search(text, 0, _LONGEST_BANNER)
    if found and re.compile(rf'"(?:{keys})"\s*:').search(text, found.start(), 2**20):
        return "\n" * text.count("\n", 0, found.start()) + text[found.start() :]
    return text


def slurm_number(value: Any) -> float:
    """Reads a plain number, or the `{"set": true, "number": 7}` of newer Slurm releases."""
    if isinstance(value, dict):
        value = value["number"] if value["set"] and not value.get("infinite") else None
    return math.nan if value is None or not 0 <= float(value) < _NO_VALUE else float(value)


@contextmanager
def expecting(what: str, where: str) -> Iterator[None]:
    """Turns the error from reading an entry of another shape into a message."""
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{where}: JSON, but not {what} ({cause})") from error


def objects(path: Path, text: str, key: str | None = None) -> Iterator[tuple[int, Any]]:
    """Yields each object with its line.

    They are in the lists under `key`, of which files that were joined have several. Without a
    `key` they are the whole file, in one list or one after another.
    """
    decoder, opening = json.JSONDecoder(), re.compile(rf'"{key}"\s*:\s*\[' if key else r"\A\s*\[?")
    at, counted, line = 0, 0, 1
    while opened := opening.search(text, at):
        at = opened.end()
        while found := _NEXT_OBJECT.match(text, at):
            start = found.end() - 1
            line, counted = line + text.count("\n", counted, start), start
            try:
                entry, at = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                where = f"{path}, line {error.lineno}"
                raise InputError(f"{where}: broken JSON ({error.msg})") from error
            except (RecursionError, ValueError) as error:
                raise InputError(f"{path}, line {line}: broken JSON") from error
            yield line, entry
        closing = r"\s*\]" if opened[0].endswith("[") else ""
        # Plain words may follow, such as ssh's "Connection closed".
        if not (_LIST_END if key else re.compile(closing + r'[^"{}]*\Z')).match(text, at):
            line += text.count("\n", counted, at)
            raise InputError(f"{path}, line {line}: broken JSON (the list does not end here)")
