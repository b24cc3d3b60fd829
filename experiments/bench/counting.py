"""Runs a batched program on the CPU, and counts how often each loop's body and each branch runs."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}  # and the parameter that holds the body


def named(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the same function, with each loop and conditional named `site_N` after its number."""
    return functools.partial(_replayed, function, lambda site: None)


def counted(function: Callable[..., Any], runs_by_site: Counter[int]) -> Callable[..., Any]:
    """Gives the same function, which also adds to `runs_by_site` whenever it runs."""

    def enter(site: int) -> None:
        jax.debug.callback(lambda: runs_by_site.update([site]))

    return functools.partial(_replayed, function, enter)


def _replayed(function: Callable[..., Any], enter: Callable[[int], None], *arguments: Any) -> Any:
    traced, like = jax.make_jaxpr(lambda *all_: function(*all_), return_shape=True)(*arguments)
    results = _Replay(enter).run(traced, jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(like), results)


@dataclass
class _Replay:
    """Evaluates traced code, and numbers its loops and branches."""

    enter: Callable[[int], None]  # is given the number of each body or branch that is entered
    _sites: int = field(default=0, init=False)

    def run(self, code: ClosedJaxpr, arguments: Sequence[Any]) -> list[Any]:
        jaxpr = code.jaxpr
        known = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*code.consts, *arguments], strict=True)
        )

        def read(variables: Sequence[Any]) -> list[Any]:
            return [var.val if isinstance(var, Literal) else known[var] for var in variables]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self._apply(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def _apply(self, eqn: JaxprEqn, values: list[Any]) -> Any:
        name, params = eqn.primitive.name, eqn.params
        if name in _CALLS:
            return self.run(params[_CALLS[name]], values)
        rule = {"while": self._while, "cond": self._cond, "scan": self._scan}.get(name)
        if rule is None or params.get("branches_platforms"):
            results = eqn.primitive.bind(*values, **params)
            return results if eqn.primitive.multiple_results else [results]
        site = self._sites
        self._sites += len(params.get("branches", [name]))
        with jax.named_scope(f"site_{site}"):
            return rule(params, site, values)

    def _entered(self, site: int, code: ClosedJaxpr) -> Callable[[Sequence[Any]], list[Any]]:
        first_inside: list[int] = []  # JAX may trace a body twice, which must not renumber it

        def run(values: Sequence[Any]) -> list[Any]:
            first_inside.append(self._sites)
            self._sites = first_inside[0]
            self.enter(site)
            return self.run(code, values)

        return run

    def _while(self, params: Any, site: int, values: list[Any]) -> Any:
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]
        body = self._entered(site, params["body_jaxpr"])

        def goes_on(carried: list[Any]) -> Any:
            return jaxpr_as_fun(params["cond_jaxpr"])(*values[:first], *carried)[0]

        def turn(before: list[Any]) -> Any:
            after = body([*values[first:second], *before])
            if params["cond_jaxpr"].out_avals[0].ndim:  # lanes that have ended keep their values
                going = goes_on(before)
                masks = [lax.broadcast_in_dim(going, x.shape, range(going.ndim)) for x in after]
                after = list(map(lax.select, masks, after, before))
            return after

        return lax.while_loop(lambda carried: jnp.any(goes_on(carried)), turn, values[second:])

    def _cond(self, params: Any, site: int, values: list[Any]) -> Any:
        branches = [self._entered(*numbered) for numbered in enumerate(params["branches"], site)]
        return lax.switch(values[0], branches, values[1:])

    def _scan(self, params: Any, site: int, values: list[Any]) -> Any:
        if "ft_in" in params:  # newer releases of JAX describe the arguments as a tree
            first, carried, _ = map(len, params["ft_in"].unpack())
        else:
            first, carried = params["num_consts"], params["num_carry"]
        body = self._entered(site, params["jaxpr"])

        def turn(before: list[Any], rows: list[Any]) -> Any:
            results = body([*values[:first], *before, *rows])
            return results[:carried], results[carried:]

        start, rows = values[first : first + carried], values[first + carried :]
        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        last, stacked = lax.scan(turn, start, rows, **options)
        return [*last, *stacked]
