"""The state of one simulated cluster."""

import enum
from typing import Any, Protocol

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int, UInt32

from ..cluster.cluster import Cluster
from ..ops.split import Split
from ..workload.curves import Curve
from ..workload.jobs import Request
from ..workload.pipeline import Pipeline
from ..workload.profile import Profile
from ..workload.servers import ServerProfile
from .knowledge import Knowledge
from .physics import Physics


class World(struct.PyTreeNode):
    """What all replicas share."""

    cluster: Cluster
    profiles: Profile | ServerProfile | Pipeline  # by model
    physics: Physics
    num_sizes: int = struct.field(pytree_node=False)  # GPU counts in the widest elastic range
    knowledge: Knowledge = Knowledge()
    seats: int = struct.field(pytree_node=False, default=0)  # for parameter servers, on a node
    models: tuple[str, ...] = struct.field(pytree_node=False, default=())  # their names
    # Speed alone over speed beside another model, less 1. No policy is shown it.
    excess: Float[Array, "models models"] | None = None
    stand_in: "StandIn | None" = None  # gives the speeds in place of the network and of `excess`

    @property
    def is_elastic(self) -> bool:
        return self.num_sizes > 1 or self.seats > 0


class Fault(enum.IntEnum):
    NONE = 0
    ABSENT_JOB = 1
    ABSENT_GPU = 2
    OVERCOMMITTED = 3
    GPU_COUNT = 4
    BATCH_SIZE = 5
    NOT_A_NUMBER = 6
    STALLED = 7
    SERVER_COUNT = 8
    NODE_FULL = 9
    STAGE_COUNT = 10


class Rates(struct.PyTreeNode):
    """What holds from one change of allocation to the next."""

    speed: Float[Array, " slots"]  # seconds of `duration` done each second
    node_bytes: Float[Array, " slots"]  # sent across nodes each second
    rack_bytes: Float[Array, " slots"]
    nodes: Int[Array, " slots"]
    slowness: Float[Array, " slots"]  # of a job's slowest GPU, against the cluster's fastest
    link_load: Float[Array, " links"]


class Account(struct.PyTreeNode):
    """What has happened to a job; final once it has ended."""

    start: Split
    run_time: Split  # seconds for which it held GPUs
    starts: Int[Array, "*jobs"]  # the first start, and each resumption, resize or move
    gpu_time: Float[Array, "*jobs"]
    node_bytes: Float[Array, "*jobs"]
    rack_bytes: Float[Array, "*jobs"]


class Facts(struct.PyTreeNode):
    """What is fixed about a job when it arrives."""

    index: Int[Array, "*slots"]  # in the job table
    submit: Split
    request: Request
    has_target: Bool[Array, "*slots"]
    duration: Float[Array, "*slots"]
    predicted: Float[Array, "*slots"] | None
    curve: Curve | None
    epoch: Float[Array, "*slots"] | None
    profile: Profile | ServerProfile | Pipeline
    ideal_run_time: Float[Array, "*slots"]  # by the profile; speeds are relative to it
    scaling: Float[Array, "*slots sizes"]
    best_batch: Float[Array, "*slots sizes"] | None  # None unless the policy lets jobs adapt
    traffic: Float[Array, "*slots"]


class Slots(struct.PyTreeNode):
    """The window: the jobs that have arrived and not ended."""

    present: Bool[Array, " slots"]
    is_new: Bool[Array, " slots"]
    in_use: Bool[Array, " slots"]  # now or at the last decision, so memories may refer to it
    facts: Facts
    remaining: Split
    progress: Float[Array, " slots"]
    servers: Int[Array, " slots"] | None
    gpus: Int[Array, " slots"]
    batch_size: Float[Array, " slots"]
    pause_left: Float[Array, " slots"]
    account: Account


class StandIn(Protocol):
    """A learned model of the physics, as a pytree."""

    def rates(self, world: World, state: "State") -> Rates: ...


class State(struct.PyTreeNode):
    now: Split
    next_round: Split
    wake_after: Float[Array, ""]
    arrived: Int[Array, ""]
    ended: Int[Array, ""]
    slots: Slots
    gpu_job: Int[Array, "nodes bays"]
    gpu_stage: Int[Array, "nodes bays"] | None
    server_job: Int[Array, "nodes seats"] | None
    rates: Rates
    rates_stale: Bool[Array, ""]
    memory: Any  # the policy's
    beliefs: Any  # those of the knowledge
    noise_keys: UInt32[Array, "3 words"]
    key_data: UInt32[Array, " words"]
    decisions: Int[Array, ""]
    impatience: Int[Array, ""]  # grows with every step in which no job arrives or ends
    fault: Int[Array, ""]
    culprit: Int[Array, ""]  # the job that the fault concerns
    stranded_gpu_time: Split  # integral of the GPUs that are free on partly used nodes
    end: Split  # by job
    accounts: Account  # by job


def empty_account(shape: tuple[int, ...]) -> Account:
    zero = jnp.zeros(shape, jnp.float32)
    return Account(Split.of(zero), Split.of(zero), jnp.zeros(shape, jnp.int32), zero, zero, zero)
