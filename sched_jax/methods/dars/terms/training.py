"""Trains DARS on a scenario: it clones `waterfill`, and then improves on it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from ....errors import InputError
from ....learn.checkpoints import CHECKPOINT_FILE
from ....learn.episodes import Episodes, Plan, Totals, stacked, training_sim
from ....learn.evolve import Evolution
from ....learn.recipe import load_range
from ....learn.run import Curve, Run, TrainArgs, progress_line, training_and_validation
from ....learn.task import Trainer
from ....learn.unfinished import check_overflows, validation_losses
from ....policies.base import knob, static_knob
from ....policies.waterfill import Waterfill
from ....policies.weights import Params, Weights
from ....report.curves import write_curve
from ....scenario.knobs import knobs_of, with_checked
from ....scenario.matching import build_for
from ....scenario.provenance import versions
from ..checkpoints import make_dars, write_weights
from .clone import clone
from .critics import ActorCritic
from .experience import Task
from .network import initial_params
from .policy import Dars
from .ppo import Ppo
from .projection import NUM_TERMS
from .recorders import RECORDED_JOBS
from .task import Mix, Scheduling
from .view import JOB_FEATURES

MAX_RECORDED_GB = 2
_DEMONSTRATIONS = 24
_AFFINITY_EMPHASIS = 4.0  # in cloning, all of a job's affinities count as this many terms
METHODS: dict[str, Any] = {
    "evolve": Evolution,
    "actor_critic": ActorCritic,
    "ppo": Ppo,
    "sac": ActorCritic,
}
GAUSSIAN_METHODS = ("ppo", "sac")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The `train.` keys of DARS, with their defaults and ranges."""

    method: str = static_knob("evolve", choices=tuple(METHODS))
    episodes: int = knob(8192, high=10**9)
    clone_updates: int = knob(1500, high=10**7)
    rate: float = knob(Evolution.rate, high=1e9)  # each method has its own default
    spread: float = knob(Evolution.sigma, low=1e-6, high=10)  # of the noise on the parameters
    temperature: float = knob(0.01, high=1e9)
    utility_share: float = knob(0.3, high=1)
    loads: tuple[float, float] = (0.7, 1.5)
    window: int = knob(0, low=1, high=4096)  # 0: as in `make_sim`
    validations: int = knob(10, low=1, high=1000)

    @staticmethod
    def of(changes: Mapping[str, Any]) -> "Recipe":
        keys = dict(changes)
        loads, rate = load_range(keys.pop("loads", Recipe.loads)), keys.pop("rate", None)
        recipe = with_checked("train", Recipe(loads=loads), keys)
        rate = METHODS[recipe.method].rate if rate is None else rate
        return with_checked("train", recipe, {"rate": rate})

    def trainer(self, task: Task) -> Trainer:
        options = {"evolve": {"sigma": self.spread}, "sac": {"temperature": self.temperature}}
        trainer: Trainer = METHODS[self.method](task, self.rate, **options.get(self.method, {}))
        return trainer


