"""States that are rebuilt from an observation, in which a policy can simulate ahead."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int, PRNGKeyArray

from ..backend.lanes import select
from ..backend.rows import gather, get_row, update_rows
from ..backend.split import Split
from ..errors import InputError
from ..workload.generate import accumulate
from ..workload.jobs import MAX_SECONDS, MIN_SECONDS, Jobs
from ..workload.replay import Replay
from ..workload.sources import Source
from . import dispatch, engine
from .decisions import observe
from .interface import Decision, Observation, Policy, Services
from .state import Knowledge, Slots, State, World
from .window import arriving

SIZE_SIGMA = 0.5  # of the lognormal law of a job's work left, around an estimate of it
_PLANNING_STREAM = 2


class Given(Policy):
    """Answers with a decision that is made already, and leaves another policy's memory as it is."""

    decision: Decision
    runtime: Services

    def services(self) -> Services:
        return self.runtime

    def decide(
        self, memory: Any, observation: Observation, key: PRNGKeyArray
    ) -> tuple[Any, Decision]:
        return memory, self.decision


def rebuilt(
    world: World, source: Source, seen: Observation, policy: Policy, key: PRNGKeyArray
) -> tuple[Jobs, State]:
    """Implements `Sim.init_from`."""
    _check(world, source, seen)
    jobs_key, size_key, own_key = jax.random.split(jax.random.fold_in(key, _PLANNING_STREAM), 3)
    if type(world.knowledge) is not Knowledge:
        error = jnp.exp(SIZE_SIGMA * jax.random.normal(size_key, seen.remaining.shape))
    else:
        error = jnp.ones_like(seen.remaining)
    remaining = jnp.clip(seen.remaining * error, MIN_SECONDS, MAX_SECONDS)
    # The jobs that are present come first in the table, in their order of arrival.
    is_before = seen.present & (seen.arrival_rank < seen.arrival_rank[:, None])
    row = is_before.sum(axis=1, dtype=jnp.int32)
    jobs = _jobs(source, seen, row, remaining, jobs_key)
    state = engine.init(world, policy, jobs, own_key, seen.num_slots)
    state = state.replace(
        now=Split.of(seen.now),
        arrived=seen.present.sum(dtype=jnp.int32),
        slots=_slots(world, policy.services(), jobs, state.slots, seen, row, remaining),
        gpu_job=seen.gpu_job,
        gpu_stage=seen.stages and seen.stages.gpu_stage,
        server_job=seen.servers and seen.servers.server_job,
    )
    if state.gpu_partner is not None and seen.pairs is not None:
        state = state.replace(gpu_partner=seen.pairs.gpu_partner)
    if state.ledger is not None and seen.packing is not None:
        held = {"share_at": seen.packing.share_at, "occupancy": seen.packing.occupancy}
        state = state.replace(ledger=state.ledger.replace(**held))
    state = dispatch.start(world, state, own_key)
    if state.available is not None:
        state = state.replace(available=seen.cluster.has_gpu | ~world.cluster.has_gpu)
    if state.may_decide is not None:
        state = state.replace(may_decide=jnp.array(True))
    state = state.replace(rates=engine.rates_of(world, policy, state))
    return jobs, state.replace(memory=policy.init(observe(world, state, policy.services())))


def _check(world: World, source: Source, seen: object) -> None:
    if not isinstance(seen, Observation) or seen.present.ndim != 1:
        raise InputError("init_from takes one Observation; for a batch of them, use jax.vmap")
    like = jax.eval_shape(source.draw, jax.random.key(0), jnp.int32(1)).request
    if seen.gpu_job.shape != world.cluster.has_gpu.shape or seen.models != world.models:
        raise InputError("init_from needs a Sim with the nodes and the models of the observation")
    if len({jax.tree.structure(like), jax.tree.structure(seen.request)}) > 1:
        raise InputError("init_from needs a Sim whose jobs have the terms of the observed ones")
    if world.packer is not None and seen.packing is None:
        raise InputError(
            "where jobs need shares, CPUs or memory, only a policy that packs can plan"
        )
    if seen.pairs is not None and world.pairing is None:
        raise InputError("init_from needs a Sim whose jobs can pair, as the observed ones can")


def _jobs(
    source: Source,
    seen: Observation,
    row: Int[Array, " slots"],
    remaining: Array,
    key: PRNGKeyArray,
) -> Jobs:
    """Gives the jobs that are present and then new ones, as many in all as a replica has."""
    if isinstance(source, Replay):  # the trace itself is the true future
        source = source.replace(block=source.block or math.isqrt(source.num_jobs))
    drawn, count = source.draw(key, jnp.int32(1)), seen.present.sum()
    rows = jnp.arange(max(source.num_jobs, seen.num_slots))
    gaps = jnp.diff(drawn.submit.high, append=drawn.submit.high[-1] * (1 + 1 / source.num_jobs))
    drawn, gaps = gather((drawn, gaps), rows % source.num_jobs)
    later = accumulate(jnp.append(0, jnp.where(rows >= count, gaps, 0)))
    later = jax.tree.map(lambda part: part[1:], later).plus(seen.now + 2 * MIN_SECONDS)

    is_at = seen.present & (row == rows[:, None])
    slot = jnp.sum(is_at * jnp.arange(seen.num_slots), axis=1)
    request, age, progress, left, estimate = gather(
        (seen.request, seen.age, seen.progress, remaining, seen.remaining), slot
    )
    present = drawn.replace(
        submit=Split.of(seen.now - age),
        duration=progress + left,
        request=request,
        has_target=jnp.ones_like(drawn.has_target),
        epoch=drawn.curve and (progress + left) / drawn.curve.epochs,
        predicted=None if drawn.predicted is None else progress + estimate,
    )
    return jax.vmap(select)(rows < count, present, drawn.replace(submit=later))


def _slots(
    world: World,
    services: Services,
    jobs: Jobs,
    empty: Slots,
    seen: Observation,
    row: Int[Array, " slots"],
    remaining: Array,
) -> Slots:
    def admit(slot: Array, _: Slots) -> tuple[Array, Slots]:
        return slot, arriving(world, services, jobs, get_row(row, slot))

    slots = update_rows(seen.present, admit, empty)
    has_run = (seen.run_time > 0) | (seen.gpus > 0)
    account = slots.account.replace(
        start=Split.of(has_run * (seen.now - seen.run_time)),
        run_time=Split.of(seen.run_time),
        starts=seen.restarts + has_run,
        gpu_time=seen.gpu_time,
    )
    return slots.replace(
        remaining=Split.of(remaining),
        progress=seen.progress,
        servers=seen.servers and seen.servers.count,
        gpus=seen.gpus,
        batch_size=seen.batch_size,
        pause_left=seen.pause_left,
        account=account,
    )
