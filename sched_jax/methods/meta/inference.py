"""Meta-trains the prior and the placer on tasks whose physics differ, and adapts them to one."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from ...errors import TrainingError
from ...learn.episodes import Episodes, Totals, new_replicas, stacked, training_sim
from ...learn.evolve import Evolution
from ...learn.run import Curve, Run, TrainArgs, training_and_validation
from ...learn.unfinished import check_overflows, ranked_last
from ...policies.weights import Params
from ...report.curves import write_curve
from ...scenario.building import make_scenario
from ...scenario.matching import build_for
from ...scenario.presets import Scenario
from ...workload import catalog, tasks
from .belief import Belief, Prior
from .belief_placer import Believing
from .checkpoints import with_belief
from .loop import Loop
from .placers import initial_params, no_correction
from .policy import Meta
from .prior_fit import fit_prior, untrained_prior
from .recipe import Recipe
from .samples import Samples
from .sampling import plan_of, take_samples

_TASKS_AN_ITERATION = 8
_CHUNK = 8


def placer_of(policy: Meta) -> Believing:
    assert isinstance(policy.placer, Believing)
    return policy.placer


def explorer_of(policy: Meta, explore: str, bonus: float) -> Meta:
    return policy.replace(placer=placer_of(policy).replace(explore=explore, bonus=bonus))


def in_task(scenario: Scenario, keys: Mapping[str, Any]) -> Scenario:
    """Gives a scenario a task's physics and, if it has the `interference` mix, all the rest."""
    if scenario.trace is not None or scenario.workload.sizes != "interference":
        return dataclasses.replace(scenario, physics=scenario.physics.replace(**keys["physics"]))
    parts = {key: dataclasses.replace(getattr(scenario, key), **keys[key]) for key in keys}
    return dataclasses.replace(scenario, **parts, load=tasks.task(keys["workload"]["task"]).load)


def episodes_in(scenarios: Sequence[Scenario], policy: Meta, window: int) -> list[Episodes]:
    """Gives a runner of episodes for each scenario. They share their compiled programs."""
    built = (build_for(scenario, {"meta": policy}) for scenario in scenarios)
    first, *others = (training_sim(world, workload.source, window) for world, workload in built)
    episodes = Episodes(first, _CHUNK)
    return [episodes, *(dataclasses.replace(episodes, sim=sim) for sim in others)]


def frozen(policy: Meta) -> Meta:
    """Makes a policy act on its first belief, and measure nothing."""
    return policy.replace(placer=placer_of(policy).trusting(), measure_every=0)


def with_table(policy: Meta, excess: Float[Array, "types types"], links: Array) -> Meta:
    """Gives a policy one table of slowdowns, and the weights of links, in place of its belief."""
    placer = placer_of(policy)
    known = placer.prior.replace(
        mean=np.pad(excess, (0, len(placer.prior.mean) - len(excess))),
        basis=0 * placer.prior.basis,
        link_mean=links,
        link_basis=0 * placer.prior.link_basis,
        power=np.float32(1),
    )
    return frozen(policy.replace(placer=placer.replace(prior=known)))


def oracle_of(policy: Meta, scenario: Scenario) -> Meta:
    """Gives a policy the scenario's true table of slowdowns, in place of its belief."""
    table = catalog.excess_slowdowns(placer_of(policy).prior.types, scenario.physics.slowdowns)
    return with_table(policy, scenario.physics.interference * table, jnp.array([1.0, 1, 0]))


@dataclass(frozen=True)
class Clusters:
    """The training tasks, each with the policy whose network is being trained."""

    episodes: Sequence[Episodes]
    policies: Sequence[Meta]
    seed: int

    def _play(self, task: int, pairs: Params, replicas: np.ndarray) -> Totals:
        flat = jax.tree.map(lambda array: np.reshape(array, (-1, *array.shape[2:])), pairs)
        policy = stacked(self.policies[task], 2 * len(replicas))
        policy = policy.replace(placer=policy.placer.replace(params=flat))
        return self.episodes[task].play(plan_of(policy, self.seed, replicas.repeat(2)))

    def in_tasks(self, chosen: np.ndarray, pairs: Params, key: PRNGKeyArray) -> np.ndarray:
        """Shares some pairs out among tasks, and gives each episode's log mean JCT.

        An episode that did not finish loses to the other of its pair.
        """
        pairs, count = jax.device_get(pairs), len(pairs["head"])
        replicas, parts = new_replicas(key, count), np.array_split(np.arange(count), len(chosen))
        played = [
            self._play(task, jax.tree.map(lambda a, at=at: a[at], pairs), replicas[at])
            for task, at in zip(chosen, parts, strict=True)
            if len(at)
        ]
        totals = jax.tree.map(lambda *each: np.concatenate(each), *played)
        check_overflows(totals, self.episodes[0].sim.window)
        return np.asarray(ranked_last(np.log(totals.mean_jct).reshape(-1, 2), totals))

    def paired_losses(self, pairs: Params, key: PRNGKeyArray) -> Float[Array, "pairs 2"]:
        task_key, episode_key = jax.random.split(key)
        chosen = new_replicas(task_key, _TASKS_AN_ITERATION) % len(self.episodes)
        return jnp.asarray(self.in_tasks(chosen, pairs, episode_key), jnp.float32)


