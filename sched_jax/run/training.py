"""Trains a learned policy, or adapts the meta-learned placer, in one call."""

import os
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from ..errors import InputError, check_choice, check_flag
from ..learn.checkpoints import CHECKPOINT_FILE
from ..learn.run import TrainArgs
from ..methods.meta.checkpoints import allocator_of, shipped_file
from ..methods.meta.loop import Loop
from ..methods.meta.training import adapted, read_start, recipe_for_adapting
from ..registry import POLICIES, as_path, make_policy, names_where
from ..runtime import hosts
from ..runtime.compiler import reusing_traces
from ..scenario.building import make_scenario
from ..scenario.presets import Scenario
from ..sim.interface import Policy


def train(
    name: str,
    scenario: Scenario | str,
    out: str | os.PathLike[str],
    *,
    knobs: Mapping[str, Any] | None = None,
    recipe: Mapping[str, Any] | None = None,
    replicas: int = 128,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = False,
) -> Policy:
    """Trains `dars` or a learned placer, writes its files to `out`, and gives the policy.

    The same call with the same `out` resumes a run that was interrupted.

    Args:
        name: `dars`, `meta`, `harmony` or `least_interference`.
        scenario: A preset's name, or a `Scenario` from `make_scenario`.
        out: The folder for the checkpoint, the resume file and the learning curve.
        knobs: The command line's `policy.` keys. With `checkpoint`, training starts from that file.
        recipe: The command line's `train.` keys, such as `episodes` and `method`.
        replicas: The number of episodes in each validation.
        seed: Sets the initial network and the episodes, which differ from those of `compare`.
        overwrite: Whether to replace another run in `out`.
        progress: Whether to print a line on standard error after each validation.

    Returns:
        The policy with the trained network.
    """
    check_choice("learned policy", name, names_where(lambda record: record.trainer))
    if not isinstance(recipe, Mapping | None):
        raise InputError(f"train takes keys, such as train.KEY=VALUE, not {recipe!r}")
    scenario = make_scenario(scenario) if isinstance(scenario, str) else scenario
    folder, knobs, keys = Path(out).expanduser(), dict(knobs or {}), recipe or {}
    start = as_path(knobs.pop("checkpoint", None))
    overwrite, say = check_flag("overwrite", overwrite), log if progress else lambda line: None
    args = TrainArgs(name, scenario, start, knobs, keys, folder, seed, replicas, overwrite, say)
    trainer = pkgutil.resolve_name(f"sched_jax.methods.{POLICIES[name].trainer}")
    with jax.enable_x64(False), reusing_traces():
        trainer(args)
    trained = knobs | {"checkpoint": folder / CHECKPOINT_FILE}
    return hosts.by_first(lambda: make_policy(name, scenario, **trained))


def log(line: str) -> None:
    if hosts.is_first():
        print(line, file=sys.stderr)


def adapt(
    scenario: Scenario | str,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    samples: int = 128,
    steps: int = 5,
    seed: int = 0,
) -> Policy:
    """Adapts the meta-learned placer to a scenario, from a few measurements of jobs' speeds.

    Args:
        scenario: A preset's name, or a `Scenario` from `make_scenario`.
        checkpoint: A checkpoint of `meta` to start from, in place of the shipped network.
        samples: The number of speeds to measure in the scenario.
        steps: The number of gradient steps to take in the model that is fitted to those speeds.
        seed: Sets the episodes and the measurements' noise.

    Returns:
        The policy `meta` with the adapted network.
    """
    scenario = make_scenario(scenario) if isinstance(scenario, str) else scenario
    path = as_path(checkpoint) or shipped_file("meta", scenario)
    with jax.enable_x64(False), reusing_traces():
        start, _ = read_start(path, "meta")
        recipe = recipe_for_adapting(path, "meta", {"samples": samples, "steps": steps})
        loop = Loop.of(scenario, allocator_of("meta", scenario, {}), recipe, seed)
        return loop.allocator.replace(placer=loop.placer(*adapted(loop, start)))
