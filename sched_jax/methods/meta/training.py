"""Trains or adapts a learned placer on a scenario, and writes its checkpoint."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ...backend import hosts
from ...backend.digests import file_digest
from ...errors import InputError
from ...learn.checkpoints import CHECKPOINT_FILE, part_of, read_network_file
from ...learn.resuming import inherited_keys
from ...learn.run import Curve, Run, TrainArgs, training_and_validation
from ...policies.base import Heuristic
from ...policies.weights import Params
from ...report.curves import write_curve
from ...scenario.presets import Scenario
from ...scenario.provenance import versions
from ...scenario.simulator import build
from .belief_placer import Believing
from .checkpoints import (
    allocator_of,
    make_learned,
    read_placer,
    shipped_file,
    write_believing,
    write_placer,
)
from .clusters import Imagined
from .inference import adapt_belief, meta_train, placer_of
from .loop import ClosedLoop, Findings, Loop
from .placers import Greedy, initial_params, no_correction
from .policy import Meta
from .recipe import MAX_SAMPLES, Recipe
from .samples import Samples, fit_linear


def read_start(path: Path, name: str) -> tuple[Params, dict[str, Any]]:
    """Reads the network that adaptation starts from, and the record of its training."""
    header, arrays = read_network_file(path, name)
    part = "params" if header.get("model") == "belief" else "start"
    start: Params = part_of(arrays, part, initial_params(jax.random.key(0)), path)
    return start, header.get("training", {})


def recipe_for_adapting(path: Path, name: str, keys: Mapping[str, Any]) -> Recipe:
    """Makes a recipe from `keys`, with a checkpoint's own step sizes as the defaults."""
    trained = read_start(path, name)[1].get("config", {}).get("train", {})
    kept = {key: trained[key] for key in ("step_rate", "spread") if key in trained}
    return Recipe.of(name, {**kept, **keys})


def adapted(loop: Loop, start: Params) -> tuple[Params, Findings]:
    *_, last = loop.adapt(start)
    return last


def adapted_policy(scenario: Scenario, path: Path, keys: Mapping[str, Any], seed: int) -> Heuristic:
    """Adapts a checkpoint of `meta`, of either kind, and gives the policy."""
    policy, recipe = (
        make_learned("meta", scenario, path, {}),
        recipe_for_adapting(path, "meta", keys),
    )
    if isinstance(policy, Meta) and isinstance(policy.placer, Believing):
        return adapt_belief(scenario, policy, recipe, seed)[0]
    loop = Loop.of(scenario, allocator_of("meta", scenario, {}), recipe, seed)
    return policy.replace(placer=loop.placer(*adapted(loop, read_start(path, "meta")[0])))


def train_placer(args: TrainArgs) -> None:
    """Trains a placer into a folder, or goes on with the run there, or adapts a checkpoint."""
    name, scenario, path, log = args.name, args.scenario, args.checkpoint, args.log
    allocator, keys = allocator_of(name, scenario, args.knobs), args.keys
    if name != "least_interference" and (path is not None or keys.get("adapt")):
        Recipe.of(name, keys)  # a bad key is named before a bad file
        path = path or shipped_file(name)
        recipe = recipe_for_adapting(path, name, keys)
    else:
        recipe = Recipe.of(name, _with_default_method(args))
    loop = Loop.of(scenario, allocator, recipe, args.seed)
    start_digest = args.checkpoint and file_digest(args.checkpoint)
    config = args.config(
        {name: allocator}, {"train": dataclasses.asdict(recipe), "start": start_digest}
    )
    if args.is_finished(config):
        return
    resume = args.must_resume(config)
    about = {"config": config, "versions": versions()}
    checkpoint = args.folder / CHECKPOINT_FILE

    if name == "least_interference":
        samples, types = _samples_for_linear(loop, path)
        write_placer(checkpoint, name, Greedy(fit_linear(samples, types)), about, samples=samples)
        log(f"Fitted to {samples.count:,} real samples")
        return
    if path is None and recipe.method == "inference":
        placer, curve = meta_train(args, recipe, config, resume=resume)
        write_believing(
            checkpoint, placer, about | {"training": {"config": config, "curve": curve}}
        )
        return
    if path is not None and isinstance(start_placer := read_placer(path, name), Believing):
        log(f"Adapting to the task: {recipe.samples:,} real samples, {recipe.steps} steps")
        policy = make_learned(name, scenario, path, args.knobs)
        assert isinstance(policy, Meta)
        policy, samples = adapt_belief(scenario, policy, recipe, args.seed)
        about["training"] = read_start(path, name)[1]
        samples = samples.with_one_spare_row(start_placer.prior.types)
        write_believing(checkpoint, placer_of(policy), about, samples=samples)
        return
    if path is None:
        tasks = loop.own_task if name == "harmony" else loop.training_tasks(scenario)
        learned, curve = _learn(loop, tasks, config, args, resume)
        start = learned["network"]
        spent = sum(found.samples.count for found in learned["findings"])
        training = {"config": config, "curve": curve, "real_samples": spent}
    else:
        start, training = read_start(path, name)
    if name == "harmony" and path is None:
        params, findings = start, learned["findings"][0]
    else:
        log(f"Adapting to the task: {recipe.samples:,} real samples, {recipe.steps} steps")
        params, findings = adapted(loop, start)
    write_placer(
        checkpoint,
        name,
        loop.placer(params, findings),
        about | {"training": training},
        start=start if name == "meta" else params,
        samples=findings.samples,
    )


