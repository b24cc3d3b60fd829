"""The settings that can differ between the replicas of one compiled program."""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..backend.pytree import PyTreeNode
from ..backend.split import Split
from ..cluster.cluster import NIC_LEVEL, RACK_LEVEL, Cluster
from ..cluster.spec import BYTES_PER_GIGABIT
from ..errors import InputError, as_tuple, check_choice, check_number
from ..workload.generate import Generator
from ..workload.pacing import exact, with_durations
from ..workload.replay import Replay
from ..workload.sources import Source, table_of
from ..workload.spec import LOAD_RANGE, WorkloadSpec
from .derivatives import undifferentiable
from .interface import Policy
from .state import World

KNOB = "policy."
BANDWIDTHS = ("cluster.inside_node_gbps", "cluster.nic_gbps", "cluster.uplink_gbps")
_PHYSICS = ("contention", "interference", "pause", "round")
_ESTIMATOR = ("size_error", "speed_error")
# The key of the workload that shapes each law of arrivals or durations.
_LAWS = {
    "daily": "daily_swing",
    "bursty": "burst_size",
    "lognormal": "sigma",
    "pareto": "pareto_shape",
}


def setting_keys(world: World, source: Source) -> list[str]:
    """Lists the keys that `with_settings` takes for this simulator."""
    laws = (source.arrivals, source.durations) if isinstance(source, Generator) else ()
    keys = [
        "load",
        *BANDWIDTHS,
        *(f"physics.{name}" for name in _PHYSICS),
        *(f"workload.{name}" for law, name in _LAWS.items() if law in laws),
        *(f"estimator.{name}" for name in _ESTIMATOR if hasattr(world.knowledge, name)),
    ]
    return [key for key in keys if not _why_fixed(key, world, source)]


def _why_fixed(key: str, world: World, source: Source) -> str | None:
    is_trace = isinstance(source, Replay)
    if key == "load" and isinstance(source, Replay) and not source.has_span:
        return "all jobs of the trace arrive at once"
    is_replayed = is_trace and not (world.physics.network or world.is_elastic)
    if is_replayed and key in ("physics.contention", *BANDWIDTHS):
        return "the jobs take their recorded durations; give the scenario physics=full"
    if table_of(source).predicted is not None and key in (("load",) if is_trace else BANDWIDTHS):
        return "the predictor was fitted for one value of it; sweep it, or set knowledge=oracle"
    return None


def _check_key(key: str, world: World, source: Source, keys: list[str]) -> None:
    if reason := _why_fixed(key, world, source):
        raise InputError(f"{key} cannot vary here, because {reason}")
    check_choice("setting to vary", key, keys)


def _check_value(key: str, value: object, world: World) -> float:
    """Applies the limits that `make_scenario` has for this key."""
    section, _, name = key.partition(".")
    if key == "load":
        return check_number(key, value, *LOAD_RANGE)
    if section == "cluster":
        return check_number(key, value, 1e-3)
    number: Any = check_number(key, value, -np.inf, np.inf)
    if section == "workload":
        WorkloadSpec(**{name: number}).check()
    else:
        part: Any = world.physics if section == "physics" else world.knowledge
        type(part)(**{name: number}).checked()
    return float(number)


def with_settings(
    world: World, source: Source, settings: Mapping[str, Any]
) -> tuple[World, Source]:
    """Implements `Sim.with_settings`. A value may also be a `Split`, for full precision."""
    if not isinstance(settings, Mapping):
        raise InputError(f"with_settings takes a dict such as {{'load': 0.8}}, not {settings!r}")
    if world.cluster.has_gpu.ndim > 2:
        raise InputError("with_settings takes one Sim; for a stack of them, use jax.vmap")
    values: dict[str, Split] = {}
    for key, value in undifferentiable(dict(settings)).items():
        _check_key(key, world, source, setting_keys(world, source))
        if not isinstance(value, Split | jax.core.Tracer):
            value = exact(_check_value(key, value, world))
        values[key] = value if isinstance(value, Split) else Split.of(value)
        if shape := values[key].high.shape:
            raise InputError(f"{key} must be one number, not of shape {shape}; use jax.vmap")

    def section(prefix: str) -> dict[str, Array]:
        return {k.removeprefix(prefix): v.high for k, v in values.items() if k.startswith(prefix)}

    world = world.replace(
        physics=world.physics.replace(**section("physics.")),
        knowledge=world.knowledge.replace(**section("estimator.")),
    )
    source, table = source.replace(**section("workload.")), table_of(source)
    if bandwidths := section("cluster."):
        world = world.replace(cluster=_with_bandwidths(world.cluster, bandwidths))
        profiles, duration = world.job_model.retimed(world, source.pacing, table)
        world, table = world.replace(profiles=profiles), with_durations(table, duration)
    if bandwidths or "load" in values:
        source = source.paced(table, values.get("load", source.pacing.load), world.cluster.num_gpus)
    return world, source