def _learn_prior(scenario: Scenario, recipe: Recipe, seed: int) -> Prior:
    """Samples each training task under random placements, and fits the prior to all of them."""
    if scenario.trace is not None or scenario.workload.sizes != "interference":
        scenario = make_scenario("interference")
    start_key, sample_key, fit_key = jax.random.split(jax.random.key(seed), 3)
    if recipe.prior == "oracle":  # the truth takes its place
        return untrained_prior(start_key)
    untrained = with_belief(scenario, untrained_prior(start_key), no_correction(), {})
    explorer = explorer_of(untrained, "random", recipe.bonus)
    scenarios = [in_task(scenario, tasks.training_cluster(n)) for n in range(recipe.tasks)]
    sets = [
        take_samples(
            own, explorer, (1, recipe.samples), seed, jax.random.fold_in(sample_key, n), 2
        )[0]
        for n, own in enumerate(episodes_in(scenarios, explorer, recipe.window))
    ]
    samples = jax.tree.map(lambda *each: np.concatenate(each), *sets)
    return fit_prior(samples, fit_key, recipe.prior_updates, pooled=recipe.prior == "pooled")


def meta_train(
    args: TrainArgs, recipe: Recipe, config: dict[str, Any], *, resume: bool
) -> tuple[Believing, Curve]:
    """Learns the prior, and then trains the network while the belief adapts in each episode."""
    seed, validation_seed = training_and_validation(args.seed)
    args.log(f"Learning the prior from {recipe.samples:,} samples of each of {recipe.tasks} tasks")
    prior = jax.device_get(_learn_prior(args.scenario, recipe, seed))
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(prior)):
        raise TrainingError("the fit of the prior reached NaN; try another seed")
    policy = with_belief(args.scenario, prior, no_correction(), args.knobs)
    scenarios = [in_task(args.scenario, tasks.training_cluster(n)) for n in range(recipe.tasks)]
    policies = [frozen(policy) if recipe.prior == "pooled" else policy] * recipe.tasks
    if recipe.prior == "oracle":
        policies = [oracle_of(policy, scenario) for scenario in scenarios]
    clusters = Clusters(episodes_in(scenarios, policy, recipe.window), policies, seed)
    trainer, latest = Evolution(clusters, recipe.rate, recipe.spread), {}
    iterations = -(-recipe.episodes // trainer.episodes)

    def validate(params: Params) -> dict[str, float]:
        both = jax.tree.map(lambda *two: np.stack(two), params, no_correction())
        unseen, chosen = (
            dataclasses.replace(clusters, seed=validation_seed),
            np.arange(recipe.tasks),
        )
        losses = unseen.in_tasks(chosen, stacked(both, config["replicas"]), jax.random.key(0))
        return {"loss": round(float(np.diff(-losses).mean()), 5)}

    def publish(params: Params, curve: Curve) -> None:
        latest.update(params)
        write_curve(curve, args.folder, "the greedy rule's")
        row = curve[-1]
        args.log(
            f"{row['episodes']:,} of {iterations * trainer.episodes:,} episodes, "
            f"{row['seconds']:,.0f} s: mean JCT {np.expm1(row['loss']):+.1%} "
            "against the greedy rule"
        )

    if resume:
        args.log(f"Going on with the run in {args.folder}")
    run = Run(
        trainer, iterations, recipe.validations, seed, config, args.folder, validate, publish, True
    )
    curve = run.train(no_correction(), initial_params, resume=resume, callback=args.callback)
    return placer_of(policy).replace(params=latest), curve


def adapt_belief(
    scenario: Scenario, policy: Meta, recipe: Recipe, seed: int
) -> tuple[Meta, Samples]:
    """Starts a policy from the belief that some real samples give, and tunes its network to it."""
    placer, loop = placer_of(policy), Loop.of(scenario, policy.replace(migrations=0), recipe, seed)
    placer = placer.replace(belief=Belief.initial(placer.prior.size))
    sample_key, model_key, key = jax.random.split(jax.random.key(loop.seed), 3)
    explorer = explorer_of(
        policy.replace(placer=placer, migrations=0), recipe.explore, recipe.bonus
    )
    (episodes,) = episodes_in([scenario], explorer, recipe.window)
    found = take_samples(episodes, explorer, (1, recipe.samples), loop.seed, sample_key)
    samples, belief = jax.tree.map(lambda array: array[0], found)
    params = placer.params
    if belief.has_evidence:  # otherwise the network is never asked
        params = loop.tuned(params, placer.prior.ensemble(belief, model_key), key)
    return policy.replace(placer=placer.replace(belief=belief, params=params)), samples
