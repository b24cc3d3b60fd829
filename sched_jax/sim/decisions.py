"""Showing the state to a policy, checking its answer and carrying it out."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from ..errors import PolicyError
from ..ops.rows import get_row, select
from ..ops.segments import segment_reduce
from .interface import IDLE, Decision, Observation
from .state import Fault, Slots, State, World

OVERCOMMITTED = -2  # a placer puts this in `gpu_job` when it is asked for too many GPUs
_GAINED = 2**16


def observe(world: World, state: State) -> Observation:
    slots = state.slots
    age = state.now.since(slots.facts.submit)
    return Observation(
        cluster=world.cluster,
        now=state.now.high,
        gpu_job=state.gpu_job,
        link_load=state.rates.link_load,
        present=slots.present,
        is_new=slots.is_new,
        arrival_rank=slots.facts.index,
        request=slots.facts.request,
        age=age,
        gpus=slots.gpus,
        batch_size=slots.batch_size,
        speed=jnp.where(slots.gpus > 0, state.rates.speed, 0),
        pause_left=slots.pause_left,
        restarts=jnp.maximum(slots.account.starts - 1, 0),
        run_time=slots.account.run_time.high,
        gpu_time=slots.account.gpu_time,
        remaining=slots.remaining.high,
        scaling=slots.facts.scaling,
        gpu_speed=slots.facts.profile.gpu_speed,
    )


def _check_form(state: State, decision: Decision) -> None:
    if not isinstance(decision, Decision):
        raise PolicyError(f"returned {type(decision).__name__} in place of a Decision")
    gpu_job = decision.gpu_job
    if gpu_job.shape != state.gpu_job.shape or not jnp.issubdtype(gpu_job.dtype, jnp.integer):
        raise PolicyError(
            f"gpu_job must be integers of shape {state.gpu_job.shape}, "
            f"not {gpu_job.dtype} of shape {gpu_job.shape}"
        )
    if decision.batch_size is not None and decision.batch_size.shape != state.slots.gpus.shape:
        raise PolicyError("batch_size must have one entry for each slot")
    if jnp.ndim(decision.wake_after) != 0:
        raise PolicyError("wake_after must be a single number")
    if decision.gpu_stage is not None or decision.server_job is not None:
        raise PolicyError("assigned pipeline stages or parameter servers, but no job has any")


def _find_fault(
    world: World, slots: Slots, decision: Decision, gpus: Int[Array, " slots"]
) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """The first thing wrong with a decision, and the job that it concerns."""
    request, profile, gpu_job = slots.facts.request, slots.facts.profile, decision.gpu_job
    by_slot = jnp.where((gpus < request.min_gpus) | (gpus > request.max_gpus), Fault.GPU_COUNT, 0)
    if decision.batch_size is not None:
        batch = decision.batch_size
        in_range = (batch >= profile.min_batch) & (batch <= profile.max_batch)
        by_slot = jnp.where(in_range | (batch == request.batch_size), by_slot, Fault.BATCH_SIZE)
    by_slot = jnp.where(gpus > 0, jnp.where(slots.present, by_slot, Fault.ABSENT_JOB), 0)
    by_gpu = jnp.where((gpu_job < IDLE) | (gpu_job >= len(gpus)), Fault.ABSENT_JOB, 0)
    by_gpu = jnp.where(~world.cluster.has_gpu & (gpu_job != IDLE), Fault.ABSENT_GPU, by_gpu)
    by_gpu = jnp.where(gpu_job == OVERCOMMITTED, Fault.OVERCOMMITTED, by_gpu)
    # One reduction finds both the worst fault and its slot.
    fault, slot = jnp.divmod(jnp.max(by_slot * len(gpus) + jnp.arange(len(gpus))), len(gpus))
    fault = jnp.where(by_gpu.max() > 0, by_gpu.max(), fault)
    fault = jnp.where(jnp.isnan(decision.wake_after), Fault.NOT_A_NUMBER, fault)
    return fault.astype(jnp.int32), get_row(slots.facts.index, slot)


def apply(world: World, state: State, decision: Decision) -> State:
    _check_form(state, decision)
    slots, account = state.slots, state.slots.account
    gpu_job = decision.gpu_job.astype(jnp.int32)
    # One pass counts each job's GPUs, in the low bits, and the ones new to it, in the high bits.
    tally = jnp.where(gpu_job != state.gpu_job, 1 + _GAINED, 1).astype(jnp.uint32)
    tally = segment_reduce("add", tally.ravel(), gpu_job.ravel(), len(slots.gpus))
    gpus = (tally % _GAINED).astype(jnp.int32)
    changed = (gpus != slots.gpus) | (tally >= _GAINED)
    starts = changed & (gpus > 0)

    batch_size = slots.batch_size
    if decision.batch_size is not None:
        batch_size = jnp.where(gpus > 0, decision.batch_size, batch_size).astype(jnp.float32)
    fault, culprit = _find_fault(world, slots, decision, gpus)
    return state.replace(
        slots=slots.replace(
            is_new=jnp.zeros_like(slots.is_new),
            gpus=gpus,
            batch_size=batch_size,
            pause_left=jnp.where(changed, starts * world.physics.pause, slots.pause_left),
            account=account.replace(
                start=select(account.starts == 0, state.now, account.start),
                starts=account.starts + starts,
            ),
        ),
        gpu_job=gpu_job,
        rates_stale=state.rates_stale | jnp.any(changed | (batch_size != slots.batch_size)),
        wake_after=jnp.asarray(decision.wake_after, jnp.float32),
        decisions=state.decisions + 1,
        fault=fault,
        culprit=culprit,
    )
