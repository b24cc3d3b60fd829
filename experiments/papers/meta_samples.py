"""Measures what a few real samples are worth to each learner, in tasks that training never saw.

Every learner is given the same sets of samples, and then measures nothing more. A row of the
results is the mean over the replicas that share one set, so intervals include the luck of the set.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd

from sched_jax.backend.compiler import guarded_jit
from sched_jax.errors import InputError
from sched_jax.learn.episodes import EpisodePlan, Episodes, stacked
from sched_jax.learn.recipe import Recipe
from sched_jax.methods.meta.belief import LINK_TERMS
from sched_jax.methods.meta.controls import frozen, oracle_of, with_table
from sched_jax.methods.meta.policy import Meta, placer_of
from sched_jax.methods.meta.profiler import beliefs_given, explorer_of, take_samples
from sched_jax.methods.meta.samples import Samples, fit_ensemble
from sched_jax.methods.meta.tasks import CHUNK, sim_for
from sched_jax.scenario.building import make_scenario
from sched_jax.workload.tasks import UNSEEN_CLUSTERS, unseen_cluster

from .experiment import Setup
from .networks import Controls

FEW = 16
BUDGETS = {"directed": (8, 16, 32, 64), "random": (16, 32, 64, 128)}
_MOST_SETS, _WINDOW = 16, 96

# From a task and a training seed, to a policy with a leading axis of sets.
Learner = Callable[[int, int], Meta]


def _first(samples: Samples, count: int) -> Samples:
    first: Samples = jax.tree.map(lambda array: array[:, :count], samples)
    return first


@guarded_jit
def _errors(policies: Meta, samples: Samples) -> jax.Array:
    """Gives each set's root mean square error in log speed."""

    def of_set(policy: Meta, samples: Samples) -> jax.Array:
        prior, belief = placer_of(policy).prior, placer_of(policy).belief
        mean = jax.vmap(prior.predict, (None, 0))(belief, samples).mean.clip(0)
        errors = jax.numpy.log1p(prior.power * mean) / prior.power - jax.numpy.log(samples.slowdown)
        return (errors**2).mean() ** 0.5

    return jax.vmap(of_set)(policies, samples)


class FewSamples:
    """Runs each training seed on all the replicas or, if they `share` them, on its own part."""

    def __init__(self, setup: Setup, controls: Controls, *, share: bool = False) -> None:
        self.seed, self.controls, self.share = setup.seed, controls, share
        each = -(-setup.replicas // (UNSEEN_CLUSTERS * (len(controls.seeds) if share else 1)))
        self.sets = min(max(each, 2), _MOST_SETS)
        self.repeats = -(-each // self.sets)
        self.scenarios = [
            make_scenario("interference", **unseen_cluster(task)) for task in range(UNSEEN_CLUSTERS)
        ]
        sims = (sim_for(own, controls.policy("learned"), _WINDOW) for own in self.scenarios)
        self.episodes = [Episodes(sim, CHUNK) for sim in sims]
        self.samples = functools.cache(self._take)

    def _take(self, task: int, seed: int, explore: str) -> Samples:
        explorer = explorer_of(self.controls.policy("learned", seed), explore, Recipe.bonus)
        key = jax.random.fold_in(jax.random.key(task), seed)
        shape = (self.sets, BUDGETS[explore][-1])
        return take_samples(self.episodes[task], explorer, shape, self.seed + 1, key)[0]

    def given(self, prior: str, count: int, explore: str = "directed") -> Learner:
        """Gives the learner with this prior, once it has taken in so many samples."""

        def learner(task: int, seed: int) -> Meta:
            policy = frozen(self.controls.policy(prior, seed))
            policies: Meta = stacked(policy, self.sets)
            if not count:
                return policies
            samples, trusts = (
                _first(self.samples(task, seed, explore), count),
                np.ones(self.sets, bool),
            )
            beliefs = beliefs_given(placer_of(policy).prior, samples, trusts)
            return policies.replace(placer=placer_of(policies).replace(belief=beliefs))

        return learner

    def oracle(self, task: int, seed: int) -> Meta:
        policy = oracle_of(self.controls.policy("oracle", seed), self.scenarios[task])
        policies: Meta = stacked(policy, self.sets)
        return policies

    def harmony(self, task: int, seed: int) -> Meta:
        """Fits `harmony`'s ensemble, and gives it the pooled learner's network and moves."""
        pooled, key = self.controls.policy("pooled", seed), jax.random.key(seed)
        types = placer_of(pooled).prior.types
        samples = _first(self.samples(task, seed, "directed"), FEW).with_one_spare_row(types)
        policies = []
        for row in range(self.sets):
            own = jax.tree.map(lambda array, row=row: array[row], samples)
            model = fit_ensemble(own, key, types)
            links = model.weights.mean(axis=0)[:LINK_TERMS]
            policies.append(stacked(with_table(pooled, model.typical_excess[:-1, :-1], links), 1))
        joined: Meta = jax.tree.map(lambda *each: np.concatenate(each), *policies)
        return joined

    def run(self, learner: Learner) -> list[pd.DataFrame]:
        """Gives a table for each training seed, with a row for each task and set."""
        return [self._table(learner, seed) for seed in self.controls.seeds]

    def _table(self, learner: Learner, seed: int) -> pd.DataFrame:
        means, count = [], self.sets * self.repeats
        for task, episodes in enumerate(self.episodes):
            policies = jax.tree.map(lambda a: np.repeat(a, self.repeats, 0), learner(task, seed))
            first = count * (task + UNSEEN_CLUSTERS * self.controls.seeds.index(seed) * self.share)
            totals = episodes.run(EpisodePlan.of(policies, self.seed, first + np.arange(count)))
            if not totals.finished.all():
                raise InputError(
                    f"a learner lets more than {_WINDOW} jobs queue in test task {task}"
                )
            means.append(np.reshape(totals.mean_jct, (self.sets, -1)).mean(axis=1, dtype=float))
        return (
            pd.DataFrame({"mean_jct": np.concatenate(means)}).rename_axis("replica").reset_index()
        )

    def errors(self, learner: Learner) -> Any:
        """Gives the error of each set's belief on the random samples that the next set took."""
        errors = []
        for task in range(UNSEEN_CLUSTERS):
            seed = self.controls.seeds[0]
            held_out = jax.tree.map(lambda a: np.roll(a, 1, 0), self.samples(task, seed, "random"))
            errors.append(_errors(learner(task, seed), held_out))
        return np.concatenate(errors)
