"""The dense costs of a step, and the features from which the critic predicts those to come.

Both read the true state. They serve only to train, and no policy is shown them.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ..backend.lanes import materialised
from ..cluster.cluster import NIC_LEVEL
from ..sim.core import Episode
from ..sim.state import Slots, State, World
from .goals import costly_bytes

_TIME_SCALES = (0.1, 0.4, 1.6)  # as multiples of the horizon
NUM_CRITIC_FEATURES, NUM_BACKLOG_FEATURES = 35, 2


def _best_speed(slots: Slots) -> Float[Array, " slots"]:
    # Positive floats sort as their bits do, and a maximum of integers vectorises.
    bits = lax.bitcast_convert_type(slots.facts.scaling, jnp.int32).max(axis=1)
    return jnp.maximum(lax.bitcast_convert_type(bits, jnp.float32), 1)


def _utility(state: State, more: Array | float) -> Float[Array, " slots"]:
    """Gives each job's utility if it ran at its best speed from now on, after `more` seconds."""
    slots, request = state.slots, state.slots.facts.request
    jct = state.now.since(slots.facts.submit) + slots.remaining.high / _best_speed(slots) + more
    return request.priority * jax.nn.sigmoid(4 * (1 - jct / request.target))


def _work_done(before: State, after: State) -> Float[Array, " slots"]:
    old, new = before.slots, after.slots
    stays = new.present & (new.facts.index == old.facts.index)
    return jnp.where(stays, old.remaining.since(new.remaining), old.remaining.high)


def backlog(world: World, state: State, after: State | None = None) -> Float[Array, " backlog"]:
    """Gives the seconds that the whole cluster needs for the work left, and the waits in it.

    With `after`, it measures what is left of the same jobs in that later state.
    """
    slots, facts, cluster = state.slots, state.slots.facts, world.cluster
    remaining = slots.remaining.high - (0 if after is None else _work_done(state, after))
    work = remaining * facts.request.min_gpus / facts.scaling[:, 0] / cluster.num_gpus
    work = materialised(jnp.where(slots.present, work, 0), state.arrived)
    # If jobs are served shortest first, one of each pair waits for the work of the shorter.
    waits = (jnp.where(work[:, None] < work, work[:, None], work).sum(axis=0) - work).sum() / 2
    return jnp.stack([work.sum(), waits])


def step_costs(before: State, after: State) -> Float[Array, " 3"]:
    """Gives the seconds of JCT and the utility that a step has lost for good, and its bytes.

    A job loses the time by which it falls behind its best speed. The losses add up to its JCT less
    a floor that no policy can change, and an arrival by itself costs nothing.
    """
    old, elapsed, done = before.slots, after.now.since(before.now), _work_done(before, after)
    delay = elapsed - done / _best_speed(old)
    lost = _utility(before, 0.0) - _utility(before, delay)
    rates = after.rates
    trained = jnp.where(rates.speed > 0, done / rates.speed, 0)
    sent = costly_bytes(rates.rack_bytes, rates.node_bytes) * trained
    return jnp.where(old.present, jnp.stack([delay, lost, sent]), 0).sum(axis=1)


def critic_features(world: World, episode: Episode, horizon: float) -> Float[Array, " features"]:
    """Sums some properties of the jobs, each weighted by several measures of its time left.

    The last two entries are the pressure on the cluster, and the seconds to the last arrival.
    """
    state, total = episode.state, world.cluster.num_gpus
    slots, rates, runs = state.slots, state.rates, state.slots.gpus > 0
    best = _best_speed(slots)
    lag = jnp.where(runs, 1 - rates.speed / best, 1)
    left = slots.pause_left + slots.remaining.high / jnp.where(runs, rates.speed + 1e-3, best)
    nic, requested = world.cluster.topology.widest(NIC_LEVEL), slots.facts.request.gpus / total
    properties = [
        jnp.ones_like(lag),
        lag,
        ~runs,
        slots.gpus / total,
        requested,
        requested * lag,
        _utility(state, 0.0) - _utility(state, lag * jnp.minimum(left, horizon)),
        runs * costly_bytes(rates.rack_bytes, rates.node_bytes) / nic,
    ]
    spans = [jnp.ones_like(left), *(left / (left + horizon * scale) for scale in _TIME_SCALES)]
    table = jnp.stack(properties)[:, None] * jnp.stack(spans)
    sums = jnp.where(slots.present, table, 0).sum(axis=2)
    ahead = jnp.maximum(episode.jobs.submit.high[-1] - state.now.high, 0)
    others = [
        jnp.where(slots.present, slots.pause_left, 0).sum() / horizon,
        jnp.tanh(sums[4, 0] / 2),
        ahead,
    ]
    return jnp.append(sums.ravel(), jnp.stack(others))
