"""Runs a trainer, with validation, checkpoints, and resuming after a kill."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from ..backend import hosts
from ..errors import TrainingError, check_count
from ..io.tensors import Arrays, named_arrays, shaped_like, write_tensors
from ..policies.weights import Params
from ..report.curves import write_curve
from ..report.progress import log
from ..scenario.presets import Scenario
from ..scenario.provenance import describe, versions
from ..sim.interface import Policy
from . import resume
from .checkpoints import CHECKPOINT_FILE
from .driver import Driver
from .optimiser import TrainState
from .resume import RESUME_FILE, RESUME_VERSION, is_from_other_code, read_resume
from .validation import validator

_MAX_VALIDATION_REPLICAS = 16_384
_SECONDS_BETWEEN_SAVES = 30

Curve = list[dict[str, float]]  # a row for each validation, with its `loss`
Callback = Callable[[dict[str, float]], object]
# Writes a checkpoint to a path, with these parameters and these entries in its header.
WriteFn = Callable[[Path, Params, Mapping[str, Any]], None]


class Setting(NamedTuple):
    """A scenario to train in, with the `train.` keys that hold for it alone."""

    scenario: Scenario
    keys: Mapping[str, Any]


@dataclass(frozen=True)
class TrainArgs:
    """The arguments of `train`, as each method's training function gets them."""

    name: str
    settings: Sequence[Setting]
    checkpoint: Path | None  # to start from
    knobs: Mapping[str, Any]
    keys: Mapping[str, Any]  # those under `train.`
    folder: Path
    seed: int
    replicas: int
    overwrite: bool
    log: Callable[[str], None]
    callback: Callback  # gets each new row of the curve
    find_policy: Callable[[Scenario, str], Policy]  # gives a built-in one, as tuned there
    vary: Mapping[str, Any] = field(default_factory=dict)

    @property
    def scenario(self) -> Scenario:
        return self.settings[0].scenario


