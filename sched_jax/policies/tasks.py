"""Hands out workers and parameter servers one step at a time, within the cluster's totals."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from ..backend.pytree import PyTreeNode
from ..backend.rows import first_best, first_true, get_row
from ..placement.placers import ModelPlacer, NamedPlacer
from ..placement.servers import place_with_servers
from ..sim.interface import Decision, Observation
from ..workload.servers import MAX_SERVERS

# The workers and servers that each kind of step adds: a server, a worker, or a pair.
_STEPS = np.array([[0, 1], [1, 0], [1, 1]], np.int32)


class Shares(PyTreeNode):
    """Each job's tasks so far, and the resources (GPUs, CPUs and memory) needed and free."""

    workers: Int[Array, " slots"]
    servers: Int[Array, " slots"]
    worker_needs: Float[Array, "3 slots"]
    server_needs: Float[Array, "3 slots"]
    capacity: Float[Array, "3 1"]
    free: Float[Array, "3 1"]


# Scores a further server, worker and pair for each job; a step needs a positive score.
ScoreFn = Callable[[Shares], tuple[Array | float, Array | float, Array | float]]


def hand_out(
    observation: Observation, score_fn: ScoreFn, placer: NamedPlacer | ModelPlacer | str
) -> Decision:
    """Adds the best-scoring tasks until none fits, and places them. Ties go to the earlier job."""
    cluster, request, num_slots = observation.cluster, observation.request, observation.num_slots
    assert request.servers is not None and not isinstance(placer, ModelPlacer)

    def best_step(shares: Shares) -> tuple[Array, Array, Array]:
        scores = []
        for (worker, server), score in zip(_STEPS, score_fn(shares), strict=True):
            needs = worker * shares.worker_needs + server * shares.server_needs
            fits = observation.present & (needs <= shares.free).all(axis=0)
            fits &= shares.workers + worker <= request.max_gpus
            scores.append(jnp.where(fits & (shares.servers + server <= MAX_SERVERS), score, 0))
        table = jnp.stack(scores, axis=1)
        best = table.max(axis=1)
        slot = first_best(best > 0, best, -observation.arrival_rank)
        row = get_row(table, slot)
        return slot, first_true(row == row.max()), slot < num_slots

    def take(carry: tuple[Shares, Array]) -> tuple[Shares, Array]:
        shares = carry[0]
        slot, step, found = best_step(shares)
        worker, server = get_row(jnp.asarray(_STEPS), step) * found
        worker_needs, server_needs = get_row((shares.worker_needs.T, shares.server_needs.T), slot)
        chosen = jnp.arange(num_slots) == slot
        return shares.replace(
            workers=shares.workers + chosen * worker,
            servers=shares.servers + chosen * server,
            free=shares.free - (worker * worker_needs + server * server_needs)[:, None],
        ), found

    capacity = jnp.stack([cluster.num_gpus, cluster.cpus.sum(), cluster.memory_gb.sum()])[:, None]
    none, ones = jnp.zeros_like(observation.gpus), jnp.ones((1, num_slots), jnp.float32)
    worker_needs = jnp.concatenate([ones, request.servers.worker_needs.T])
    server_needs = jnp.concatenate([0 * ones, request.servers.server_needs.T])
    start = Shares(none, none, worker_needs, server_needs, capacity, capacity)
    shares, _ = lax.while_loop(lambda carry: carry[1], take, (start, jnp.array(True)))
    return place_with_servers(
        observation, shares.workers, shares.servers, NamedPlacer.named(placer)
    )
