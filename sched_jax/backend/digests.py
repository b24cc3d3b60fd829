"""Short hashes of content, by which a stored result is known to be current or stale."""

import functools
import hashlib
import inspect
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Set
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

PREFIX = "sha256:"
_DIGITS = 16


def file_digest(path: Path) -> str | None:
    """Hashes a file's bytes, or returns None if it cannot be read."""
    try:
        with path.open("rb") as file:
            return PREFIX + hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]
    except (OSError, ValueError):
        return None


def value_digest(value: object) -> str:
    """Hashes any Python value by its content, with the same result in every process.

    Unlike a pickle, it takes closures and local classes, and does not depend on the order of a set.
    """
    digest = hashlib.sha256()
    for part in _parts(value, {}):
        digest.update(len(part).to_bytes(8) + part)
    return PREFIX + digest.hexdigest()[:_DIGITS]


def program_digest(function: Callable[..., Any], *arguments: Any) -> str:
    """Hashes what a function computes from these arguments, by tracing it.

    What a callback does cannot be seen, so a program with one never has the same digest twice.
    """
    with jax.enable_x64(False):
        program = jax.make_jaxpr(function)(*arguments)
    text = re.sub(r" at 0x\w+", "", str(program))  # the addresses of functions
    unseen = secrets.token_hex() if "_callback[" in text else None
    return value_digest((text, unseen, list(_constants(program)), jax.tree.leaves(arguments)))


def _constants(part: Any) -> Iterator[np.ndarray]:
    """Finds the arrays inside a traced program, which its text leaves out."""
    if isinstance(part, Literal):
        yield as_numpy(part.val)
    elif isinstance(part, list | tuple):
        for member in part:
            yield from _constants(member)
    elif isinstance(part, Jaxpr | ClosedJaxpr):
        yield from map(as_numpy, getattr(part, "consts", ()))
        for equation in part.eqns:
            yield from _constants([*equation.invars, *equation.params.values()])


def as_numpy(array: Any) -> np.ndarray:
    """Copies an array to the host. A random key becomes its integers."""
    is_key = isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array)


def _parts(value: Any, parents: dict[int, object]) -> Iterator[bytes]:
    yield type(value).__qualname__.encode()
    if isinstance(value, bytes):
        yield value
    elif value is None or isinstance(value, str | int | float | complex):
        yield ascii(value).encode()
    elif id(value) not in parents:  # a value may hold itself
        parents[id(value)] = value
        for member in _members(value):
            yield from _parts(member, parents)
        yield b"end"
        del parents[id(value)]


def _members(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = as_numpy(value)
        content = array.tolist() if array.dtype.hasobject else array.tobytes()
        return [str(array.dtype), array.shape, content]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, Set):
        return sorted(map(value_digest, value))
    if isinstance(value, type | ModuleType):
        return [value.__name__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        return [value.__code__, *captured(value)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if callable(value) and hasattr(value, "__wrapped__"):  # such as a jitted function
        return [value.__wrapped__]
    try:
        state = value.__reduce_ex__(4)
    except Exception:  # a lock or an open file, which has no content to compare
        return []
    if isinstance(state, str):
        return [state]
    return [list(part) if isinstance(part, Iterator) else part for part in state[1:]]


def captured(function: FunctionType) -> list[Any]:
    """Lists the values that a function carries with it: its closure and its defaults."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # the enclosing function never set this variable
            continue
    return values