@dataclass(frozen=True)
class Run:
    """A run in its folder: a driver's iterations, with validations and saves between them.

    An iteration's randomness depends only on the seed and its number, so a run that is resumed
    gives the same result as an unbroken one.
    """

    args: TrainArgs
    config: dict[str, Any]  # only a run with the same one may go on from this one's file
    resumes: bool

    @staticmethod
    def begin(
        args: TrainArgs, policies: Mapping[str, Policy], own: Mapping[str, Any]
    ) -> "Run | None":
        """Gives None if the folder holds this run's last checkpoint, and refuses another run's.

        The run is described as a comparison is, with the method's `own` entries.
        """
        replicas = check_count("replicas", args.replicas, 1, _MAX_VALIDATION_REPLICAS)
        options = {"replicas": replicas, "seed": args.seed, "trim": 0.0, "job_replicas": None}
        config = {**describe(args.scenario, policies, {}, **options), **own}
        if args.settings[1:] or args.settings[0].keys:
            config["mixture"] = [
                describe(scenario, {}, {}, train=keys) | {"trace": None}
                for scenario, keys in args.settings
            ]
        config = json.loads(json.dumps(config))
        hosts.check_same(config | {"trace": None})
        knobs = [*args.knobs, *["params"] * (args.checkpoint is not None)]
        given = [f"train.{key}" for key in args.keys]
        given += [f"policies.{args.name}.{knob}" for knob in knobs]

        def ask(question: Callable[..., bool]) -> bool:
            return hosts.by_first(
                lambda: not args.overwrite and question(args.folder, config, given)
            )

        return None if ask(resume.is_finished) else Run(args, config, ask(resume.must_resume))

    @property
    def checkpoint(self) -> Path:
        return self.args.folder / CHECKPOINT_FILE

    @property
    def about(self) -> dict[str, Any]:
        """The entries of a file's header that say how it was made."""
        return {"config": self.config, "versions": versions()}

    def train(self, driver: Driver, params: Params, write: WriteFn) -> None:
        """Trains from `params`, and writes the best of them by validation as it goes."""
        args, recipe, batch = self.args, driver.trainer.recipe, driver.batch
        teacher = ", ".join(dict.fromkeys(own.trainer.recipe.teacher for own in driver.courses))
        going_on = f"Going on with the run in {args.folder}"
        args.log(going_on if self.resumes else f"Running {teacher} to compare")
        validation_seed = training_and_validation(args.seed)[1]
        validate = validator(driver, args.replicas, validation_seed)
        start_key, key = jax.random.split(jax.random.key(args.seed))
        state, began = driver.init(params, start_key), time.perf_counter()
        best, saved, iterations = state.params, began, -(-recipe.episodes // batch)
        progress: dict[str, Any] = {"iterations": -1, "curve": [], "seconds": 0.0, "best_row": None}

        def publish() -> None:
            write(self.checkpoint, best, self.about | {"curve": progress["curve"]})
            write_curve(progress["curve"], args.folder, f"{teacher}'s")
            args.log(_line(progress["curve"][-1], iterations * batch, teacher))

        if self.resumes:
            state, best, progress = self._resumed(state, batch, validate)
            publish()
        curve: Curve = progress["curve"]
        told, began = began, began - progress["seconds"]
        due = set(np.linspace(0, iterations, recipe.validations + 1).round().astype(int))

        for iteration in range(progress["iterations"] + 1, iterations + 1):
            if iteration > 0:
                done = (iteration - 1) / iterations
                state = driver.iterate(state, jax.random.fold_in(key, iteration), done)
            # Hosts of different makes round differently, and must not drift apart.
            state = hosts.firsts(state)
            self._check_finite(state, iteration)
            if iteration in due:
                row = {"episodes": iteration * batch, **validate(state.params)}
                self._check_finite(row["loss"], iteration)
                if not curve or row["loss"] < progress["best_row"]["loss"]:
                    best, progress["best_row"] = state.params, row
                curve.append(row | {"seconds": round(time.perf_counter() - began, 1)})
            if iteration in due or time.perf_counter() > saved + _SECONDS_BETWEEN_SAVES:
                saved = time.perf_counter()
                self._save(
                    state, best, progress | {"iterations": iteration, "seconds": saved - began}
                )
            if iteration in due:
                publish()
                args.callback(dict(curve[-1]))
            elif saved > told + _SECONDS_BETWEEN_SAVES:
                done_so_far = f"{iteration * batch:,} of {iterations * batch:,} episodes"
                args.log(f"{done_so_far}, {saved - began:,.0f} s")
            told = saved
        self._describe_best(progress["best_row"])

    def _resumed(
        self, fresh: TrainState, batch: int, validate: Callable[[Params], dict[str, float]]
    ) -> tuple[TrainState, Params, dict[str, Any]]:
        """Reads the state, the best parameters and the progress from the resume file."""
        folder, like = self.args.folder, (fresh, fresh.params)
        header, arrays = hosts.by_first(lambda: read_resume(folder))
        progress, path = header["progress"], folder / RESUME_FILE
        if not hosts.firsts(is_from_other_code(header)):
            return *shaped_like(like, arrays, path), progress
        state, best = shaped_like(like, _with_weights_of(arrays, named_arrays(like)), path)
        log(
            f"The run in {folder} was begun by another version of sched_jax. It goes on from "
            f"its weights after {progress['iterations'] * batch:,} episodes, "
            "under this version's defaults"
        )
        # The other code's losses cannot be compared with those to come.
        at_best = min(progress["curve"], key=lambda row: row["loss"])
        row = {"episodes": at_best["episodes"], **validate(best)}
        return state, best, progress | {"best_row": row}

    def _describe_best(self, row: Mapping[str, float]) -> None:
        self.args.log(f"The best network is that at {row['episodes']:,} episodes")
        if row.get("finished", 1) < 1:
            self.args.log(
                f"It finished {row['finished']:.0%} of the validation's episodes. In the others it "
                "stalled, or more jobs were present than train.window holds"
            )

    def _save(self, state: TrainState, best: Params, progress: Mapping[str, Any]) -> None:
        header = {"format_version": RESUME_VERSION, **self.about, "progress": progress}
        write_tensors(self.args.folder / RESUME_FILE, "resume", header, (state, best))

    def _check_finite(self, tree: Any, iteration: int) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
            folder = self.args.folder
            kept = f"the last good checkpoint is in {folder}" if iteration else "none was saved"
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


def _line(row: Mapping[str, float], total: int, teacher: str) -> str:
    metrics = sorted(row.keys() & {"mean_jct", "utility", "cross_rack_bytes"})
    metrics += [key for key in row if key.startswith("mean_jct/")]
    changes = [f"against {teacher}", *(f"{key} {row[key]:+.1%}" for key in metrics)]
    if row.get("finished", 1) < 1:
        changes.append(f"{1 - row['finished']:.0%} of the episodes unfinished")
    return (
        f"{row['episodes']:,} of {total:,} episodes, {row['seconds']:,.0f} s: "
        f"loss {row['loss']:+.4f}; {', '.join(changes)}"
    )


def checked_seed(seed: object) -> int:
    return check_count("seed", seed, 0, 2**30 - 1)


def training_and_validation(seed: object) -> tuple[int, int]:
    """Gives the seeds of training and of validation, both far above those of reports."""
    seed = checked_seed(seed)
    return 2**31 + seed, 2**31 + 2**30 + seed
