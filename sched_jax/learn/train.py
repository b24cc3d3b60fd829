"""Trains any policy that has `params` into a folder."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from ..backend import native
from ..backend.devices import is_vectorised
from ..backend.digests import value_digest
from ..errors import InputError
from ..io.tensors import MAX_BYTES
from ..scenario.matching import build_for
from ..scenario.presets import Scenario
from ..sim.interface import Observation, Policy
from .actor import Actor
from .checkpoints import write_network_file
from .driver import Driver
from .episodes import Episodes, training_sim
from .goals import Goals
from .optimiser import TrainState
from .recipe import Recipe
from .run import Run, TrainArgs, training_and_validation
from .trainer import Trainer

MAX_RECORDED_GB = 4
# A resume file holds the parameters, their best values and Adam's moments, also of two critics.
MAX_PARAMS = MAX_BYTES // 4 // 16


def trainer_for(
    policy: Policy,
    scenario: Scenario,
    recipe: Recipe,
    goals: Goals,
    teacher: Policy,
    seed: int,
    batching: str = "auto",
) -> Trainer:
    """Checks that a method can train a policy in a scenario, and makes the trainer."""
    name, leaves = type(policy).__name__, jax.tree.leaves(getattr(policy, "params", None))
    if "params" not in {field.name for field in dataclasses.fields(policy)} or not leaves:
        raise InputError(f"{name} has nothing to train: it needs a field params that holds arrays")
    if not all(jnp.issubdtype(jnp.result_type(leaf), jnp.floating) for leaf in leaves):
        raise InputError(f"{name}.params must hold only floating-point arrays")
    if (size := sum(map(np.size, leaves))) > MAX_PARAMS:
        raise InputError(f"{name} has {size:,} parameters, past the limit of {MAX_PARAMS:,}")
    if recipe.method != "evolve" and not isinstance(policy, Actor):
        raise InputError(
            f"train.method={recipe.method} needs a subclass of sj.Actor, which {name} is not; "
            "train.method=evolve trains any policy"
        )
    world, workload = build_for(scenario, {name: policy, "train.teacher": teacher})
    sim = training_sim(world, workload.source, recipe.window)
    sim = sim.replace(takes_turns=not is_vectorised(batching))
    cloned = recipe.method == "clone"
    trainer = Trainer(sim, policy, recipe, goals, seed, teacher if cloned else None)
    if recipe.method != "evolve":
        _check_size(trainer)
    return trainer


def _check_size(trainer: Trainer) -> None:
    def record() -> Any:
        key = jax.random.key(0)
        plan = jax.tree.map(lambda x: x[0], trainer.plan(TrainState.of(trainer.policy.params), key))
        return trainer.sim.init(plan.policy, key).state.memory[2]

    with jax.enable_x64(False):
        rows = jax.tree.leaves(jax.eval_shape(record))
    recipe, jobs = trainer.recipe, trainer.sim.source.num_jobs
    row_bytes = sum(row.size // len(row) * row.dtype.itemsize for row in rows)
    if (gigabytes := row_bytes * recipe.choices * jobs * recipe.batch / 1e9) > MAX_RECORDED_GB:
        raise InputError(
            f"an iteration would take {gigabytes:,.1f} GB to record, past the limit of "
            f"{MAX_RECORDED_GB}; lower train.batch, train.choices, or the jobs or the nodes"
        )


def train_policy(
    args: TrainArgs,
    policy: Policy,
    recipe: Recipe,
    goals: Goals,
    teacher: Policy,
    header: Mapping[str, Any],
    drawn: Any = None,
) -> None:
    """Trains a policy into `args.folder`, or goes on with the run there.

    `header` goes into the checkpoint. It must have `knobs`, and `own_parts` if a user wrote any.
    Training starts from the parameters `drawn` for its seed, or else from the policy's own.
    """
    seed = training_and_validation(args.seed)[0]
    trainer = trainer_for(policy, args.scenario, recipe, goals, teacher, seed)
    own: dict[str, Any] = {"train": recipe.settings() | dataclasses.asdict(goals)}
    if header.get("own_parts"):
        own["policy_code"] = _digest_of_decisions(trainer)
    if drawn is not None:
        own["initial_weights"] = value_digest(drawn)

    def write(path: Path, params: Any, about: Mapping[str, Any]) -> None:
        write_network_file(path, args.name, {**header, **about}, {"params": params})

    if run := Run.begin(args, {args.name: policy, "teacher": teacher}, own):
        params = trainer.policy.params if drawn is None else drawn
        run.train(Driver(trainer, Episodes(trainer.sim)), params, teacher, write)


def _digest_of_decisions(trainer: Trainer) -> str:
    """Hashes what a policy computes, so that a run is not resumed after an edit to any of it."""

    def decide(policy: Policy, seen: Observation, key: PRNGKeyArray) -> Any:
        memory = policy.init(seen)
        explored = policy.act(memory, seen, key) if isinstance(policy, Actor) else None
        return policy.decide(memory, seen, key), explored

    sim, policy, key = trainer.sim, trainer.policy, jax.random.key(0)
    seen = jax.eval_shape(lambda: sim.observe(sim.init(policy, key)))
    text = native.lower(decide, (policy, seen, key)).text
    return hashlib.sha256(text.encode()).hexdigest()[:16]