def _with_bandwidths(cluster: Cluster, gigabits: Mapping[str, Array]) -> Cluster:
    """Sets bandwidths as the keys of `cluster` do. What only pads the cluster stays as it is."""
    links, is_real = cluster.topology, True if cluster.is_real is None else cluster.is_real
    rates = {key: value * BYTES_PER_GIGABIT for key, value in gigabits.items()}
    inside, capacity = links.inside_node, jnp.asarray(links.capacity)
    if "inside_node_gbps" in rates:
        inside = jnp.where(is_real, rates["inside_node_gbps"], inside)
    if "nic_gbps" in rates:
        capacity = capacity.at[links.link_above[NIC_LEVEL]].set(rates["nic_gbps"])
    if "uplink_gbps" in rates:
        capacity = capacity.at[links.link_above[RACK_LEVEL]].set(rates["uplink_gbps"])
        for below, above in zip(links.link_above[1:-1], links.link_above[2:], strict=True):
            # A higher link carries all that is below it, each link counted at its first node.
            is_first = jnp.diff(below, prepend=-1) != 0
            capacity = capacity.at[above].set(0).at[above].add(is_first * capacity[below])
    if cluster.is_real is not None:
        capacity = capacity.at[-1].set(links.capacity[-1])
    return cluster.replace(topology=links.replace(inside_node=inside, capacity=capacity))


def float_knobs(policy: Policy) -> dict[str, tuple[float, float]]:
    """Gives the range of each knob that is a traced real number, by its key `policy.KNOB`."""
    knobs = {}
    for field in dataclasses.fields(policy):
        value = getattr(policy, field.name)
        is_real = np.asarray(value).dtype.kind == "f" if hasattr(value, "ndim") else False
        is_real = is_real or isinstance(value, float) or field.type in (float, "float")
        if is_real and not np.ndim(value) and field.metadata.get("pytree_node", True):
            knobs[KNOB + field.name] = field.metadata.get("range", (-1e30, 1e30))
    return knobs


def checked_ranges(
    vary: object, world: World, source: Source, policies: Mapping[str, Policy]
) -> dict[str, tuple[float, float]]:
    """Checks the argument `vary` of `compare`, and gives each key's least and greatest value."""
    if not isinstance(vary, Mapping | None):
        raise InputError(f"vary takes a range for each key, as in vary.load=[0.5,1], not {vary!r}")
    knobs, ranges = [float_knobs(policy) for policy in policies.values()], {}
    keys = [*setting_keys(world, source), *dict.fromkeys(key for own in knobs for key in own)]
    for key, given in (vary or {}).items():
        _check_key(key, world, source, keys)
        if len(ends := as_tuple(given)) != 2:
            raise InputError(f"vary.{key} must be two numbers, [low, high], not {given!r}")
        if key.startswith(KNOB):
            for limits in (own[key] for own in knobs if key in own):
                low, high = (check_number(key, end, *limits) for end in ends)
        else:
            low, high = (_check_value(key, end, world) for end in ends)
        if low > high:
            raise InputError(f"vary.{key} must be [low, high], not [{low:g}, {high:g}]")
        ranges[key] = (low, high)
    return dict(sorted(ranges.items()))


def draw_settings(
    ranges: Mapping[str, tuple[float, float]], seed: int, replicas: int
) -> dict[str, Float[np.ndarray, " replicas"]]:
    """Draws uniformly. A value depends only on the seed, the replica, the key and its range."""
    return {
        key: np.random.RandomState([seed, zlib.crc32(key.encode())]).uniform(*ends, replicas)
        for key, ends in ranges.items()
    }


class Changes(PyTreeNode):
    """Where one replica's world and policy differ from those that all replicas share."""

    world: Any  # None in place of each array that is the same
    knobs: dict[str, Array]

    @staticmethod
    def between(shared: World, own: World) -> "Changes":
        same = {id(leaf) for leaf in jax.tree.leaves(shared)}
        return Changes(jax.tree.map(lambda leaf: None if id(leaf) in same else leaf, own), {})

    def applied(self, shared: World, policy: Policy) -> tuple[World, Policy]:
        def either(own: Any, common: Any) -> Any:
            return common if own is None else own

        world = jax.tree.map(either, self.world, shared, is_leaf=lambda leaf: leaf is None)
        return world, policy.replace(**self.knobs)
