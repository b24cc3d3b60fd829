"""Trains any policy that has `params` into a folder."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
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
from ..scenario.matching import build_for, checked_vary, for_varying
from ..scenario.presets import Scenario
from ..sim.interface import Observation, Policy
from ..sim.stacking import form_of
from .actor import Actor
from .checkpoints import write_network_file
from .driver import Course, Driver
from .episodes import Episodes, Variant, shortened, training_sim
from .goals import Goals
from .optimiser import TrainState
from .recipe import Recipe
from .run import Run, TrainArgs, training_and_validation
from .trainer import Trainer

# Gives the recipe for a scenario and the `train.` keys.
RecipeFn = Callable[[Scenario, Mapping[str, Any]], Recipe]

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
    vary: object = None,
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
    world, workload = build_for(
        for_varying(scenario, vary), {name: policy, "train.teacher": teacher}
    )
    ranges = checked_vary(vary, world, workload, {})
    sim = training_sim(world, shortened(workload.source, recipe.episode_jobs), recipe.window)
    sim = sim.replace(takes_turns=not is_vectorised(batching))
    cloned = recipe.method == "clone"
    return Trainer(sim, policy, recipe, goals, seed, teacher if cloned else None, ranges)


def check_size(trainer: Trainer) -> None:
    if trainer.recipe.method == "evolve":
        return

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


def _courses(args: TrainArgs, policy: Policy, recipe_for: RecipeFn, goals: Goals) -> list[Course]:
    """Makes a course of the scenarios that have the same shapes, keys and teacher."""
    seed = training_and_validation(args.seed)[0]
    courses: list[Course] = []
    method = recipe_for(args.scenario, args.keys).method
    alike: dict[Any, list[tuple[Scenario, Trainer, Policy]]] = {}
    for scenario, keys in args.settings:
        recipe = recipe_for(scenario, {**args.keys, **keys, "method": method})
        if keys.get("method", method) != method:
            if keys["method"] != "clone" or method == "evolve" or not alike:
                raise InputError(
                    "a scenario's own train.method must be clone, beside a method with a critic, "
                    "and it cannot be the first scenario"
                )
            recipe = dataclasses.replace(recipe, method="clone")
        teacher = args.find_policy(scenario, recipe.teacher)
        trainer = trainer_for(policy, scenario, recipe, goals, teacher, seed, vary=args.vary)
        kind = (form_of(trainer.sim), recipe, value_digest(teacher))
        alike.setdefault(kind, []).append((scenario, trainer, teacher))
    for number, members in enumerate(alike.values()):
        scenario, trainer, teacher = members[0]
        check_size(trainer)
        variants = [Variant(member[1].sim, {}) for member in members] if members[1:] else []
        name = scenario.name if scenario.trace is None else Path(scenario.trace.path).stem
        if name in (course.name for course in courses):
            name = f"{name}_{number}"
        trainer = dataclasses.replace(trainer, number=number)
        episodes = Episodes(trainer.sim, variants=variants)
        courses.append(Course(trainer, episodes, teacher, name, len(members)))
    return courses


def train_policy(
    args: TrainArgs,
    policy: Policy,
    recipe_for: RecipeFn,
    goals: Goals,
    header: Mapping[str, Any],
    drawn: Any = None,
) -> None:
    """Trains a policy into `args.folder`, or goes on with the run there.

    `header` goes into the checkpoint. It must have `knobs`, and `own_parts` if a user wrote any.
    Training starts from the parameters `drawn` for its seed, or else from the policy's own.
    """
    driver = Driver(_courses(args, policy, recipe_for, goals))
    trainer, teacher = driver.trainer, driver.courses[0].teacher
    own: dict[str, Any] = {"train": trainer.recipe.settings() | dataclasses.asdict(goals)}
    if trainer.vary:
        own["vary"] = trainer.vary
    if header.get("own_parts"):
        own["policy_code"] = _digest_of_decisions(trainer)
    if drawn is not None:
        own["initial_weights"] = value_digest(drawn)

    def write(path: Path, params: Any, about: Mapping[str, Any]) -> None:
        write_network_file(path, args.name, {**header, **about}, {"params": params})

    if run := Run.begin(args, {args.name: policy, "teacher": teacher}, own):
        params = trainer.policy.params if drawn is None else drawn
        run.train(driver, params, write)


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