def _with_default_method(args: TrainArgs) -> Mapping[str, Any]:
    """Where no jobs interfere there is nothing to infer, so only Reptile's placer can learn.

    A run that another release began keeps its method.
    """
    if args.name != "meta" or "inner_steps" in args.keys or build(args.scenario)[0].excess is None:
        return args.keys
    earlier = {} if args.overwrite else hosts.by_first(lambda: inherited_keys(args.folder))
    return {"method": earlier.get("method", "inference"), **args.keys}


def _samples_for_linear(loop: Loop, path: Path | None) -> tuple[Samples, tuple[str, ...]]:
    """Reads a checkpoint's samples, or else takes new ones as an untrained `meta` would."""
    names = ("meta", "harmony", "least_interference")
    header, arrays = read_network_file(path, *names) if path else ({}, {})
    if path is None or (header.get("model") == "belief" and "samples/taken" not in arrays):
        findings = loop.nothing_found(jax.random.key(loop.seed))
        findings = loop.explore(
            no_correction(), findings, loop.own_task.demands[0], loop.recipe.samples
        )
        return findings.samples, loop.types
    count, types = len(arrays.get("samples/taken", ())), tuple(header.get("types", ()))
    if not 0 < count <= MAX_SAMPLES:
        raise InputError(f"{path}: holds no samples")
    return part_of(arrays, "samples", Samples.empty(count, types), path), types


def _learn(
    loop: Loop, tasks: Imagined, config: dict[str, Any], args: TrainArgs, resume: bool
) -> tuple[Params, Curve]:
    recipe, folder, seed, log = loop.recipe, args.folder, args.seed, args.log
    trainer = ClosedLoop(loop, tasks, recipe.trainer(tasks))
    iterations = -(-recipe.episodes // trainer.episodes)
    validation_seed = training_and_validation(seed)[1]
    latest: list[Params] = []

    def validate(params: Params) -> dict[str, float]:
        """Compares with the greedy rule in the learned models, which costs no real samples."""
        trainer.believe(params["findings"])
        shape = (tasks.count, -(-config["replicas"] // tasks.count), 2)
        both = jax.tree.map(
            lambda *two: np.broadcast_to(np.stack(two), (*shape, *two[0].shape)),
            params["network"],
            no_correction(),
        )
        unseen = dataclasses.replace(tasks, seed=validation_seed)
        losses = np.asarray(unseen.losses(both, np.arange(tasks.count), jax.random.key(0)))
        spent = sum(found.samples.count for found in params["findings"])
        return {"loss": round(float(np.diff(-losses).mean()), 5), "real_samples": spent}

    def publish(params: Params, curve: Curve) -> None:
        latest[:] = [params]
        write_curve(curve, folder, "the greedy rule's")
        row = curve[-1]
        log(
            f"{row['episodes']:,} of {iterations * trainer.episodes:,} episodes, "
            f"{row['real_samples']:,} real samples, {row['seconds']:,.0f} s: "
            f"mean JCT {np.expm1(row['loss']):+.1%} against the greedy rule, in the model"
        )

    if resume:
        log(f"Going on with the run in {folder}")
    network_key, findings_key = jax.random.split(jax.random.fold_in(jax.random.key(loop.seed), 0))
    blank = trainer.blank(initial_params(network_key), findings_key)
    run = Run(
        trainer, iterations, recipe.validations, seed, config, folder, validate, publish, True
    )
    curve = run.train(blank, lambda _: blank, resume=resume, callback=args.callback)
    return trainer.measured(latest[0], 1), curve
