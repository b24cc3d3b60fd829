"""Reads a long JSON list an object at a time, so that errors can name the line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import InputError

_NEXT_OBJECT = re.compile(r"[\[,\s]*\{")
_LIST_END = re.compile(r"\s*\]")


def is_json(text: str) -> bool:
    return bool(_NEXT_OBJECT.match(text, 0, 4096))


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
        closing = "]" if opened[0].endswith("[") else ""
        if not (_LIST_END.match(text, at) if key else text[at:].strip() == closing):
            line += text.count("\n", counted, at)
            raise InputError(
                f"{path}, line {line}: broken JSON (the list of jobs does not end here)"
            )
