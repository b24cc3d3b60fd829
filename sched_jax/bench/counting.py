"""Runs a batched program on the CPU, and counts what a GPU would have to do for it.

Outside Pallas kernels it counts how often each loop's body and each branch runs. Inside them it
counts each replica's loop turns and instructions, on the very tiles that the kernel computes with.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun

from ..ops import kernels, lanes, tiles

# These are assumed, not measured. An H100's 528 warp schedulers issue an instruction on every other
# cycle, and one warp alone, whose instructions wait for each other, on every tenth.
INSTRUCTIONS_A_SECOND, SECONDS_AN_INSTRUCTION = 5e11, 5e-9
_WARP = 32
_SHUFFLES = 10  # the instructions with which a warp's threads combine their values
_FREE = {"broadcast_in_dim", "iota", "reshape", "squeeze", "while", "cond"}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}  # and the parameter that holds the body

_COUNTING = jax.make_user_context(False)  # keeps these traces apart from the ordinary ones
_mean_of_lanes = lanes._across_lanes(lambda values: values.mean(axis=0))

# It is called on entering a loop's body or a branch, and gives the new tally. Its arguments are the
# tally, the number of the site, the primitive's name, and the code that is entered.
EnterFn = Callable[[Any, int, str, ClosedJaxpr], Any]


@dataclass
class KernelWork:
    """The work inside Pallas kernels, summed over their launches on `batch` replicas."""

    batch: int
    launches: int = 0
    mean_turns: float = 0  # of loops, in the average replica
    most_turns: float = 0  # in the slowest replica of each launch
    seconds: float = 0

    def add(self, mean: Sequence[float], most: Sequence[float], warps: int) -> None:
        """Adds a launch, given the turns and instructions of its average and slowest replicas."""
        self.launches += 1
        self.mean_turns += float(mean[0])
        self.most_turns += float(most[0])
        together = float(mean[1]) * self.batch / INSTRUCTIONS_A_SECOND
        self.seconds += max(together, float(most[1]) / warps * SECONDS_AN_INSTRUCTION)


def named(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the same function, with each loop and conditional named `site_N` after its number."""
    return functools.partial(_replayed, function, lambda tally, *_: tally)


def counted(
    function: Callable[..., Any], runs_by_site: Counter[int], work: KernelWork
) -> Callable[..., Any]:
    """Gives the same function, which also adds to `runs_by_site` and `work` whenever it runs."""

    def enter(tally: None, site: int, *_: Any) -> None:
        jax.debug.callback(lambda: runs_by_site.update([site]))

    def run(*arguments: Any) -> Any:
        launch = functools.partial(_counted_launch, kernels._launch, work)
        with _COUNTING(True), mock.patch.object(kernels, "_launch", launch):
            return _replayed(function, enter, *arguments)

    return run


def _replayed(function: Callable[..., Any], enter: EnterFn, *arguments: Any) -> Any:
    traced, like = jax.make_jaxpr(lambda *all_: function(*all_), return_shape=True)(*arguments)
    results, _ = _Replay(enter).run(traced, jax.tree.leaves(arguments), None)
    return jax.tree.unflatten(jax.tree.structure(like), results)


def _counted_launch(
    launch: Callable[..., list[Array]],
    work: KernelWork,
    kernel: Callable[..., None],
    traced: ClosedJaxpr,
    inputs: Sequence[Array],
    shapes: Sequence[tiles.Shape],
    *rest: Any,
) -> list[Array]:
    """Stands in for `kernels._launch`, and also runs the kernel's own code for its counts."""
    warps = kernels._warps(traced)

    def without_results(*arrays: Array) -> None:
        stored = [tiles.Stored(array.ravel(), array.shape) for array in arrays]
        kernel(stored, [_Discarded(tiles.padded(shape)) for shape in shapes])

    def enter(tally: Array, site: int, primitive: str, code: ClosedJaxpr) -> Array:
        return tally + np.array([primitive == "while", _instructions(code, warps)], np.float32)

    try:
        code = jax.make_jaxpr(without_results)(*inputs)
    except tiles.Unsupported:  # it runs as ordinary loops, which are counted as such
        return launch(kernel, traced, inputs, shapes, *rest)

    @jax.jit
    def inside_kernel(*arrays: Array) -> Any:
        return _Replay(enter).run(code, arrays, enter(jnp.zeros(2), 0, "", code))[1]

    tally = inside_kernel(*inputs)
    record = functools.partial(work.add, warps=warps)
    jax.debug.callback(record, _mean_of_lanes(tally), lanes.highest_of_lanes(tally))
    return launch(kernel, traced, inputs, shapes, *rest)


