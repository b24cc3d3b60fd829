"""Takes real samples by running `meta` in a cluster, and gives the beliefs that they lead to."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, PRNGKeyArray

from ...backend.compiler import guarded_jit
from ...backend.lanes import select
from ...errors import InputError
from ...learn.buffer import Buffer
from ...learn.episodes import EpisodePlan, Episodes, Recorder, new_replicas, stacked
from ...learn.recipe import Recipe
from ...scenario.presets import Scenario
from ...sim.core import Episode, Sim
from ...sim.state import Knowledge
from .belief import Belief, Prior
from .checkpoints import with_belief
from .placers import no_correction
from .policy import Meta, placer_of
from .prior_fit import flat_prior
from .samples import Samples
from .tasks import CHUNK

_MAX_EMPTY_RUNS = 8
_SPACING = 4  # decisions between two samples, in which the placements change


@dataclass(frozen=True)
class SampleRecorder(Recorder):
    """Gives the samples that `meta` took in an episode, and whether it found any evidence."""

    rows_per_job = 2

    def row(self, sim: Sim, plan: EpisodePlan, before: Episode, after: Episode) -> Samples:
        sample: Samples = after.state.memory.sample
        return sample.replace(taken=sample.taken & (after.state.decisions > before.state.decisions))

    def merge(self, row: Samples, later: Samples) -> Samples:
        return select(row.taken, row, later)

    def result(
        self, ended: Episode, kept: Any, rows: Samples, buffer: Buffer[Any, Samples]
    ) -> tuple[Samples, Bool[Array, ""]]:
        return rows, ended.state.memory.belief.has_evidence


def explorer_of(policy: Meta, explore: str, bonus: float) -> Meta:
    placer = placer_of(policy).replace(explore=explore, bonus=bonus)
    return policy.replace(placer=placer, migrations=0)


@guarded_jit
def beliefs_given(
    prior: Prior, samples: Samples, has_evidence: Bool[np.ndarray, " sets"]
) -> Belief:
    """Gives the belief that each set of samples leads to."""
    beliefs = jax.vmap(prior.given, (0, None))(samples, Belief.initial(prior.size))
    return beliefs.replace(has_evidence=has_evidence)


def take_samples(
    episodes: Episodes,
    explorer: Meta,
    shape: tuple[int, int],
    seed: int,
    key: PRNGKeyArray,
    spacing: int = _SPACING,
) -> tuple[Samples, Belief]:
    """Gives independent sets of samples, each in the order of its taking, and their beliefs.

    `shape` is the number of sets, and of samples in each. A set takes as many runs as it needs.
    If the episodes have a variant for each set, each set comes from its own.
    """
    (sets, count), prior = shape, placer_of(explorer).prior
    policies = stacked(explorer.replace(measure_every=spacing, forgetting=0.0, moves=0), sets)
    blank = Samples.empty(count, ("",) * (len(prior.mean) - 1))
    kept, have = jax.tree.map(np.array, stacked(blank, sets)), np.zeros(sets, int)
    has_evidence, run = np.zeros(sets, bool), 0
    while have.min() < count:
        if run >= _MAX_EMPTY_RUNS and not have.min():
            raise InputError(
                "no job could be measured: none shares a node for long, or more than "
                "train.window are present; train on more jobs, or change the load"
            )
        replicas = np.asarray(new_replicas(jax.random.fold_in(key, run), sets))
        replicas = (replicas // sets + 1) * sets + np.arange(sets)
        seen, evidence = episodes.run(EpisodePlan.of(policies, seed, replicas), SampleRecorder())
        position = have[:, None] + np.cumsum(seen.taken, axis=1) - 1
        row, step = np.nonzero(seen.taken & (position < count))
        for old, new in zip(jax.tree.leaves(kept), jax.tree.leaves(seen), strict=True):
            old[row, position[row, step]] = new[row, step]
        have, has_evidence = have + seen.taken.sum(axis=1), has_evidence | evidence
        beliefs = jax.device_get(beliefs_given(prior, kept, has_evidence))
        policies, run = policies.replace(placer=policies.placer.replace(belief=beliefs)), run + 1
    return kept, beliefs


def profile(
    policy: Meta, sim: Sim, recipe: Recipe, seed: int, key: PRNGKeyArray
) -> tuple[Samples, Belief]:
    """Takes a recipe's samples of one cluster, and gives them and the belief that they lead to."""
    explorer = explorer_of(policy, recipe.explore, recipe.bonus)
    # A sample is a speed against the job's true one alone, which is taken to be known.
    episodes = Episodes(sim.replace(world=sim.world.replace(knowledge=Knowledge())), CHUNK)
    found = take_samples(episodes, explorer, (1, recipe.samples), seed, key)
    samples, belief = jax.tree.map(lambda array: array[0], found)
    return samples.with_one_spare_row(placer_of(policy).prior.types), belief


def profile_anew(
    scenario: Scenario, sim: Sim, recipe: Recipe, seed: int, key: PRNGKeyArray
) -> Samples:
    """Is `profile` for a learner that knows nothing of the cluster's job types beforehand."""
    policy = with_belief(scenario, flat_prior(sim.world.models), no_correction(), {})
    return profile(policy.replace(placer=placer_of(policy).trusting()), sim, recipe, seed, key)[0]