def train_terms(args: TrainArgs) -> None:
    """Trains DARS into a folder, or goes on with the run there.

    An objective or a bandwidth weight that is given stays fixed; otherwise each episode draws one.
    """
    knobs, folder, log, seed = args.knobs, args.folder, args.log, args.seed
    training_seed, validation_seed = training_and_validation(seed)
    recipe = Recipe.of(args.keys)
    dars, rule = _policies(args, recipe)
    policies = {args.name: dars, "teacher": rule}
    world, workload = build_for(args.scenario, policies)
    _check_size(workload.source.num_jobs, world.cluster.num_nodes)
    adapts = args.checkpoint is not None
    if not adapts:
        dars = dars.replace(weights=Weights(initial_params(jax.random.key(training_seed))))
    mix = Mix(
        float(dars.objective.index) if "objective" in knobs else recipe.utility_share,
        dars.bandwidth_weight if "bandwidth_weight" in knobs else None,
        recipe.loads,
    )
    own = {
        "policies": {label: knobs_of(policy) for label, policy in policies.items()},
        "start": str(dars.weights) if adapts else None,
        "train": dataclasses.asdict(recipe) | dataclasses.asdict(mix),
    }
    config = args.config({}, own)
    if args.is_finished(config):
        return
    resume = args.must_resume(config)

    log(f"Going on with the run in {folder}" if resume else "Running the teacher, waterfill")
    episodes = Episodes(training_sim(world, workload.source, recipe.window))
    task = Scheduling(episodes, dars, rule, mix, training_seed)
    demonstrations = [task.demonstrate(_DEMONSTRATIONS)]
    trainer = recipe.trainer(task)
    iterations = -(-recipe.episodes // trainer.episodes)

    def first(key: PRNGKeyArray) -> Params:
        if adapts or not recipe.clone_updates:
            return dars.params
        nodes = world.cluster.num_nodes
        emphasis = jnp.append(jnp.ones(NUM_TERMS), jnp.full(nodes, _AFFINITY_EMPHASIS / nodes))
        return clone(
            task,
            dars.params,
            demonstrations.pop(),  # so that they are freed
            key,
            updates=recipe.clone_updates,
            diffusion=dars.sampler != "gaussian",
            emphasis=emphasis,
        )

    def publish(best: Params, curve: Curve) -> None:
        about = {"config": config, "versions": versions(), "curve": curve}
        write_weights(folder / CHECKPOINT_FILE, dars.replace(weights=Weights(best)), about)
        write_curve(curve, folder, "the teacher's")
        log(progress_line(curve[-1], iterations * trainer.episodes, "waterfill"))

    at_own_load = dataclasses.replace(mix, loads=(1, 1))
    validate = _validator(task, at_own_load.draw(dars, validation_seed, np.arange(args.replicas)))
    run = Run(
        trainer, iterations, recipe.validations, seed, config, folder, validate, publish, log=log
    )
    run.train(dars.params, first, resume=resume, callback=args.callback)


def _policies(args: TrainArgs, recipe: Recipe) -> tuple[Dars, Waterfill]:
    """Makes the network to start from, and its teacher."""
    is_gaussian = recipe.method in GAUSSIAN_METHODS
    knobs = {"space": "terms", **({"sampler": "gaussian"} if is_gaussian else {}), **args.knobs}
    dars = make_dars(args.name, args.scenario, args.checkpoint, knobs)
    assert isinstance(dars, Dars)
    if recipe.method != "evolve" and is_gaussian != (dars.sampler == "gaussian"):
        raise InputError(f"train.method={recipe.method} cannot train policy.sampler={dars.sampler}")
    rule = args.find_policy("waterfill")
    assert isinstance(rule, Waterfill)
    return dars, rule.replace(adapt_batch=dars.adapt_batch)


def _check_size(jobs: int, nodes: int) -> None:
    per_step = 4 * (nodes**2 + RECORDED_JOBS * (2 * nodes + JOB_FEATURES + NUM_TERMS))
    if (gigabytes := _DEMONSTRATIONS * 2 * jobs * per_step / 1e9) > MAX_RECORDED_GB:
        raise InputError(
            f"episodes of {jobs:,} jobs on {nodes:,} nodes would take {gigabytes:,.1f} GB to "
            f"record, past the limit of {MAX_RECORDED_GB}; train on fewer of either"
        )


def _validator(task: Scheduling, plans: Plan) -> Callable[[Params], dict[str, float]]:
    """Makes a function that compares a network with the teacher on the same episodes.

    It gives the difference in loss, and the change in each metric where that is the goal.
    """
    goals, count = plans.policy, len(plans.replica)
    theirs = task.episodes.play(plans.replace(policy=stacked(task.rule, count)))
    check_overflows(theirs, task.episodes.sim.window)
    for_utility, weighted = goals.objective.index == 1, goals.bandwidth_weight > 0
    where = {
        "mean_jct": ~for_utility & (~weighted | weighted.all()),
        "utility": for_utility,
        "cross_rack_bytes": weighted,
    }

    def validate(params: Params) -> dict[str, float]:
        policies = goals.replace(weights=stacked(Weights(params), count))
        ours: Totals = task.episodes.play(plans.replace(policy=policies))
        excess = validation_losses(task.losses(goals, ours) - task.losses(goals, theirs), ours)
        row = {"loss": np.where(ours.faulty, np.nan, excess)[theirs.finished].mean()}
        whole = ours.finished & theirs.finished
        for metric, rows in where.items():
            if base := getattr(theirs, metric)[rows & whole].sum():
                row[metric] = getattr(ours, metric)[rows & whole].sum() / base - 1
        row["finished"] = ours.finished[theirs.finished].mean()
        return {key: round(float(value), 5) for key, value in row.items()}

    return validate
