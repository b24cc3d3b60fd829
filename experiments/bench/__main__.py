"""`python -m experiments.bench key=value ...`: the benchmark, where Hydra is absent."""

import dataclasses
import json
import sys
from contextlib import suppress
from typing import Any

from sched_jax.errors import InputError, check_choice

from .agreement import DisagreementError
from .suite import Benchmark

_TEXT_KEYS = ("data", "peer", "out", "own.trace")


def _value(key: str, text: str) -> object:
    if key in _TEXT_KEYS:
        return text
    with suppress(ValueError):
        return json.loads(text)
    return [item.strip() for item in text[1:-1].split(",")] if text.startswith("[") else text


def parse(arguments: list[str]) -> Benchmark:
    keys: dict[str, Any] = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        *sections, last = names = key.split(".")
        check_choice("key", names[0], [field.name for field in dataclasses.fields(Benchmark)])
        within = keys
        for section in sections:
            within = within.setdefault(section, {})
            if not isinstance(within, dict):
                raise InputError(f"{section} is given both a value and keys")
        within[last] = _value(key, text)
    return Benchmark(**keys)


if __name__ == "__main__":
    try:
        for text in parse(sys.argv[1:]).run():
            print(text, flush=True)
    except (InputError, DisagreementError) as error:
        sys.exit(f"error: {error}")
