"""Lets the jobs that a heuristic leaves waiting share the GPUs of those that it runs."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray

from ..backend.lanes import Flag, materialised, select, when, while_any
from ..backend.rows import first_best, gather, get_row
from ..backend.segments import occurring, segment_reduce
from ..sim.interface import IDLE, Decision, Observation, Services
from ..sim.pairs import Holders
from .base import Heuristic, knob, static_knob
from .pair_quotas import without_pairs
from .pair_speeds import PairSpeeds, types_held
from .views import counts_of

# Takes a GPU type and two slots. Gives the worth of that pair, which is positive if it is wanted.
WorthFn = Callable[[Array, Array, Array], Array]


class SpaceSharing(Heuristic):
    """A rigid heuristic that may pair jobs. Where none can pair, it is just its `allot`."""

    space_sharing: bool = static_knob(False)
    # A pair is kept if its two speeds, each over the job's speed alone, exceed 1 by this much.
    min_gain: float = knob(0.1, 0.0, 0.1, 0.3, high=1)
    max_pair_gpus: int = static_knob(1, low=1, high=1024)
    completes: ClassVar[bool] = False  # whether it estimates the pairs that it has not seen

    def services(self) -> Services:
        own = super().services()
        return own.replace(pairs=self.space_sharing, max_pair_gpus=self.max_pair_gpus)

    def init_turns(self, observation: Observation) -> Any:
        """Gives the first memory of `allot`."""
        raise NotImplementedError

    def with_pairs_noted(
        self, turns: Any, seen: Observation, kind: Array, pace: Float[Array, " slots"]
    ) -> tuple[Any, Observation]:
        """Tells `allot`, which sees only first holders, of the pairs. It may swap their jobs.

        `kind` is each job's GPU type, and `pace` its estimated speed in its pair, or 0.
        """
        raise NotImplementedError

    def need(self, turns: Any, seen: Observation) -> Array:
        """Scores the waiting jobs. The highest chooses a partner first; minus infinity, never."""
        raise NotImplementedError

    def trial_seconds(self) -> Float[Array, ""] | float:
        """Gives the time after which it looks at a pair that it has never seen."""
        return jnp.inf

    def shares_in(self, observation: Observation) -> bool:
        return self.space_sharing and observation.pairs is not None

    def init(self, observation: Observation) -> Any:
        turns = self.init_turns(observation)
        if not self.shares_in(observation):
            return turns
        return turns, PairSpeeds.empty(observation, completes=self.completes)

    def decide(
        self, memory: Any, observation: Observation, key: PRNGKeyArray
    ) -> tuple[Any, Decision]:
        if not self.shares_in(observation):
            return super().decide(memory, observation, key)
        assert observation.pairs is not None
        (turns, speeds), kind = memory, types_held(observation)
        speeds = speeds.updated(observation, kind, completes=self.completes)
        model, partner = observation.request.model, observation.pairs.partner
        pace = jnp.where(partner >= 0, speeds.speed(kind, model, gather(model, partner)), 0)
        turns, seen = self.with_pairs_noted(turns, observation, kind, pace)
        turns, decision = super().decide(turns, without_pairs(seen), key)

        def worth(kind: Array, one: Array, other: Array) -> Array:
            own, theirs = gather(model, one), gather(model, other)
            total: Array = speeds.speed(kind, own, theirs) + speeds.speed(kind, theirs, own)
            return total - (1 + self.min_gain)

        first = decision.gpu_job
        second = partners(seen, first, worth, self.need(turns, seen), self.max_pair_gpus > 1)
        models = (gather(model, own) for own in (first, second))
        on_trial = (second >= 0) & ~speeds.is_known(seen.cluster.gpu_type[:, None], *models)
        look_after = jnp.where(on_trial.any(), self.trial_seconds(), jnp.inf)
        wake_after = jnp.minimum(decision.wake_after, look_after)
        return (turns, speeds), decision.replace(gpu_partner=second, wake_after=wake_after)


def partners(
    seen: Observation, gpu_job: Holders, worth: WorthFn, need: Array, spans: bool
) -> Holders:
    """Gives the second holders for a decision's `gpu_job`, from among the jobs that it leaves out.

    A job stays on the GPUs that it holds if it is wanted there. The others, in order of `need`,
    each join the job with which they are worth most. `spans` says if a pair may have several GPUs.
    """
    assert seen.pairs is not None
    request, slots, kind = seen.request, seen.num_slots, seen.cluster.gpu_type[:, None]
    counts = counts_of(gpu_job, slots)
    size = jnp.where(gpu_job >= 0, gather(counts, gpu_job), 0)
    waits = seen.present & (counts == 0) & (request.gpus <= seen.pairs.max_gpus)
    waits &= need > -jnp.inf
    if request.nodes is not None:  # a partner's nodes may be more, or fewer, than it asked for
        waits &= (request.gpus == 1) | (request.nodes.count == 0)

    def suits(guest: Array) -> Bool[Array, "nodes bays"]:
        fits = seen.may_pair(guest, gpu_job, kind) & (size == gather(request.gpus, guest))
        return fits & (worth(kind, guest, gpu_job) > 0)

    def on_all_gpus(is_good: Array, holder: Holders) -> Bool[Array, "nodes bays"]:
        if not spans:
            return is_good
        return is_good & ~gather(occurring(jnp.where(is_good, IDLE, holder).ravel(), slots), holder)

    second = jnp.full_like(gpu_job, IDLE)
    for held in (seen.pairs.gpu_partner, seen.gpu_job):
        stays = (held >= 0) & (second == IDLE) & gather(waits, held) & suits(held)
        if spans:
            host = segment_reduce("max", gpu_job.ravel(), held.ravel(), slots)
            stays &= (gather(host, held) == gpu_job) & (gather(seen.gpus, held) == size)
        second = jnp.where(on_all_gpus(stays, held), held, second)
    could_host = (size > 0) & (size <= seen.pairs.max_gpus)
    Carry = tuple[Holders, Array]

    def join(carry: Carry, due: Flag) -> Carry:
        second, waiting = carry
        guest = materialised(first_best(waiting, need, -seen.arrival_rank), counts[0])
        is_open = (second == IDLE) & suits(guest) & _own_nodes(seen, guest)[:, None]
        is_open = on_all_gpus(is_open, gpu_job).ravel()
        is_open, value = materialised((is_open, worth(kind, guest, gpu_job).ravel()), guest)
        place = first_best(is_open, value)
        joins = is_open.any() & (gpu_job == get_row(gpu_job.ravel(), place))
        is_done = when(~is_open.any(), lambda: _alike(seen, guest), jnp.arange(slots) == guest)
        return select(due, (jnp.where(joins, guest, second), waiting & ~is_done), carry)

    def goes_on(carry: Carry) -> Array:
        return carry[1].any() & jnp.any(could_host & (carry[0] == IDLE))

    return while_any(goes_on, join, (second, waits & ~occurring(second.ravel(), slots)))[0]


def _own_nodes(seen: Observation, slot: Array) -> Bool[Array, " nodes"]:
    """Marks where a job may be a partner. One with several GPUs keeps to its first partition."""
    if seen.request.nodes is None or seen.cluster.node_sets is None:
        return jnp.ones(seen.cluster.num_nodes, bool)
    sets = gather(seen.cluster.node_sets, get_row(seen.request.nodes.sets, slot))
    return jnp.where(get_row(seen.request.gpus, slot) == 1, sets.any(axis=0), sets[0])


def _alike(seen: Observation, slot: Array) -> Bool[Array, " slots"]:
    """Marks the jobs that can find no partner if this one cannot."""
    request = seen.request
    traits = [request.model, request.gpus, request.tenant]
    if request.nodes is not None:
        traits += [request.nodes.exclusive, *request.nodes.sets.T]
    is_same = [own == get_row(own, slot) for own in traits if own is not None]
    return jnp.stack(is_same).all(axis=0)
