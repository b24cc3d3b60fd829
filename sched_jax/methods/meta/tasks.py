"""The clusters that a placer's network trains in: real ones, or those that a model predicts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from ...learn.driver import Course, Driver
from ...learn.episodes import Episodes, Variant, training_sim
from ...learn.goals import Goals
from ...learn.recipe import Recipe
from ...learn.trainer import Trainer
from ...policies.base import Heuristic
from ...policies.weights import Params
from ...scenario.matching import build_for
from ...scenario.presets import Scenario
from ...sim.core import Sim
from ...sim.interface import Decision, Observation, Policy, Services
from ...workload import tasks
from .placers import no_correction
from .samples import MEMBERS
from .slowdown import SlowdownModel

CHUNK = 8


class WithPlacerParams(Policy):
    """Runs a policy with `params` as the network of its placer, so that a `Trainer` takes it."""

    inner: Any
    params: Params

    def services(self) -> Services:
        services: Services = self.inner.services()
        return services

    def init(self, observation: Observation) -> Any:
        return self.inner.init(observation)

    def decide(
        self, memory: Any, observation: Observation, key: PRNGKeyArray
    ) -> tuple[Any, Decision]:
        policy: Heuristic = self.inner.replace(placer=self.inner.placer.replace(params=self.params))
        return policy.decide(memory, observation, key)


def driver_in(variants: Sequence[Variant], policy: Any, recipe: Recipe, seed: int) -> Driver:
    """Makes the driver that trains the network of a policy's placer by `evolve`."""
    sim, trained = variants[0].sim, WithPlacerParams(policy, policy.placer.params)
    recipe = dataclasses.replace(recipe, method="evolve", teacher="the greedy rule")
    trainer = Trainer(sim, trained, recipe, Goals(), seed)
    greedy = trained.replace(params=no_correction())
    return Driver([Course(trainer, Episodes(sim, CHUNK, variants), greedy)])


def sim_for(scenario: Scenario, policy: Policy, window: int) -> Sim:
    world, workload = build_for(scenario, {"the placer": policy})
    return training_sim(world, workload.source, window)


def has_tasks(scenario: Scenario) -> bool:
    return scenario.trace is None and scenario.workload.sizes == "interference"


def training_tasks(scenario: Scenario, count: int) -> list[Scenario]:
    return [_in_task(scenario, tasks.training_cluster(number)) for number in range(count)]


def _in_task(scenario: Scenario, keys: Mapping[str, Any]) -> Scenario:
    """Gives a scenario a task's physics and, if it has the `interference` mix, all the rest."""
    if not has_tasks(scenario):
        return dataclasses.replace(scenario, physics=scenario.physics.replace(**keys["physics"]))
    parts = {key: dataclasses.replace(getattr(scenario, key), **keys[key]) for key in keys}
    return dataclasses.replace(scenario, **parts, load=tasks.task(keys["workload"]["task"]).load)


def predicted_by(ensemble: SlowdownModel, sim: Sim) -> list[Variant]:
    """Gives a simulator for each member, whose speeds take the place of the true physics.

    A placer that trains in them sees only the ensemble's mean, so it learns how far to trust that.
    """
    physics = sim.world.physics.replace(contention=0.0, interference=0.0)
    world = sim.world.replace(excess=None, shift=None, physics=physics)
    ensemble = jax.device_get(ensemble)
    members = (jax.tree.map(lambda array, at=at: array[at], ensemble) for at in range(MEMBERS))
    return [Variant(sim.replace(world=world.replace(stand_in=each)), {}) for each in members]
