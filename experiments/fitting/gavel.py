"""Job types that slow each other, from the throughputs published with Gavel."""

import ast
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sched_jax.errors import InputError
from sched_jax.io.text import read_text
from sched_jax.workload.catalog import SLOWDOWN_TABLES

# Those that Gavel also ran on several GPUs.
_FAMILIES = {
    "ResNet-18": "resnet18",
    "ResNet-50": "resnet50",
    "Transformer": "transformer",
    "LM": "lm",
}
_COUNTS = np.array([2, 4, 8])
_RESNET50_BYTES = 102e6  # only bytes over bandwidth can be fitted, so this sets the scale


class _Type(NamedTuple):
    family: str
    batch: int

    @property
    def name(self) -> str:
        return f"{_FAMILIES[self.family]}_b{self.batch}"

    def key(self, gpus: int) -> str:
        return str((f"{self.family} (batch size {self.batch})", gpus))


def fit_types(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Fits each job type's profile on V100, with its errors, and the tables of pairs."""
    try:
        content = json.loads(read_text(path))
        together, apart = content["v100"], content["v100_unconsolidated"]
        names = [name for name, gpus in map(ast.literal_eval, together) if gpus == 1]
        found = (re.fullmatch(r"(.+) \(batch size (\d+)\)", name) for name in names)
        types = [_Type(m[1], int(m[2])) for m in found if m and m[1] in _FAMILIES]
        tables = {key: _slowdowns(types, content[gpu]) for gpu, key in SLOWDOWN_TABLES.items()}
        pairs = {gpu: _pair_speeds(types, content[gpu]) for gpu in SLOWDOWN_TABLES}
        return _profiles(types, apart), {**tables, "pair_speeds": pairs}
    except (KeyError, TypeError, ValueError, SyntaxError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{path}: is not Gavel's file of throughputs") from error


def _profiles(types: list[_Type], apart: dict[str, Any]) -> dict[str, Any]:
    """Fits profiles whose step is one GPU's compute and then its family's all-reduce."""
    compute = {kind: 1 / apart[kind.key(1)]["null"] for kind in types}
    steps = {
        kind: _COUNTS / [apart[kind.key(n)]["null"] for n in _COUNTS.tolist()] for kind in types
    }
    ring = 2 * (_COUNTS - 1) / _COUNTS

    def transfer(kinds: list[_Type]) -> float:
        return float(np.median([(steps[kind] - compute[kind]) / ring for kind in kinds]))

    def family_of(name: str) -> list[_Type]:
        return [kind for kind in types if kind.family == name]

    bandwidth = _RESNET50_BYTES / transfer(family_of("ResNet-50"))
    fitted = {}
    for kind in types:
        family = family_of(kind.family)
        held_out = compute[kind] + ring * transfer([other for other in family if other != kind])
        model = {
            "compute_fixed": 0.0,
            "compute_per_sample": float(f"{compute[kind] / kind.batch:.4g}"),
            "gradient_bytes": float(f"{transfer(family) * bandwidth:.4g}"),
            "latency_per_gpu": 0.0,
            "latency_per_node": 0.0,
            "overlap": 1.0,
            "solo_factor": 1.0,
            # Throughputs say nothing of convergence, so work is taken to be a number of samples.
            "least_steps": 1e-3,
            "noise_scale": 1e9,
            "has_length": False,
            "min_local_batch": kind.batch,
            "max_local_batch": kind.batch,
            "min_batch": kind.batch,
            "max_batch": 8 * kind.batch,
            "max_gpus": 8,
            "gpu_speed": {"v100": 1.0},
        }
        error = float(np.abs(held_out / steps[kind] - 1).mean())
        fitted[kind.name] = (model, {"step_time": round(error, 4)})
    return fitted


def _pair_speeds(types: list[_Type], together: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Gives each type's speed beside another, over its speed alone, for the pairs that ran."""
    return {
        own.name: {
            other.name: round(speed / together[own.key(1)]["null"], 4)
            for other in types
            if (speed := together[own.key(1)][other.key(1)][0])
        }
        for own in types
    }


def _slowdowns(types: list[_Type], together: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Gives each pair's slowdown. A pair that did not run takes the nearest batch sizes'."""
    measured = {
        (own, other): together[own.key(1)]["null"] / speed
        for own in types
        for other in types
        if (speed := together[own.key(1)][other.key(1)][0])
    }

    def nearest(own: _Type, other: _Type) -> float:
        distance = {
            (a, b): abs(np.log(a.batch / own.batch)) + abs(np.log(b.batch / other.batch))
            for a, b in measured
            if (a.family, b.family) == (own.family, other.family)
        }
        least = min(distance.values()) + 1e-9
        values = [measured[pair] for pair in distance if distance[pair] <= least]
        return round(max(float(np.mean(values)), 1.0), 2)

    return {own.name: {other.name: nearest(own, other) for other in types} for own in types}
