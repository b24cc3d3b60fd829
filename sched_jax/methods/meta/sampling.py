"""Takes real samples by running `meta` in a cluster, and gives the beliefs that they lead to."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, PRNGKeyArray

from ...backend.compiler import guarded_jit
from ...errors import InputError
from ...learn.episodes import Episodes, Plan, new_replicas, stacked
from .belief import Belief, Prior
from .belief_placer import Believing
from .policy import Meta
from .samples import Samples

_MAX_EMPTY_RUNS = 8
_SPACING = 4  # decisions between two samples, in which the placements change


def plan_of(policies: Any, seed: int, replicas: np.ndarray) -> Plan:
    """Plans one episode for each of some stacked policies, at the scenario's own load."""
    count = len(replicas)
    seeds, loads = np.full(count, seed, np.uint32), np.ones(count, np.float32)
    return Plan(policies, seeds, replicas.astype(np.int32), loads)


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
    """
    assert isinstance(explorer.placer, Believing)
    (sets, count), prior = shape, explorer.placer.prior
    policies = stacked(explorer.replace(measure_every=spacing, forgetting=0.0, moves=0), sets)
    kept, have = stacked(_blank(count, len(prior.mean)), sets), np.zeros(sets, int)
    kept, has_evidence = jax.tree.map(np.array, kept), np.zeros(sets, bool)
    run = 0
    while have.min() < count:
        if run >= _MAX_EMPTY_RUNS and not have.min():
            raise InputError(
                "no job could be measured: none shares a node for long, or more than "
                "train.window are present; train on more jobs, or change the load"
            )
        plan = plan_of(policies, seed, new_replicas(jax.random.fold_in(key, run), sets))
        (seen, evidence), is_new, _ = episodes.record(plan, _is_taken)
        position = have[:, None] + np.cumsum(is_new, axis=1) - 1
        row, step = np.nonzero(is_new & (position < count))
        for old, new in zip(jax.tree.leaves(kept), jax.tree.leaves(seen), strict=True):
            old[row, position[row, step]] = new[row, step]
        have, has_evidence = have + is_new.sum(axis=1), has_evidence | evidence[:, -1]
        beliefs = jax.device_get(beliefs_given(prior, kept, has_evidence))
        policies, run = policies.replace(placer=policies.placer.replace(belief=beliefs)), run + 1
    return kept, beliefs


def _is_taken(news: tuple[Samples, Array]) -> Bool[Array, ""]:
    return news[0].taken


def _blank(count: int, rows: int) -> Samples:
    return Samples.empty(count, ("",) * (rows - 1))