@dataclass(frozen=True)
class _Discarded:
    """Takes the place of a kernel's output."""

    shape: tiles.Shape
    dtype: Any = np.float32

    def __setitem__(self, index: Any, value: Array) -> None:
        pass


def _instructions(code: ClosedJaxpr, warps: int) -> int:
    """Counts the instructions of a replica's warps, without those in inner loops and branches."""
    total = 0
    for eqn in code.eqns:
        name = eqn.primitive.name
        if name in _CALLS:
            total += _instructions(eqn.params[_CALLS[name]], warps)
        elif name not in _FREE:
            combines = name.startswith(("reduce", "cum"))
            tile: Any = (eqn.invars if combines else eqn.outvars)[0].aval
            total += warps * (math.ceil(tile.size / (_WARP * warps)) + combines * _SHUFFLES)
    return total


@dataclass
class _Replay:
    """Evaluates traced code, numbers its loops and branches, and carries a tally through them."""

    enter: EnterFn
    _sites: int = field(default=0, init=False)

    def run(self, code: ClosedJaxpr, arguments: Sequence[Any], tally: Any) -> tuple[list[Any], Any]:
        jaxpr = code.jaxpr
        known = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*code.consts, *arguments], strict=True)
        )

        def read(variables: Sequence[Any]) -> list[Any]:
            return [var.val if isinstance(var, Literal) else known[var] for var in variables]

        for eqn in jaxpr.eqns:
            results, tally = self._apply(eqn, read(eqn.invars), tally)
            known.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars), tally

    def _apply(self, eqn: JaxprEqn, values: list[Any], tally: Any) -> tuple[list[Any], Any]:
        name, params = eqn.primitive.name, eqn.params
        is_kernel = params.get("name") == "inside_kernel" or params.get("branches_platforms")
        if name in _CALLS and not is_kernel:
            return self.run(params[_CALLS[name]], values, tally)
        rule = {"while": self._while, "cond": self._cond, "scan": self._scan}.get(name)
        if rule is None or is_kernel:
            results = eqn.primitive.bind(*values, **params)
            return results if eqn.primitive.multiple_results else [results], tally
        site = self._sites
        self._sites += len(params.get("branches", [name]))
        with jax.named_scope(f"site_{site}"):
            results, tally = rule(params, site, values, tally)
        return results, tally

    def _entered(self, site: int, primitive: str, code: ClosedJaxpr) -> Callable[..., Any]:
        first_inside: list[int] = []  # JAX may trace a body twice, which must not renumber it

        def run(values: Sequence[Any], tally: Any) -> tuple[list[Any], Any]:
            first_inside.append(self._sites)
            self._sites = first_inside[0]
            return self.run(code, values, self.enter(tally, site, primitive, code))

        return run

    def _while(self, params: Any, site: int, values: list[Any], tally: Any) -> Any:
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]
        body = self._entered(site, "while", params["body_jaxpr"])

        def goes_on(carried: list[Any]) -> Any:
            return jaxpr_as_fun(params["cond_jaxpr"])(*values[:first], *carried)[0]

        def turn(carry: tuple[list[Any], Any]) -> Any:
            after, tally = body([*values[first:second], *carry[0]], carry[1])
            if params["cond_jaxpr"].out_avals[0].ndim:  # lanes that have ended keep their values
                going = goes_on(carry[0])
                masks = [lax.broadcast_in_dim(going, x.shape, range(going.ndim)) for x in after]
                after = list(map(lax.select, masks, after, carry[0]))
            return after, tally

        return lax.while_loop(lambda c: jnp.any(goes_on(c[0])), turn, (values[second:], tally))

    def _cond(self, params: Any, site: int, values: list[Any], tally: Any) -> Any:
        codes = enumerate(params["branches"], site)
        branches = [self._entered(number, "cond", code) for number, code in codes]
        return lax.switch(values[0], branches, values[1:], tally)

    def _scan(self, params: Any, site: int, values: list[Any], tally: Any) -> Any:
        if "ft_in" in params:  # newer releases of JAX describe the arguments as a tree
            first, carried, _ = map(len, params["ft_in"].unpack())
        else:
            first, carried = params["num_consts"], params["num_carry"]
        body = self._entered(site, "scan", params["jaxpr"])

        def turn(carry: tuple[list[Any], Any], rows: list[Any]) -> Any:
            results, tally = body([*values[:first], *carry[0], *rows], carry[1])
            return (results[:carried], tally), results[carried:]

        start, rows = (values[first : first + carried], tally), values[first + carried :]
        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        (last, tally), stacked = lax.scan(turn, start, rows, **options)
        return [*last, *stacked], tally
