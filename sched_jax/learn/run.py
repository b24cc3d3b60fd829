"""Runs a trainer, with validation, checkpoints, and resuming after a kill."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..errors import InputError, TrainingError, check_count
from ..io.folders import check_new, check_writable
from ..io.tensors import read_tensors, shaped_like, write_tensors
from ..io.versioned import DamagedError
from ..nets.weights import Params
from ..runtime import hosts
from ..scenario.presets import Scenario, differing_setting
from ..scenario.provenance import describe, versions
from ..sim.interface import Policy
from .checkpoints import CHECKPOINT_FILE, WEIGHTS_VERSION
from .task import Trainer, TrainState

RESUME_VERSION = 1
RESUME_FILE = "resume.safetensors"
_MAX_VALIDATION_REPLICAS = 16_384
_SECONDS_BETWEEN_SAVES = 30

Curve = list[dict[str, float]]  # a row for each validation, with its `loss`
Callback = Callable[[dict[str, float]], object]


@dataclass(frozen=True)
class TrainArgs:
    """The arguments of `train`, as each method's training function gets them."""

    name: str
    scenario: Scenario
    checkpoint: Path | None  # to start from
    knobs: Mapping[str, Any]
    keys: Mapping[str, Any]  # those under `train.`
    folder: Path
    seed: int
    replicas: int
    overwrite: bool
    log: Callable[[str], None]
    callback: Callback  # gets each new row of the curve
    find_policy: Callable[[str], Policy]  # gives a built-in one by name, as tuned for the scenario

    def config(self, policies: Mapping[str, Policy], own: Mapping[str, Any]) -> dict[str, Any]:
        """Describes the run as a comparison is described, with the method's `own` entries."""
        replicas = check_count("replicas", self.replicas, 1, _MAX_VALIDATION_REPLICAS)
        options = {"replicas": replicas, "seed": self.seed, "trim": 0.0, "job_replicas": None}
        config = {**describe(self.scenario, policies, {}, **options), **own}
        return dict(json.loads(json.dumps(config)))


@dataclass(frozen=True)
class Run:
    """A trainer's iterations, with validations and saves between them.

    An iteration's randomness depends only on the seed and its number, so a run that is resumed
    gives the same result as an unbroken one.
    """

    trainer: Trainer
    iterations: int
    validations: int
    seed: int
    config: dict[str, Any]  # only a run with the same one may go on from this one's file
    folder: Path
    validate: Callable[[Params], dict[str, float]]
    publish: Callable[[Params, Curve], None]  # gets the best parameters so far, by validation
    keep_last: bool = False  # in place of the best, where validations cannot be compared

    def train(
        self,
        like: Params,
        first: Callable[[PRNGKeyArray], Params],
        *,
        resume: bool,
        callback: Callback = lambda row: None,
    ) -> Curve:
        """Trains, and gives the curve. `first` makes the initial parameters, shaped as `like`."""
        first_key, start_key, key = jax.random.split(jax.random.key(self.seed), 3)
        began = saved = time.perf_counter()
        curve: Curve = []
        if resume:
            header, arrays = hosts.by_first(lambda: read_resume(self.folder))
            template = (self.trainer.start(like, start_key), like)
            state, best = shaped_like(template, arrays, self.folder / RESUME_FILE)
            done, curve = header["progress"]["iterations"], header["progress"]["curve"]
            began -= header["progress"]["seconds"]
            self.publish(best, curve)
        else:
            best = first(first_key)
            state, done = self.trainer.start(best, start_key), -1
        due = set(np.linspace(0, self.iterations, self.validations + 1).round().astype(int))

        for iteration in range(done + 1, self.iterations + 1):
            if iteration > 0:
                share = (iteration - 1) / self.iterations
                state = self.trainer.iterate(state, jax.random.fold_in(key, iteration), share)
            # Hosts of different makes round differently, and must not drift apart.
            state = hosts.firsts(state)
            self._check_finite(state, iteration)
            if iteration in due:
                row = {
                    "episodes": iteration * self.trainer.episodes,
                    **self.validate(state.params),
                }
                self._check_finite(row["loss"], iteration)
                if self.keep_last or all(row["loss"] < earlier["loss"] for earlier in curve):
                    best = state.params
                curve.append(row | {"seconds": round(time.perf_counter() - began, 1)})
            if iteration in due or time.perf_counter() > saved + _SECONDS_BETWEEN_SAVES:
                saved = time.perf_counter()
                self._save(state, best, iterations=iteration, curve=curve, seconds=saved - began)
            if iteration in due:
                self.publish(best, curve)
                callback(dict(curve[-1]))
        return curve

    def _save(self, state: TrainState, best: Params, **progress: Any) -> None:
        header: dict[str, Any] = {
            "format_version": RESUME_VERSION,
            "config": self.config,
            "progress": progress,
        }
        header["versions"] = versions()
        write_tensors(self.folder / RESUME_FILE, "resume", header, (state, best))

    def _check_finite(self, tree: Any, iteration: int) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
            kept = (
                f"the last good checkpoint is in {self.folder}" if iteration else "none was saved"
            )
            raise TrainingError(
                f"training reached NaN in iteration {iteration}; {kept}. Try a lower train.rate"
            )


