"""Traces the engine under jaxtyping's import hook, and prints each annotation that is untrue.

Only shapes and dtypes are checked. beartype and typeguard would also insist on JAX's own arrays,
where the package takes NumPy's too.
"""

import dataclasses
import functools
import inspect
import types
import typing

import jax
import jaxtyping
import numpy as np
from jaxtyping._import_hook import _JaxtypingLoader

checked, untrue = set(), {}


@functools.cache
def _of_any_array(annotation):
    return annotation.dtype[typing.Any, annotation.dim_str]


def fits(value, annotation):
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        arrays = [part for part in parts if hasattr(part, "dim_str")]
        return not (arrays and hasattr(value, "shape")) or any(fits(value, p) for p in arrays)
    if origin is tuple and ... not in parts:
        return len(value) == len(parts) and all(map(fits, value, parts))
    if not hasattr(annotation, "dim_str"):
        return True
    if isinstance(value, int | float):
        return not annotation.dim_str or annotation.dim_str.startswith("*")
    is_array = hasattr(value, "shape") and hasattr(value, "dtype")
    return is_array and isinstance(value, _of_any_array(annotation))


def check(where, value, annotation):
    checked.add(where)
    if not fits(value, annotation):
        untrue[where] = f"{jax.tree.map(jax.typeof, value)} is not {annotation}"


def checker(function):
    """Serves as the hook's type checker. It skips constructors, which pytrees also call with
    batches and single rows; `check_fields` covers them."""
    signature, name = inspect.signature(function), f"{function.__module__}.{function.__qualname__}"
    if function.__name__ == "__init__":
        return function

    def checking(*arguments, **named):
        for key, value in signature.bind(*arguments, **named).arguments.items():
            parameter = signature.parameters[key]
            if parameter.kind is not parameter.VAR_POSITIONAL:
                check(f"{name}({key})", value, parameter.annotation)
        check(name, result := function(*arguments, **named), signature.return_annotation)
        return result

    return checking


def check_fields(tree):
    """The fields of one dataclass must agree on the length of each named axis."""
    values = {field: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    with jaxtyping.jaxtyped("context"):
        for field, value in values.items():
            check(f"{type(tree).__name__}.{field.name}", value, field.type)
    for value in filter(dataclasses.is_dataclass, values.values()):
        check_fields(value)


def main():
    # The hook's cache of bytecode fails from Python 3.15 on, so each module is compiled anew.
    _JaxtypingLoader.get_code = lambda own, _: own.source_to_code(own.get_data(own.path), own.path)
    jaxtyping.install_import_hook("sched_jax", "shapes.checker")
    from matrix import scenario

    import sched_jax as sj
    from sched_jax.backend.lanes import serial

    def trace(sim, policy):
        episode = sim.init(policy, sj.replica_key(np.uint32(0), 0))
        check_fields(episode.state)
        check_fields(sim.observe(episode))
        return sim.metrics(sim.step(policy, episode))

    for case, names in TRACED.items():
        sim = sj.make_sim(scenario(case), window=7, batching="vmap")
        for name in names:
            jax.eval_shape(trace, sim, sj.make_policy(name))
    jax.eval_shape(trace, sj.make_sim("contended", window=7), sj.make_policy("dars", "contended"))
    with serial():
        jax.eval_shape(trace, sj.make_sim(window=7), sj.make_policy("optimus"))
    print(len(checked), *(f"{where}: {why}" for where, why in untrue.items()), sep="\n")


TRACED = {
    "pollux": ["easy", "gavel", "themis", "afs", "sia"],
    "genai": ["dars"],
    "interference": ["meta"],
    "pipeline": ["asrpt"],
    "servers": ["optimus"],
    "rounds": ["tiresias"],
}
