"""The built-in schedulers, by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..errors import InputError, as_tuple, check_choice, check_count, check_flag, check_number
from ..methods.asrpt.policy import Asrpt
from ..methods.dars.policy import Dars
from ..methods.meta.policy import Meta
from ..methods.optimus.policy import Optimus
from ..nets.weights import Weights
from ..ops.option import Option
from ..placement.placers import ModelPlacer, Placer
from ..policies.afs import Afs
from ..policies.drf import Drf
from ..policies.easy import Easy
from ..policies.gavel import Gavel
from ..policies.goodput import Pollux, Sia
from ..policies.priority import Priority, Rule
from ..policies.tetris import Tetris
from ..policies.themis import Themis
from ..policies.tiresias import Tiresias
from ..policies.waterfill import Waterfill
from ..sim.interface import Policy

arrival, remaining_time, remaining_service = map(Rule.named, Rule.NAMES)

POLICIES: dict[str, Policy] = {
    "fifo": Priority(arrival, blocking=True),
    "fifo_skip": Priority(arrival),
    "sjf": Priority(remaining_time, blocking=True),
    "sjf_skip": Priority(remaining_time),
    "srtf": Priority(remaining_time, preemptive=True),
    "srsf": Priority(remaining_service, preemptive=True),
    "tiresias": Tiresias(),
    "easy": Easy(),
    "tetris": Tetris(placer="pack"),
    "gavel": Gavel(),
    "drf": Drf(placer="spread"),
    "optimus": Optimus(),
    "themis": Themis(),
    "afs": Afs(),
    "pollux": Pollux(),
    "sia": Sia(),
    "waterfill": Waterfill(),
    "dars": Dars(),
    "load_balance": Priority(arrival, placer="least_loaded"),
    "bin_pack": Priority(arrival, placer="pack"),
    # `make_policy` gives these their placers.
    "least_interference": Priority(arrival, placer=ModelPlacer()),
    "harmony": Priority(arrival, placer=ModelPlacer()),
    "meta": Meta(placer=ModelPlacer()),
    "oracle_greedy": Priority(arrival, placer=ModelPlacer()),
    "asrpt": Asrpt(),
    "spjf": Priority(remaining_time, blocking=True, placer="heavy_edge"),
    "spwf": Priority(remaining_service, blocking=True, placer="heavy_edge"),
    "wcs_duration": Priority(remaining_time, placer="heavy_edge"),
    "wcs_workload": Priority(remaining_service, placer="heavy_edge"),
    "wcs_submit": Priority(arrival, placer="heavy_edge"),
}
LEARNED_PLACERS = ("least_interference", "harmony", "meta")
MODEL_PLACERS = (*LEARNED_PLACERS, "oracle_greedy")
PLACING_POLICIES = ("load_balance", "bin_pack", *MODEL_PLACERS)  # each is its placer
PREDICTING_POLICIES = ("asrpt", "spjf", "spwf", "wcs_duration", "wcs_workload", "wcs_submit")
TRAINED_POLICIES = ("dars", *LEARNED_PLACERS)
TUNED_POLICIES = tuple(name for name in POLICIES if name not in ("dars", *PLACING_POLICIES))


def with_knobs(name: str, knobs: Mapping[str, Any], start: Policy | None = None) -> Policy:
    """The other knobs are those of `start`, or the defaults."""
    check_choice("policy", name, POLICIES)
    policy = POLICIES[name]
    fields = {field.name: field for field in dataclasses.fields(policy)}
    for knob in knobs:
        check_choice(f"knob of {name}", knob, [*knobs_of(policy), "checkpoint"])
    checked = {
        knob: _checked(f"{name}.{knob}", value, getattr(policy, knob), fields[knob].metadata)
        for knob, value in knobs.items()
    }
    return dataclasses.replace(start or policy, **checked)


def knobs_of(policy: Policy) -> dict[str, Any]:
    values = {field.name: getattr(policy, field.name) for field in dataclasses.fields(policy)}
    return {
        knob: str(value) if isinstance(value, Option) else value
        for knob, value in values.items()
        if not (callable(value) or value is None or isinstance(value, Weights | ModelPlacer))
    }


def _checked(key: str, value: Any, default: object, metadata: Mapping[str, Any]) -> object:
    if isinstance(default, Placer) and isinstance(value, ModelPlacer):
        return value
    if isinstance(default, Option):
        return default.named(value)
    if isinstance(default, str):
        check_choice(key, value, metadata["choices"])
        return value
    if isinstance(default, bool):
        return check_flag(key, value)
    if isinstance(default, int):
        return check_count(key, value, *metadata["range"])
    if isinstance(default, tuple):
        numbers = tuple(check_number(key, number, *metadata["range"]) for number in as_tuple(value))
        if list(numbers) != sorted(numbers):
            raise InputError(f"{key} must be in ascending order, not {list(numbers)}")
        return numbers
    return check_number(key, value, *metadata["range"])
