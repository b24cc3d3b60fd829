"""Jobs entering and leaving the window of slots."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ..ops.lanes import Flag, is_serial, while_any
from ..ops.rows import first_true, for_each, gather, get_row, set_row, update_rows
from ..ops.split import Split
from ..workload.jobs import Jobs
from ..workload.pipeline import Pipeline
from ..workload.profile import Profile
from ..workload.servers import ServerProfile, speed_terms, weighted
from .interface import IDLE, Services
from .network import snap_to_one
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
    if isinstance(profile, Pipeline):
        traffic = profile.parameter_bytes.max() / profile.best_seconds
        return facts.replace(ideal_run_time=profile.best_seconds, traffic=traffic)
    if isinstance(profile, ServerProfile):
        assert request.servers is not None
        terms = speed_terms(request.gpus, request.servers.count, request.servers.synchronous)
        return facts.replace(ideal_run_time=weighted(profile.costs, terms))
    run_time = profile.ideal_run_time(world.cluster, request.batch_size, request.gpus)
    traffic = profile.gradient_bytes * profile.steps(request.batch_size) / run_time
    facts = facts.replace(ideal_run_time=run_time, traffic=traffic)
    return _with_scaling(world, services, facts, profile) if world.num_sizes > 1 else facts


def _with_scaling(world: World, services: Services, facts: Facts, profile: Profile) -> Facts:
    request = facts.request
    if not services.adapt_batch:
        # The GPUs that only a larger batch could feed are out of reach.
        fed = jnp.maximum(request.batch_size // profile.min_local_batch, request.gpus)
        most = jnp.where(request.adaptive, jnp.minimum(request.max_gpus, fed), request.max_gpus)
        request = request.replace(max_gpus=most.astype(jnp.int32))
    sizes = jnp.minimum(request.min_gpus + jnp.arange(world.num_sizes), request.max_gpus)
    run_times = profile.ideal_run_time(world.cluster, request.batch_size, sizes)
    if services.adapt_batch:
        batches, soonest = profile.best_batches(world.cluster, sizes)
        adapts = request.adaptive & (soonest < run_times)
        run_times = jnp.where(adapts, soonest, run_times)
        facts = facts.replace(best_batch=jnp.where(adapts, batches, request.batch_size))
    return facts.replace(request=request, scaling=snap_to_one(facts.ideal_run_time / run_times))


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

    def vacate(holder: Array) -> Array:
        if not is_serial():
            return jnp.where(gather(done, holder), IDLE, holder)
        return for_each(done, lambda slot, held: jnp.where(held == slot, IDLE, held), holder)

    end, accounts = update_rows(done, entry, (state.end, state.accounts))
    gpu_job, server_job = jax.tree.map(vacate, (state.gpu_job, state.server_job))
    gpus, servers = jax.tree.map(lambda held: jnp.where(done, 0, held), (slots.gpus, slots.servers))
    count = jnp.sum(done, dtype=jnp.int32)
    return state.replace(
        ended=state.ended + count,
        slots=slots.replace(present=slots.present & ~done, gpus=gpus, servers=servers),
        gpu_job=gpu_job,
        server_job=server_job,
        rates_stale=state.rates_stale | (count > 0),
        end=end,
        accounts=accounts,
    )
