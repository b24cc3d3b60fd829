"""The built-in schedulers, by name."""

import dataclasses
from typing import Any

from ..errors import InputError, as_tuple, check_choice, check_flag, check_number
from ..placement.placers import PLACERS
from ..sim.interface import Policy
from .optimus import Optimus
from .priority import Priority, arrival, remaining_service, remaining_time
from .tiresias import Tiresias

POLICIES: dict[str, Policy] = {
    "fifo": Priority(arrival, blocking=True),
    "fifo_skip": Priority(arrival),
    "sjf": Priority(remaining_time, blocking=True),
    "sjf_skip": Priority(remaining_time),
    "srtf": Priority(remaining_time, preemptive=True),
    "srsf": Priority(remaining_service, preemptive=True),
    "tiresias": Tiresias(),
    "optimus": Optimus(),
}


def make_policy(name: str, /, **knobs: Any) -> Policy:
    """A built-in policy with some knobs changed, such as `make_policy("srtf", placer="pack")`."""
    check_choice("policy", name, POLICIES)
    policy = POLICIES[name]
    defaults = knobs_of(policy)
    for knob in knobs:
        check_choice(f"knob of {name}", knob, defaults)
    checked = {key: _checked(f"{name}.{key}", knobs[key], defaults[key]) for key in knobs}
    return dataclasses.replace(policy, **checked)


def knobs_of(policy: Policy) -> dict[str, Any]:
    values = {field.name: getattr(policy, field.name) for field in dataclasses.fields(policy)}
    return {knob: value for knob, value in values.items() if not callable(value)}


def _checked(key: str, value: object, default: object) -> object:
    if key.endswith(".placer"):
        check_choice("placer", value, PLACERS)
        return value
    if isinstance(default, bool):
        return check_flag(key, value)
    if isinstance(default, tuple):
        numbers = tuple(check_number(key, number, 0, 1e12) for number in as_tuple(value))
        if list(numbers) != sorted(numbers):
            raise InputError(f"{key} must be in ascending order, not {list(numbers)}")
        return numbers
    return check_number(key, value, 0)