def progress_line(row: Mapping[str, float], total: int, teacher: str) -> str:
    metrics = sorted(row.keys() - {"episodes", "seconds", "loss", "finished"})
    changes = [f"{key} {row[key]:+.1%}" for key in metrics]
    if row.get("finished", 1) < 1:
        changes.append(f"{1 - row['finished']:.0%} of the episodes unfinished")
    return (
        f"{row['episodes']:,} of {total:,} episodes, {row['seconds']:,.0f} s: "
        f"loss {row['loss']:+.4f}; against {teacher}, {', '.join(changes)}"
    )


def training_and_validation(seed: object) -> tuple[int, int]:
    """Gives the seeds of training and of validation, both far above those of reports."""
    seed = check_count("seed", seed, 0, 2**30 - 1)
    return 2**31 + seed, 2**31 + 2**30 + seed


def read_resume(folder: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    return read_tensors(folder / RESUME_FILE, "resume", RESUME_VERSION, "config", "progress")


def must_resume(folder: Path, config: dict[str, Any], *, overwrite: bool) -> bool:
    """Says whether the folder holds this run. Refuses one that holds another, or is read-only."""
    hosts.check_same(config | {"trace": None})
    return hosts.by_first(lambda: _holds_this_run(folder, config, overwrite))


def _holds_this_run(folder: Path, config: dict[str, Any], overwrite: bool) -> bool:
    check_writable(folder)
    if overwrite:
        return False
    if not (folder / RESUME_FILE).exists():
        check_new(folder / CHECKPOINT_FILE, overwrite=False)
        return False
    try:
        header = read_resume(folder)[0]
    except DamagedError:
        # The run starts again, unless that would replace the checkpoint of another.
        if (folder / CHECKPOINT_FILE).exists():
            with suppress(DamagedError):
                kept = read_tensors(folder / CHECKPOINT_FILE, "weights", WEIGHTS_VERSION, "config")
                _check_same_run(folder, kept[0], config)
        return False
    _check_same_run(folder, header, config)
    return True


def is_from_other_code(header: dict[str, Any]) -> bool:
    """Tells whether this package has changed since it wrote a file. Older files do not say."""
    now = versions()["sched_jax_digest"]
    return bool(header.get("versions", {}).get("sched_jax_digest", now) != now)


def _check_same_run(folder: Path, header: dict[str, Any], config: dict[str, Any]) -> None:
    advice = "choose another out, or set overwrite=true"
    key = differing_setting(header["config"], config)
    if key and key.endswith("_digest"):
        name = key.removesuffix("_digest")
        raise InputError(f"{folder} holds a run whose {name} file had other content; {advice}")
    if key:
        raise InputError(
            f"{folder} holds a run with other settings for {key}; repeat those to go on "
            f"with it, {advice}"
        )
    if is_from_other_code(header):
        raise InputError(f"{folder} holds a run from before sched_jax's code changed; {advice}")
