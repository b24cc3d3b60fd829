"""Compiles programs from any thread, finds them again by what they compute, and times the wait.

A function's name says nothing of the globals that it reads, or of whether its class was patched.
So every run traces its programs anew, and only the traced program is looked up.
"""

import hashlib
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, ClassVar, ParamSpec, TypeVar, cast

import jax
from jax.stages import Compiled

from . import native
from .products import with_fixed_sums

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_MAX_PROGRAMS = 256


class Compiler:
    """Traces and compiles programs for one run. It traces each only once."""

    _by_content: ClassVar[dict[Hashable, Compiled]] = {}
    _shared: ClassVar[dict[Hashable, Compiled] | None] = None
    _locks: ClassVar[dict[Hashable, threading.Lock]] = {}

    def __init__(self) -> None:
        self._busy: list[tuple[float, float]] = []
        self._traced = {} if self._shared is None else self._shared

    def call(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        **static: Hashable,
    ) -> Any:
        """Runs `function(*arguments, **static)`."""
        return self.prepare(function, *arguments, **static)(*arguments)

    def prepare(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        **static: Hashable,
    ) -> Callable[..., Any]:
        """Gives the compiled function, for arguments of the same types as these."""
        leaves, structure = jax.tree.flatten(arguments)
        types = tuple((getattr(x, "shape", None), getattr(x, "dtype", type(x))) for x in leaves)
        settings = native.is_optimised()
        key: Any = (function, structure, types, settings, tuple(static.items()))
        if (compiled := self._traced.get(key)) is None:
            began = time.perf_counter()
            with self._lock(hash(key)), jax.enable_x64(False):
                compiled = self._traced.get(key) or self._compile(
                    partial(function, **static), arguments
                )
                _keep(self._traced, key, compiled)
            self._busy.append((began, time.perf_counter()))

        def run(*arguments: Any) -> Any:
            with jax.enable_x64(False):  # the engine is float32, whatever its caller uses
                return compiled(*arguments)[0]

        return run

    def _compile(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Compiled:
        program = native.lower(function, arguments)
        # The text lacks a callback's function, and from JAX 0.12 the values of large constants.
        if "callback" in program.text or "jax.const" in program.text:
            return program.compile()
        lowered, digest = program.lowered, hashlib.sha256(program.text.encode()).digest()
        # A call checks the shapes of unused arguments too.
        types = tuple((each.shape, each.dtype) for each in jax.tree.leaves(lowered.args_info))
        trees = (lowered.in_tree, lowered.out_tree)
        key = (digest, program.reads, types, trees, native.is_optimised())
        with self._lock(digest):
            compiled = self._by_content.get(key) or program.compile()
            _keep(self._by_content, key, compiled)
        return compiled

    def _lock(self, key: Hashable) -> threading.Lock:
        return self._locks.setdefault(key, threading.Lock())

    @property
    def seconds(self) -> float:
        """Wall time during which at least one thread was compiling."""
        total = reached = 0.0
        for began, ended in sorted(self._busy):
            total += max(ended - max(began, reached), 0)
            reached = max(reached, ended)
        return total


def _keep(programs: dict[Hashable, Compiled], key: Hashable, program: Compiled) -> None:
    if len(programs) >= _MAX_PROGRAMS:
        programs.clear()
    programs[key] = program


@contextmanager
def reusing_traces() -> Iterator[None]:
    """Lets the runs inside share their traces. No code or global may change meanwhile."""
    before = Compiler._shared
    Compiler._shared = {} if before is None else before
    try:
        yield
    finally:
        Compiler._shared = before


def guarded_jit(
    function: Callable[Arguments, Result], **options: Any
) -> Callable[Arguments, Result]:
    """Applies `jax.jit` in float32, with the guard against miscompiled sums that `Compiler` has.

    Its results do not depend on the number of cores.
    """
    plain = jax.jit(function, **options)
    guarded: list[Any] = []  # made at the first call, since it asks which device there is

    @wraps(function)
    def call(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        # Inside another program, the options are that program's to set.
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((arguments, named))):
            return cast(Result, plain(*arguments, **named))
        if not guarded:
            guarded.append(
                jax.jit(with_fixed_sums(function), compiler_options=native.guard(), **options)
            )
        with jax.enable_x64(False):
            return cast(Result, guarded[0](*arguments, **named))

    return call
