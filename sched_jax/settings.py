"""Where a built-in policy's knobs come from: its paper, tuning, a scenario, a file, the user."""

from pathlib import Path
from typing import Any

from .errors import InputError, check_choice
from .io.versioned import damaged, read_versioned
from .policies import POLICIES, with_knobs
from .presets import Scenario
from .scenario import make_scenario
from .sim.interface import Policy

CHECKPOINT_VERSION = 1
_TUNED = Path(__file__).parent / "policies" / "tuned"


def make_policy(name: str, scenario: Scenario | str | None = None, /, **knobs: Any) -> Policy:
    """A built-in policy, such as `make_policy("srtf", placer="pack")`.

    With a scenario it starts from the knobs that `compare` would use there, and otherwise from
    its defaults. `checkpoint=FILE` takes the knobs that `sched-jax train` found.
    """
    check_choice("policy", name, POLICIES)
    start: dict[str, Any] = {}
    if scenario is not None:
        scenario = make_scenario(scenario) if isinstance(scenario, str) else scenario
        shipped = _TUNED / f"{scenario.name}.json"
        if scenario.has_own_jobs and shipped.exists():
            start |= read_checkpoint(shipped).get(name, {})
        start |= scenario.conventions.get(name, {})
    if (checkpoint := knobs.pop("checkpoint", None)) is not None:
        stored = read_checkpoint(Path(str(checkpoint)).expanduser())
        if name not in stored:
            raise InputError(f"{checkpoint}: holds {', '.join(stored)}, but not {name}")
        start |= stored[name]
    return with_knobs(name, start | knobs)


def read_checkpoint(path: Path) -> dict[str, dict[str, Any]]:
    """The knobs, by policy."""
    knobs = read_versioned(path, "checkpoint", CHECKPOINT_VERSION, "knobs")["knobs"]
    if not all(isinstance(values, dict) for values in knobs.values()):
        raise damaged(path, "checkpoint")
    return dict(knobs)
