"""Adapts a trained placer to one scenario, from a few samples of its jobs' speeds."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ...errors import TrainingError
from ...learn.driver import Driver
from ...learn.optimiser import TrainState
from ...learn.recipe import Recipe
from ...learn.run import training_and_validation
from ...policies.weights import Params
from ...scenario.knobs import with_checked
from ...scenario.presets import Scenario
from .belief import Belief
from .belief_placer import Believing
from .placers import Network
from .profiler import profile, profile_anew
from .samples import Samples, fit_ensemble
from .tasks import driver_in, predicted_by, sim_for

_INHERITED = ("step_rate", "spread")


def recipe_for_adapting(
    recipe: Recipe, header: Mapping[str, Any], given: Mapping[str, Any]
) -> Recipe:
    """Takes the step sizes from a checkpoint's header, unless the user has given them."""
    trained = header.get("config", {}).get("train", {})
    kept = {key: trained[key] for key in _INHERITED if key in trained and key not in given}
    return with_checked("train", recipe, kept)


def adapted(policy: Any, scenario: Scenario, recipe: Recipe, seed: int) -> tuple[Any, Samples]:
    """Gives a policy's placer with its model fitted anew, and the samples that were taken.

    The network is then tuned in the clusters that this model finds likely.
    """
    placer, seed = policy.placer, training_and_validation(seed)[0]
    sim = sim_for(scenario, policy, recipe.window)
    sample_key, model_key, key = jax.random.split(jax.random.key(seed), 3)
    if isinstance(placer, Believing):
        placer = placer.replace(belief=Belief.initial(placer.prior.size))
        samples, belief = profile(policy.replace(placer=placer), sim, recipe, seed, sample_key)
        placer = placer.replace(belief=belief)
        if not belief.has_evidence:  # so the network is never asked
            return placer, samples
        ensemble = placer.prior.ensemble(belief, model_key)
    else:
        samples = profile_anew(scenario, sim, recipe, seed, sample_key)
        ensemble = fit_ensemble(samples, model_key, sim.world.models)
        placer = placer.replace(model=ensemble)
    student = policy.replace(placer=Network(ensemble, params=placer.params), migrations=0)
    steps = dataclasses.replace(recipe, rate=recipe.step_rate, batch=recipe.step_episodes // 2 * 2)
    driver = driver_in(predicted_by(ensemble, sim), student, steps, seed)
    return placer.replace(params=_tuned(driver, placer.params, key)), samples


def _tuned(driver: Driver, params: Params, key: PRNGKeyArray) -> Params:
    state = TrainState(params, optimiser=None)
    for step in range(driver.trainer.recipe.steps):
        state = driver.iterate(state, jax.random.fold_in(key, step), 0.0)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
            raise TrainingError("adaptation reached NaN; try a lower train.step_rate")
    return state.params
