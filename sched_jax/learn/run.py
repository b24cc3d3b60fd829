"""Runs a trainer, with validation, checkpoints, and resuming after a kill."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..backend import hosts
from ..errors import TrainingError, check_count
from ..io.tensors import Arrays, named_arrays, shaped_like, write_tensors
from ..policies.weights import Params
from ..report.progress import log
from ..scenario.presets import Scenario
from ..scenario.provenance import describe, versions
from ..sim.interface import Policy
from . import resuming
from .resuming import RESUME_FILE, RESUME_VERSION, is_from_other_code, read_resume
from .task import Trainer, TrainState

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

    def is_finished(self, config: dict[str, Any]) -> bool:
        """Says whether the folder holds this run's last checkpoint, so that nothing is to do."""
        return self._ask(resuming.is_finished, config)

    def must_resume(self, config: dict[str, Any]) -> bool:
        """Says whether the folder holds this run's state. Refuses one that holds another run."""
        return self._ask(resuming.must_resume, config)

    def _ask(self, question: Callable[..., bool], config: dict[str, Any]) -> bool:
        hosts.check_same(config | {"trace": None})
        given = [f"train.{key}" for key in self.keys]
        knobs = [*self.knobs, *["params"] * (self.checkpoint is not None)]
        given += [f"policies.{self.name}.{knob}" for knob in knobs]
        return hosts.by_first(lambda: not self.overwrite and question(self.folder, config, given))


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
    log: Callable[[str], None] = lambda line: None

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
        if resume:
            state, best, progress = self._resumed(like, start_key)
            self.publish(best, progress["curve"])
        else:
            best = first(first_key)
            state = self.trainer.start(best, start_key)
            progress = {"iterations": -1, "curve": [], "seconds": 0.0, "best_row": None}
        curve: Curve = progress["curve"]
        began -= progress["seconds"]
        due = set(np.linspace(0, self.iterations, self.validations + 1).round().astype(int))

        for iteration in range(progress["iterations"] + 1, self.iterations + 1):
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
                if self.keep_last or not curve or row["loss"] < progress["best_row"]["loss"]:
                    best, progress["best_row"] = state.params, row
                curve.append(row | {"seconds": round(time.perf_counter() - began, 1)})
            if iteration in due or time.perf_counter() > saved + _SECONDS_BETWEEN_SAVES:
                saved = time.perf_counter()
                self._save(
                    state, best, **progress | {"iterations": iteration, "seconds": saved - began}
                )
            if iteration in due:
                self.publish(best, curve)
                callback(dict(curve[-1]))
        if not self.keep_last:
            self._describe_best(progress["best_row"])
        return curve

    def _resumed(
        self, like: Params, key: PRNGKeyArray
    ) -> tuple[TrainState, Params, dict[str, Any]]:
        """Reads the state, the best parameters and the progress from the resume file."""
        header, arrays = hosts.by_first(lambda: read_resume(self.folder))
        fresh, path = (self.trainer.start(like, key), like), self.folder / RESUME_FILE
        progress = header["progress"]
        if not hosts.firsts(is_from_other_code(header)):
            return *shaped_like(fresh, arrays, path), progress
        state, best = shaped_like(fresh, _with_weights_of(arrays, named_arrays(fresh)), path)
        log(
            f"The run in {self.folder} was begun by another version of sched_jax. It goes on from "
            f"its weights after {progress['iterations'] * self.trainer.episodes:,} episodes, "
            "under this version's defaults"
        )
        # The other code's losses cannot be compared with those to come.
        at_best = min(progress["curve"], key=lambda row: row["loss"])
        row = None if self.keep_last else {"episodes": at_best["episodes"], **self.validate(best)}
        return state, best, progress | {"best_row": row, "is_inherited": True}

    def _describe_best(self, row: Mapping[str, float]) -> None:
        self.log(f"The best network is that at {row['episodes']:,} episodes")
        if row.get("finished", 1) < 1:
            self.log(
                f"It finished {row['finished']:.0%} of the validation's episodes. In the others it "
                "stalled, or more jobs were present than train.window holds"
            )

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


def _with_weights_of(stored: Arrays, fresh: Arrays) -> Arrays:
    """Takes the stored weights, and of the optimiser and the critics whatever still fits."""

    def is_kept(name: str) -> bool:
        is_weight = name.startswith(("0/params", "1"))
        return is_weight or (name in stored and stored[name].shape == fresh[name].shape)

    chosen = {name: stored.get(name) if is_kept(name) else fresh[name] for name in fresh}
    return {name: array for name, array in chosen.items() if array is not None}


def progress_line(row: Mapping[str, float], total: int, teacher: str) -> str:
    metrics = sorted(row.keys() - {"episodes", "seconds", "loss", "finished"})
    changes = [f"{key} {row[key]:+.1%}" for key in metrics]
    if row.get("finished", 1) < 1:
        changes.append(f"{1 - row['finished']:.0%} of the episodes unfinished")
    return (
        f"{row['episodes']:,} of {total:,} episodes, {row['seconds']:,.0f} s: "
        f"loss {row['loss']:+.4f}; against {teacher}, {', '.join(changes)}"
    )


def checked_seed(seed: object) -> int:
    return check_count("seed", seed, 0, 2**30 - 1)


def training_and_validation(seed: object) -> tuple[int, int]:
    """Gives the seeds of training and of validation, both far above those of reports."""
    seed = checked_seed(seed)
    return 2**31 + seed, 2**31 + 2**30 + seed
