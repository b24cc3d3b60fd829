"""Jobs entering and leaving the window of slots."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ..ops.lanes import Flag, is_serial, while_any
from ..ops.rows import first_true, for_each, gather, get_row, set_row, update_rows
from ..ops.segments import segment_reduce
from ..ops.split import Split
from ..workload.jobs import Jobs
from .interface import IDLE, Services
from .state import Facts, Slots, State, World, empty_account


def _facts(world: World, services: Services, jobs: Jobs, index: Int[Array, ""]) -> Facts:
    job = get_row(jobs, index)
    request, profile = job.request, get_row(world.profiles, job.request.model)
    facts = Facts(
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
    return world.job_model.on_arrival(world, services, facts, profile)


def _arriving(world: World, services: Services, jobs: Jobs, index: Int[Array, ""]) -> Slots:
    facts = _facts(world, services, jobs, index)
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
        account=empty_account(()),
    )


def empty_slots(world: World, services: Services, jobs: Jobs, num_slots: int) -> Slots:
    """Filled with ones, not zeros, so that formulas stay finite in unused slots."""
    like = jax.eval_shape(_arriving, world, services, jobs, jnp.int32(0))
    slots: Slots = jax.tree.map(lambda x: jnp.ones((num_slots, *x.shape), x.dtype), like)
    nobody, none = jnp.zeros(num_slots, bool), jnp.zeros(num_slots, jnp.int32)
    return slots.replace(
        present=nobody,
        is_new=nobody,
        in_use=nobody,
        gpus=none,
        servers=none if world.seats else None,
    )


def time_to_arrival(jobs: Jobs, arrived: Int[Array, ""], now: Split) -> Float[Array, ""]:
    return jnp.where(
        arrived < len(jobs.duration), get_row(jobs.submit, arrived).since(now), jnp.inf
    )


def admit(world: World, services: Services, jobs: Jobs, state: State) -> State:
    """Gives the lowest free slots to the jobs that are due, for as long as there are any."""
    num_slots = len(state.slots.present)

    def is_due(carry: tuple[Array, Slots]) -> Array:
        arrived, _ = carry
        has_room = arrived - state.ended < num_slots
        return has_room & (time_to_arrival(jobs, arrived, state.now) <= 0)

    def admit_one(carry: tuple[Array, Slots], due: Flag) -> tuple[Array, Slots]:
        arrived, slots = carry
        job = _arriving(world, services, jobs, arrived)
        return arrived + due, set_row(slots, first_true(~slots.present), job, where=due)

    arrived, slots = while_any(is_due, admit_one, (state.arrived, state.slots))
    return state.replace(arrived=arrived, slots=slots)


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
        return segment_reduce("max", jnp.ones_like(lost), lost, len(state.slots.gpus)) > 0

    evicted = loses(state.gpu_job, state.available)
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

    gpu_job, server_job = jax.tree.map(vacate, (state.gpu_job, state.server_job))
    counts = (state.slots.gpus, state.slots.servers)
    gpus, servers = jax.tree.map(lambda held: jnp.where(leaving, 0, held), counts)
    slots = state.slots.replace(gpus=gpus, servers=servers)
    return state.replace(slots=slots, gpu_job=gpu_job, server_job=server_job)
