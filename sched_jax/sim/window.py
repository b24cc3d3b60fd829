"""Jobs entering and leaving the window of slots."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ..backend.lanes import Flag, is_serial, while_any
from ..backend.rows import first_true, for_each, gather, get_row, set_row, update_rows
from ..backend.segments import occurring
from ..backend.split import Split
from ..workload.jobs import Jobs
from . import shares
from .interface import IDLE, Services
from .pairs import promoted
from .state import Facts, Slots, State, World, empty_account

# With a job's greatest size, these are what a job model works out when the job arrives.
_OWN_FACTS = ("index", "ideal_run_time", "scaling", "best_batch", "traffic")


def _looked_up(
    world: World, job: Jobs, index: Int[Array, "*slots"], rows: Callable[..., Any]
) -> Facts:
    request, profile = job.request, rows(world.profiles, job.request.model)
    return Facts(
        index=index,
        submit=job.submit,
        request=request,
        has_target=job.has_target,
        duration=job.duration,
        predicted=job.predicted,
        curve=job.curve,
        epoch=job.epoch,
        profile=profile,
        ideal_run_time=jnp.float32(1),
        scaling=jnp.ones(1, jnp.float32),
        best_batch=None,
        traffic=jnp.float32(0),
    )


def arriving(world: World, services: Services, jobs: Jobs, index: Int[Array, ""]) -> Slots:
    facts = _looked_up(world, get_row(jobs, index), index, get_row)
    facts = world.job_model.on_arrival(world, services, facts, facts.profile)
    return Slots(
        present=jnp.array(True),
        is_new=jnp.array(True),
        in_use=jnp.array(True),
        facts=facts,
        remaining=Split.of(facts.duration),
        progress=jnp.float32(0),
        servers=jnp.int32(0) if world.seats else None,
        gpus=jnp.int32(0),
        batch_size=facts.request.batch_size,
        pause_left=jnp.float32(0),
        account=empty_account(world, ()),
    )


def empty_slots(world: World, services: Services, jobs: Jobs, num_slots: int) -> Slots:
    """Filled with ones, not zeros, so that formulas stay finite in unused slots."""
    like = jax.eval_shape(arriving, world, services, jobs, jnp.int32(0))
    slots: Slots = jax.tree.map(lambda x: jnp.ones((num_slots, *x.shape), x.dtype), like)
    nobody, none = jnp.zeros(num_slots, bool), jnp.zeros(num_slots, jnp.int32)
    return slots.replace(
        present=nobody,
        is_new=nobody,
        in_use=nobody,
        gpus=none,
        servers=none if world.seats else None,
    )


def lean(state: State) -> State:
    """Drops the facts that `whole` can look up again, so that a GPU need not rewrite them."""
    if is_serial():
        return state
    facts = state.slots.facts
    own = {name: getattr(facts, name) for name in _OWN_FACTS}
    request = jax.tree.map(lambda _: None, facts.request).replace(max_gpus=facts.request.max_gpus)
    facts = jax.tree.map(lambda _: None, facts).replace(**own, request=request)
    return state.replace(slots=state.slots.replace(facts=facts))


def whole(world: World, jobs: Jobs, state: State) -> State:
    """Undoes `lean`."""
    if is_serial():
        return state
    kept = state.slots.facts
    facts = _looked_up(world, gather(jobs, kept.index), kept.index, gather)
    own = {name: getattr(kept, name) for name in _OWN_FACTS}
    facts = facts.replace(**own, request=facts.request.replace(max_gpus=kept.request.max_gpus))
    return state.replace(slots=state.slots.replace(facts=facts))


def time_to_arrival(jobs: Jobs, arrived: Int[Array, ""], now: Split) -> Float[Array, ""]:
    return jnp.where(
        arrived < len(jobs.duration), get_row(jobs.submit, arrived).since(now), jnp.inf
    )


def admit(world: World, services: Services, jobs: Jobs, state: State) -> State:
    """Gives the lowest free slots to the jobs that are due, for as long as there are any."""
    num_slots = len(state.slots.present)

    def is_due(carry: State) -> Array:
        has_room = carry.arrived - carry.ended < num_slots
        return has_room & (time_to_arrival(jobs, carry.arrived, carry.now) <= 0)

    def admit_one(carry: State, due: Flag) -> State:
        job = arriving(world, services, jobs, carry.arrived)
        slots = set_row(carry.slots, first_true(~carry.slots.present), job, where=due)
        return carry.replace(arrived=carry.arrived + due, slots=slots)

    if not is_serial():  # outside the loop, this shares its kernels with the rest of the event
        state = admit_one(state, is_due(state))
    Carry = tuple[Array, Slots]

    def of(carry: Carry) -> State:
        return state.replace(arrived=carry[0], slots=carry[1])

    def turn(carry: Carry, due: Flag) -> Carry:
        after = lean(admit_one(whole(world, jobs, of(carry)), due))
        return after.arrived, after.slots

    start = (state.arrived, lean(state).slots)
    return whole(world, jobs, of(while_any(lambda carry: is_due(of(carry)), turn, start)))


def retire(state: State, done: Bool[Array, " slots"]) -> State:
    """Files the accounts of the jobs that have ended, and frees their slots and GPUs."""
    slots = state.slots

    def entry(slot: Array, _: object) -> tuple[Array, object]:
        return get_row(slots.facts.index, slot), (state.now, get_row(slots.account, slot))

    end, accounts = update_rows(done, entry, (state.end, state.accounts))
    state, count = _vacate(state, done), jnp.sum(done, dtype=jnp.int32)
    return state.replace(
        ended=state.ended + count,
        slots=state.slots.replace(present=slots.present & ~done),
        rates_stale=state.rates_stale | (count > 0),
        end=end,
        accounts=accounts,
    )


def evict(state: State) -> State:
    """Preempts the jobs that hold a GPU, or have a server on a node, that is not available."""
    assert state.available is not None

    def loses(holder: Array, is_up: Array) -> Bool[Array, " slots"]:
        lost = jnp.where(is_up, IDLE, holder).ravel()
        return occurring(lost, len(state.slots.gpus))

    evicted = loses(state.gpu_job, state.available)
    if state.gpu_partner is not None:
        evicted |= loses(state.gpu_partner, state.available)
    if state.ledger is not None:
        at, is_up = state.ledger.share_at, state.available.any(axis=1)
        evicted |= (at >= 0) & ~shares.has_place(state.slots, at, state.available, is_up)
    if state.server_job is not None:
        evicted |= loses(state.server_job, state.available.any(axis=1, keepdims=True))
    state = _vacate(state, evicted)
    slots = state.slots.replace(pause_left=jnp.where(evicted, 0, state.slots.pause_left))
    return state.replace(slots=slots, rates_stale=state.rates_stale | evicted.any())


def _vacate(state: State, leaving: Bool[Array, " slots"]) -> State:
    """Frees the GPUs and the servers' seats of some jobs."""

    def vacate(holder: Array) -> Array:
        if not is_serial():
            return jnp.where(gather(leaving, holder), IDLE, holder)
        return for_each(leaving, lambda slot, held: jnp.where(held == slot, IDLE, held), holder)

    places = (state.gpu_job, state.server_job, state.gpu_partner)
    gpu_job, server_job, gpu_partner = jax.tree.map(vacate, places)
    if gpu_partner is not None:
        gpu_job, gpu_partner = promoted(gpu_job, gpu_partner)
    counts = (state.slots.gpus, state.slots.servers)
    gpus, servers = jax.tree.map(lambda held: jnp.where(leaving, 0, held), counts)
    slots = state.slots.replace(gpus=gpus, servers=servers)
    after = state.replace(
        slots=slots, gpu_job=gpu_job, server_job=server_job, gpu_partner=gpu_partner
    )
    return after.replace(ledger=shares.vacated(state, after, leaving))
