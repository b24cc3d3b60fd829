"""What the engine refuses in a decision."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ..backend.lanes import when
from ..backend.rows import gather, get_row, update_rows
from ..cluster.cluster import Cluster
from ..cluster.domains import Domains
from ..errors import PolicyError
from ..workload.jobs import NodeRequest
from ..workload.mapping import MAPPERS
from ..workload.servers import MAX_SERVERS, ServerRequest
from . import shares
from .changes import fold_changes
from .interface import IDLE, Decision
from .pairs import holders
from .stages import wrongly_staged
from .state import Fault, Slots, State, World, usable_cluster

OVERCOMMITTED = -2  # a placer puts this in `gpu_job` when it is asked for too many GPUs


def check_form(state: State, decision: Decision, mapper: str) -> None:
    if not isinstance(decision, Decision):
        raise PolicyError(f"returned {type(decision).__name__} in place of a Decision")
    if mapper not in MAPPERS:
        raise PolicyError(f"asks for the mapper {mapper!r}; choose from: {', '.join(MAPPERS)}")
    if decision.gpu_stage is not None and state.gpu_stage is None:
        raise PolicyError("assigned pipeline stages, but no job has any")
    if (decision.server_job is None) != (state.server_job is None):
        raise PolicyError("must give server_job if, and only if, the jobs have parameter servers")
    if decision.gpu_partner is not None and state.gpu_partner is None:
        raise PolicyError(
            "gave gpu_partner, though observation.pairs is None: either its services() lack "
            "pairs=True, or no two of these jobs were measured together on these GPUs"
        )
    for name in ("gpu_job", "gpu_partner", "gpu_stage", "server_job"):
        given, held = getattr(decision, name), getattr(state, name)
        if given is not None and (given.shape != held.shape or given.dtype.kind != "i"):
            raise PolicyError(
                f"{name} must be integers of shape {held.shape}, "
                f"not {given.dtype} of shape {given.shape}"
            )
    if decision.batch_size is not None and decision.batch_size.shape != state.slots.gpus.shape:
        raise PolicyError("batch_size must have one entry for each slot")
    if (at := decision.share_at) is not None and (
        at.shape != state.slots.gpus.shape or at.dtype.kind != "i"
    ):
        raise PolicyError("share_at must have one integer for each slot")
    if jnp.ndim(decision.wake_after) != 0:
        raise PolicyError("wake_after must be a single number")


def spare_resources(
    cluster: Cluster,
    request: ServerRequest,
    gpu_job: Int[Array, "nodes bays"],
    server_job: Int[Array, "nodes seats"],
) -> Float[Array, "nodes 2"]:
    """The CPUs and memory that each node's workers and servers leave over."""
    spare = jnp.stack([cluster.cpus, cluster.memory_gb], axis=1)
    for holder, needs in ((gpu_job, request.worker_needs), (server_job, request.server_needs)):
        spare -= jnp.where(holder[:, :, None] >= 0, gather(needs, holder), 0).sum(axis=1)
    return spare


def _worst_on_gpus(
    cluster: Cluster,
    gpu_job: Int[Array, "nodes bays"],
    before: Int[Array, "nodes bays"],
    num_slots: int,
) -> Int[Array, ""]:
    def worst(holder: Array, exists: Array) -> Array:
        by_gpu = jnp.where((holder < IDLE) | (holder >= num_slots), Fault.ABSENT_JOB, 0)
        by_gpu = jnp.where(~exists & (holder != IDLE), Fault.ABSENT_GPU, by_gpu)
        return jnp.where(holder == OVERCOMMITTED, Fault.OVERCOMMITTED, by_gpu).max()

    def add_block(so_far: Array, holder: Array, _: Array, exists: Array) -> Array:
        return jnp.maximum(so_far, worst(holder, exists)).astype(jnp.int32)

    if not cluster.is_fleet:
        return worst(gpu_job, cluster.has_gpu)
    no_fault: Array = jnp.int32(0)
    return fold_changes(add_block, no_fault, gpu_job, before, cluster.has_gpu)


