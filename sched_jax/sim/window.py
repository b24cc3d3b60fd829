"""Jobs entering and leaving the window of slots."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ..ops.rows import first_true, get_row, set_row
from ..ops.split import Split
from ..workload.jobs import Jobs
from .interface import IDLE
from .network import snap_to_one
from .state import Account, Facts, Slots, State, World, empty_account


def _facts(world: World, jobs: Jobs, index: Int[Array, ""]) -> Facts:
    job = get_row(jobs, index)
    request = job.request
    profile = get_row(world.profiles, request.model)
    ideal_run_time = profile.ideal_run_time(world.cluster, request.batch_size, request.gpus)
    scaling = jnp.ones(1, jnp.float32)
    if world.num_sizes > 1:
        sizes = jnp.minimum(request.min_gpus + jnp.arange(world.num_sizes), request.max_gpus)
        run_times = profile.ideal_run_time(world.cluster, request.batch_size, sizes)
        scaling = snap_to_one(ideal_run_time / run_times)
    return Facts(index, job.submit, request, profile, ideal_run_time, scaling)


def _arriving(world: World, jobs: Jobs, index: Int[Array, ""]) -> Slots:
    facts = _facts(world, jobs, index)
    return Slots(
        present=jnp.array(True),
        is_new=jnp.array(True),
        facts=facts,
        remaining=Split.of(get_row(jobs.duration, index)),
        gpus=jnp.int32(0),
        batch_size=facts.request.batch_size,
        pause_left=jnp.float32(0),
        account=empty_account(()),
    )


def empty_slots(world: World, jobs: Jobs, num_slots: int) -> Slots:
    """Filled with ones, not zeros, so that formulas stay finite in unused slots."""
    like = jax.eval_shape(_arriving, world, jobs, jnp.int32(0))
    slots: Slots = jax.tree.map(lambda x: jnp.ones((num_slots, *x.shape), x.dtype), like)
    nobody = jnp.zeros(num_slots, bool)
    return slots.replace(present=nobody, is_new=nobody, gpus=jnp.zeros(num_slots, jnp.int32))


def time_to_arrival(jobs: Jobs, arrived: Int[Array, ""], now: Split) -> Float[Array, ""]:
    return jnp.where(
        arrived < len(jobs.duration), get_row(jobs.submit, arrived).since(now), jnp.inf
    )


def admit(world: World, jobs: Jobs, state: State) -> State:
    """Gives the lowest free slots to the jobs that are due, for as long as there are any."""
    num_slots = len(state.slots.present)

    def is_due(carry: tuple[Array, Slots]) -> Array:
        arrived, _ = carry
        has_room = arrived - state.ended < num_slots
        return has_room & (time_to_arrival(jobs, arrived, state.now) <= 0)

    def admit_one(carry: tuple[Array, Slots]) -> tuple[Array, Slots]:
        arrived, slots = carry
        return arrived + 1, set_row(
            slots, first_true(~slots.present), _arriving(world, jobs, arrived)
        )

    arrived, slots = lax.while_loop(is_due, admit_one, (state.arrived, state.slots))
    return state.replace(arrived=arrived, slots=slots)


def retire(state: State, done: Bool[Array, " slots"]) -> State:
    """Files the accounts of the jobs that have ended, and frees their slots and GPUs."""
    slots = state.slots
    Carry = tuple[Array, Array, tuple[Split, Account]]

    def file_one(carry: Carry) -> Carry:
        slot, gpu_job, ledger = carry
        entry = (state.now, get_row(slots.account, slot))
        return (
            first_true(done & (jnp.arange(len(done)) > slot)),
            jnp.where(gpu_job == slot, IDLE, gpu_job),
            set_row(ledger, get_row(slots.facts.index, slot), entry),
        )

    _, gpu_job, (end, accounts) = lax.while_loop(
        lambda carry: carry[0] < len(done),
        file_one,
        (first_true(done), state.gpu_job, (state.end, state.accounts)),
    )
    count = jnp.sum(done, dtype=jnp.int32)
    return state.replace(
        ended=state.ended + count,
        slots=slots.replace(present=slots.present & ~done, gpus=jnp.where(done, 0, slots.gpus)),
        gpu_job=gpu_job,
        rates_stale=state.rates_stale | (count > 0),
        end=end,
        accounts=accounts,
    )
