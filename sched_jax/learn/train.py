"""Trains any policy that has `params` into a folder."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from ..backend import native
from ..backend.compiler import guarded_jit
from ..backend.devices import is_vectorised
from ..backend.digests import value_digest
from ..errors import InputError, PolicyError
from ..io.tensors import MAX_BYTES
from ..report.curves import write_curve
from ..scenario.matching import build_for
from ..scenario.presets import Scenario
from ..scenario.provenance import versions
from ..sim.interface import Observation, Policy
from ..sim.state import Fault
from .actor import Actor
from .checkpoints import CHECKPOINT_FILE, write_network_file
from .episodes import Episodes, Plan, Totals, play, stacked, training_sim
from .goals import Goal, Goals, costly_bytes
from .recipe import Recipe
from .run import Curve, Run, TrainArgs, progress_line, training_and_validation
from .task import TrainState
from .trainer import Trainer, totals_of
from .unfinished import validation_losses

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


@dataclass
class Driver:
    """Runs a `Trainer` as suits the hardware: whole on one accelerator, or else in parts."""

    trainer: Trainer
    simulator: Episodes

    def __post_init__(self) -> None:
        self._plan, self._update = guarded_jit(self.trainer.plan), guarded_jit(self.trainer.update)
        self._step = guarded_jit(self.trainer.step_with_totals)

    @property
    def episodes(self) -> int:
        return self.trainer.recipe.batch

    def start(self, params: Any, key: PRNGKeyArray) -> TrainState:
        return self.trainer.init(params, key)

    def iterate(self, state: TrainState, key: PRNGKeyArray, done: float) -> TrainState:
        if self.simulator.vectorised and jax.device_count() == 1:
            state, totals = self._step(state, key, done)
        else:
            played = self.simulator.run(self.trainer.program, self._plan(state, key))
            state, totals = self._update(state, played, key, done), totals_of(played)
        _check_faults(totals)
        return state


def _check_faults(totals: Totals) -> None:
    """Stops at an infeasible decision. A policy that only stalls can learn better."""
    for fault in set(np.asarray(totals.fault).tolist()) - {Fault.NONE, Fault.STALLED}:
        raise PolicyError(
            f"a training episode ended with the fault {Fault(fault).name.lower()}; "
            "every option that is allowed must give a feasible decision"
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
    folder, log = args.folder, args.log
    training_seed, validation_seed = training_and_validation(args.seed)
    trainer = trainer_for(policy, args.scenario, recipe, goals, teacher, training_seed)
    own: dict[str, Any] = {"train": dataclasses.asdict(recipe) | dataclasses.asdict(goals)}
    if header.get("own_parts"):
        own["policy_code"] = _digest_of_decisions(trainer)
    if drawn is not None:
        own["initial_weights"] = value_digest(drawn)
    config = args.config({args.name: policy, "teacher": teacher}, own)
    if args.is_finished(config):
        return
    resume = args.must_resume(config)
    log(f"Going on with the run in {folder}" if resume else f"Running {recipe.teacher} to compare")
    simulator, iterations = Episodes(trainer.sim), -(-recipe.episodes // recipe.batch)
    plans, goal = dataclasses.replace(trainer, seed=validation_seed).draw(
        jax.random.key(validation_seed), args.replicas, 1
    )
    plans = plans.replace(load_factor=np.ones(args.replicas, np.float32))
    validate = _validator(trainer, simulator, plans, goal, teacher)

    def publish(best: Any, curve: Curve) -> None:
        about = {**header, "config": config, "versions": versions(), "curve": curve}
        write_network_file(folder / CHECKPOINT_FILE, args.name, about, {"params": best})
        write_curve(curve, folder, f"{recipe.teacher}'s")
        log(progress_line(curve[-1], iterations * recipe.batch, recipe.teacher))

    driver = Driver(trainer, simulator)
    params = jax.tree.map(jnp.asarray, trainer.policy.params if drawn is None else drawn)
    run = Run(
        driver,
        iterations,
        recipe.validations,
        args.seed,
        config,
        folder,
        validate,
        publish,
        log=log,
    )
    run.train(params, lambda _: params, resume=resume, callback=args.callback)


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


def _costs(totals: Totals) -> Float[np.ndarray, "episodes 3"]:
    sent = costly_bytes(totals.cross_rack_bytes, totals.cross_node_bytes)
    return np.stack([totals.mean_jct, -totals.utility - 1e-6, sent + 1], axis=1)


def _validator(
    trainer: Trainer, simulator: Episodes, plans: Plan, goal: Goal, teacher: Policy
) -> Callable[[Any], dict[str, float]]:
    """Makes a function that compares some parameters with the teacher, on the same episodes.

    It gives the difference in loss, and the change in each metric where that is the goal.
    """
    count, window = len(plans.replica), trainer.sim.window
    theirs = simulator.run(play, plans.replace(policy=stacked(teacher, count)))
    if theirs.finished.mean() < 0.5:
        raise InputError(
            f"most episodes have more than train.window={window} jobs present at once, "
            f"even under {trainer.recipe.teacher}; raise it, or lower the load"
        )
    for_utility, weighted = np.asarray(goal.for_utility) > 0, np.asarray(goal.bandwidth_weight) > 0
    where = {
        "mean_jct": ~for_utility & (~weighted | weighted.all()),
        "utility": for_utility,
        "cross_rack_bytes": weighted,
    }
    # Each metric counts by its change from the teacher's mean, as it does in a report.
    weights = np.asarray(goal.weights()) / np.abs(_costs(theirs)[theirs.finished].mean(axis=0))

    def validate(params: Any) -> dict[str, float]:
        policies = trainer.goals.told(stacked(trainer.policy.replace(params=params), count), goal)
        ours: Totals = simulator.run(play, plans.replace(policy=policies))
        _check_faults(ours)
        excess = (weights * (_costs(ours) - _costs(theirs))).sum(axis=1)
        row = {"loss": validation_losses(excess, ours)[theirs.finished].mean()}
        for metric, rows in where.items():
            rows = rows & ours.finished & theirs.finished
            if base := getattr(theirs, metric)[rows].sum():
                row[metric] = getattr(ours, metric)[rows].sum() / base - 1
        row["finished"] = ours.finished[theirs.finished].mean()
        return {key: round(float(value), 5) for key, value in row.items()}

    return validate