def _against_node_limits(
    cluster: Cluster,
    request: NodeRequest,
    gpu_job: Int[Array, "nodes bays"],
    starts: Bool[Array, " slots"],
    share_at: Int[Array, " slots"] | None,
) -> Int[Array, " slots"]:
    """Gives the fault of each job that has new GPUs. The others were checked when they had."""
    node_sets = cluster.node_sets
    assert node_sets is not None

    def fault_of(slot: Array, _: object) -> tuple[Array, Array]:
        own, holds = get_row(request, slot), jnp.any(gpu_job == slot, axis=1)
        if share_at is not None:
            holds |= jnp.arange(len(holds)) == get_row(share_at, slot) // cluster.has_gpu.shape[1]
        is_shared = holds[:, None] & (gpu_job >= 0) & (gpu_job != slot)
        clashes = is_shared & (own.exclusive | gather(request.exclusive, gpu_job))
        if share_at is not None:
            is_beside = (share_at >= 0) & gather(holds, share_at // cluster.has_gpu.shape[1])
            clashes |= when(own.exclusive, is_beside.any, jnp.array(False))
        fault = jnp.where(clashes.any(), Fault.SHARED_NODE, 0)
        fault = jnp.where((own.count > 0) & (holds.sum() != own.count), Fault.NODE_COUNT, fault)
        sets = gather(node_sets, own.sets)
        if own.levels is not None:
            sets &= Domains.at(cluster, own.levels.required).total(holds) == holds.sum()
        return slot, jnp.where(jnp.all(sets | ~holds, axis=1).any(), fault, Fault.WRONG_NODE)

    return update_rows(starts, fault_of, jnp.zeros(len(starts), jnp.int32))


def find_fault(
    world: World, before: State, slots: Slots, decision: Decision, starts: Bool[Array, " slots"]
) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """What is wrong with the decision that led to `slots`, and the job that it concerns."""
    request, profile, gpus = slots.facts.request, slots.facts.profile, slots.gpus
    gpu_job, server_job = decision.gpu_job, decision.server_job
    cluster = usable_cluster(world, before)
    by_slot = jnp.where((gpus < request.min_gpus) | (gpus > request.max_gpus), Fault.GPU_COUNT, 0)
    if decision.batch_size is not None:
        allowed = slots.batch_size == request.batch_size
        allowed |= world.job_model.takes_batch(profile, slots.batch_size)
        by_slot = jnp.where(allowed, by_slot, Fault.BATCH_SIZE)
    if decision.gpu_stage is not None:
        wrong = wrongly_staged(slots, gpu_job, decision.gpu_stage)
        by_slot = jnp.where((by_slot == 0) & wrong, Fault.STAGE_COUNT, by_slot)
    if request.nodes is not None:
        places = holders(gpu_job, decision.gpu_partner)
        misplaced = _against_node_limits(cluster, request.nodes, places, starts, decision.share_at)
        by_slot = jnp.where(by_slot == 0, misplaced, by_slot)
    if decision.share_at is not None:
        wrong = shares.misplaced(cluster, slots, decision)
        by_slot = jnp.where(wrong > 0, wrong, by_slot)
    by_slot = jnp.where(gpus > 0, jnp.where(slots.present, by_slot, Fault.ABSENT_JOB), 0)
    overall = _worst_on_gpus(cluster, gpu_job.astype(jnp.int32), before.gpu_job, len(gpus))
    if decision.gpu_partner is not None:
        assert before.gpu_partner is not None
        second = _worst_on_gpus(cluster, decision.gpu_partner, before.gpu_partner, len(gpus))
        overall = jnp.maximum(overall, second)
    if server_job is not None:
        assert slots.servers is not None and request.servers is not None
        wrong = ((slots.servers > 0) != (gpus > 0)) | (slots.servers > MAX_SERVERS)
        by_slot = jnp.where(wrong, Fault.SERVER_COUNT, by_slot)
        spare = spare_resources(cluster, request.servers, gpu_job, server_job)
        overall = jnp.where(spare.min() < -1e-3, Fault.NODE_FULL, overall)
        stray = jnp.any((server_job < IDLE) | (server_job >= len(gpus)))
        overall = jnp.where(stray, Fault.ABSENT_JOB, overall)
    # One reduction finds both the worst fault and its slot.
    fault, slot = jnp.divmod(jnp.max(by_slot * len(gpus) + jnp.arange(len(gpus))), len(gpus))
    fault = jnp.where(overall > 0, overall, fault)
    fault = jnp.where(jnp.isnan(decision.wake_after), Fault.NOT_A_NUMBER, fault)
    return fault.astype(jnp.int32), get_row(slots.facts.index, slot)
