"""The state of one simulated cluster."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int, UInt32

from ..backend.pytree import PyTreeNode
from ..backend.split import Split
from ..cluster.cluster import Cluster
from ..workload.curves import Curve
from ..workload.jobs import Jobs, Request
from ..workload.pacing import Pacing
from ..workload.resources import TypicalJobs
from .effects.base import Effect, Interference, Rounds, Shifting
from .interface import Decision, Observation, Policy, Services
from .occupancy import Occupancy
from .physics import Physics
from .placed import PlacedSteps, Placement

P = TypeVar("P")
INSTANT = 1e-3  # events closer than this, in seconds, happen together
ROUNDING = 1e-6  # of a time that is kept in float32
INTERFERENCE = "physics.interference"  # the name of that effect


class Pairing(PyTreeNode):
    """A model's speed on a GPU that it shares with another, over its speed alone; 0 if unfit."""

    speed: Float[Array, "types models models"]
    later: Float[Array, "types models models"] | None = None  # after the world's shift


class World(PyTreeNode):
    """Holds the cluster and its rules, which all replicas share."""

    cluster: Cluster
    job_model: "JobModel[Any]" = struct.field(pytree_node=False)
    profiles: Any  # by model, of the kind that the job model reads
    physics: Physics
    num_sizes: int = struct.field(pytree_node=False)  # GPU counts in the widest elastic range
    knowledge: "Knowledge" = struct.field(default_factory=lambda: Knowledge())
    seats: int = struct.field(pytree_node=False, default=0)  # for parameter servers, on a node
    models: tuple[str, ...] = struct.field(pytree_node=False, default=())  # their names
    # Speed alone over speed beside another model, less 1. No policy is shown it.
    excess: Float[Array, "models models"] | None = None
    shift: tuple[Interference, float] | None = None  # what replaces that in mid-run, and when
    stand_in: "StandIn | None" = None  # gives the speeds in place of the network and the effects
    own_effects: Mapping[str, Effect] = struct.field(default_factory=dict)  # the user's
    production: Mapping[str, Effect] = struct.field(default_factory=dict)  # failures and energy
    quotas: "Arbiter | None" = None
    time_scale: float = 1.0  # as policies are shown it
    num_tenants: int = struct.field(pytree_node=False, default=0)
    pairing: Pairing | None = None  # None if no two jobs can share a GPU. No policy is shown it.
    packer: "Mediator | None" = None  # None unless jobs have `request.resources`

    @property
    def effects(self) -> dict[str, Effect]:
        """The effects that the physics call for, and then the user's, by name."""
        built_in: dict[str, Effect] = {}
        if self.physics.round is not None:
            built_in["physics.round"] = Rounds(self.physics.round)
        if self.excess is not None:
            first = Interference(self.excess, self.physics.interference)
            built_in[INTERFERENCE] = Shifting(first, *self.shift) if self.shift else first
        return built_in | dict(sorted(self.production.items()) + sorted(self.own_effects.items()))

    @property
    def has_added_effects(self) -> bool:
        """Whether it has effects beyond its physics, which may have events and metrics."""
        return bool(self.production or self.own_effects)

    @property
    def has_own_parts(self) -> bool:
        """Whether a user's code has a say in the jobs' speeds."""
        return bool(self.own_effects) or hasattr(self.profiles, "formula")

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
    # The next two are the faults of a user's effect or step-time model, not of the policy.
    EVENT_TIME = 11
    SPEED = 12
    WRONG_NODE = 13
    NODE_COUNT = 14
    SHARED_NODE = 15
    WRONG_PAIR = 16
    WRONG_KIND = 17
    GPU_FULL = 18


class Rates(PyTreeNode):
    """What holds from one change of allocation to the next."""

    speed: Float[Array, " slots"]  # seconds of `duration` done each second
    node_bytes: Float[Array, " slots"]  # sent across nodes each second
    rack_bytes: Float[Array, " slots"]
    nodes: Int[Array, " slots"]
    slowness: Float[Array, " slots"]  # of a job's slowest GPU, against the cluster's fastest
    link_load: Float[Array, " links"]
    upper_bytes: tuple[Float[Array, " slots"], ...] = ()  # across each level above the racks
    is_paired: Bool[Array, " slots"] | None = None  # None if no job can be

    def scaled(self, factor: Float[Array, " slots"]) -> "Rates":
        """Multiplies each job's speed, and with it its traffic."""
        return self.replace(
            speed=self.speed * factor,
            node_bytes=self.node_bytes * factor,
            rack_bytes=self.rack_bytes * factor,
            upper_bytes=tuple(rate * factor for rate in self.upper_bytes),
        )


class Account(PyTreeNode):
    """What has happened to a job; final once it has ended."""

    start: Split
    run_time: Split  # seconds for which it held GPUs
    starts: Int[Array, "*jobs"]  # the first start, and each resumption, resize or move
    gpu_time: Float[Array, "*jobs"]
    node_bytes: Float[Array, "*jobs"]
    rack_bytes: Float[Array, "*jobs"]
    killed: Bool[Array, "*jobs"] | None = None  # at its time limit; None where no job can be
    upper_bytes: tuple[Float[Array, "*jobs"], ...] = ()  # across each level above the racks


class Facts(PyTreeNode):
    """What is fixed about a job when it arrives."""

    index: Int[Array, "*slots"]  # in the job table
    submit: Split
    request: Request
    has_target: Bool[Array, "*slots"]
    duration: Float[Array, "*slots"]
    predicted: Float[Array, "*slots"] | None
    curve: Curve | None
    epoch: Float[Array, "*slots"] | None
    profile: Any  # its row of the world's profiles
    ideal_run_time: Float[Array, "*slots"]  # by the profile; speeds are relative to it
    scaling: Float[Array, "*slots sizes"]
    best_batch: Float[Array, "*slots sizes"] | None  # None unless the policy lets jobs adapt
    traffic: Float[Array, "*slots"]


class Slots(PyTreeNode):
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


class Arbiter(Protocol):
    """Stands between the engine and a policy, which it may ask several times. It is a pytree."""

    @property
    def gpus(self) -> Int[Array, " tenants"]: ...

    def init(self, observation: Observation) -> Any: ...

    def decide(
        self, ask: Any, services: Services, memory: Any, before: Any, seen: Observation
    ) -> tuple[Any, Any, Decision]: ...


class Mediator(Protocol):
    """Stands before a policy that knows only whole GPUs, and before any quotas. It is a pytree."""

    @property
    def typical(self) -> TypicalJobs: ...

    @property
    def has_small_jobs(self) -> bool: ...

    def view(self, seen: Observation) -> Observation: ...

    def decide(
        self, ask: Any, policy: Policy, quotas: Any, memory: Any, rationing: Any, seen: Observation
    ) -> tuple[Any, Any, Decision]: ...


class Ledger(PyTreeNode):
    """Where the small jobs are, what all jobs take of each node, and how well they are packed."""

    share_at: Int[Array, " slots"]
    occupancy: Occupancy
    fragments: Int[Array, " nodes"]  # thousandths of a GPU
    is_stale: Bool[Array, " nodes"]  # its fragments must be counted again
    most_allocated: Int[Array, ""]  # thousandths of a GPU
    fragment_time: Split  # GPU-seconds


class EffectState(PyTreeNode):
    memory: Any
    events: Int[Array, ""]  # so far
    key_data: UInt32[Array, " words"]


class State(PyTreeNode):
    now: Split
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
    effects: dict[str, EffectState] = struct.field(default_factory=dict)
    # Each is None unless an effect needs it.
    available: Bool[Array, "nodes bays"] | None = None
    may_decide: Bool[Array, ""] | None = None
    rationing: Any = None  # the memory of the world's quotas
    # Both are None unless the policy may pair jobs. A GPU with one holder has it in `gpu_job`.
    gpu_partner: Int[Array, "nodes bays"] | None = None
    max_pair_gpus: Int[Array, ""] | None = None
    ledger: Ledger | None = None  # None unless jobs have `request.resources`

    def outcome(self) -> "State":
        """Drops the large parts that no metric reads."""
        return self.replace(slots=None, rates=None, memory=None, beliefs=None, rationing=None)


def usable_cluster(world: World, state: State) -> Cluster:
    """Gives the cluster without the GPUs, CPUs and memory that effects have taken away."""
    cluster = world.cluster
    if state.available is None:
        return cluster
    is_up = state.available.any(axis=1)
    cluster = cluster.with_gpus(cluster.has_gpu & state.available)
    return cluster.replace(cpus=cluster.cpus * is_up, memory_gb=cluster.memory_gb * is_up)


def empty_account(world: World, shape: tuple[int, ...]) -> Account:
    zero, none = jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32)
    killed = none > 0 if world.physics.kill_at_limit else None
    upper = (zero,) * len(world.cluster.topology.upper_levels)
    return Account(Split.of(zero), Split.of(zero), none, zero, zero, zero, killed, upper)


class Knowledge(PyTreeNode):
    """The oracle, which hides nothing. Estimators override all three methods."""

    def init(self, world: World, state: State) -> Any:
        """Beliefs about an empty cluster; they are resized with the window, like a memory."""
        return ()

    def learn(self, world: World, state: State) -> Any:
        """The beliefs, given what has become observable since the last decision."""
        return state.beliefs

    def show(self, state: State, truth: Observation) -> Observation:
        return truth


@dataclass(frozen=True)
class JobModel(Generic[P]):
    """The questions that the engine asks about jobs whose profile is a `P`."""

    has_stages: ClassVar[bool] = False

    def on_arrival(self, world: World, services: Services, facts: Facts, profile: P) -> Facts:
        """Fills in one job's ideal run time, its traffic and its speeds at other sizes."""
        raise NotImplementedError

    def ideal_run_time(self, world: World, slots: Slots, profile: P) -> Float[Array, " slots"]:
        """Gives each job's run time at its present size, if it were alone and ideally placed."""
        raise NotImplementedError

    def steps(self, world: World, slots: Slots, profile: P, placement: Placement) -> PlacedSteps:
        """Describes each job's training step where it is placed, for the network to time."""
        raise NotImplementedError

    def roles(self, world: World, state: State, profile: P) -> dict[str, Any]:
        """Gives the fields of an observation that only this kind of job has."""
        return {}

    def takes_batch(self, profile: P, batch: Float[Array, " slots"]) -> Bool[Array, "*slots"]:
        """Says whether a policy may give each job this batch size in place of its request."""
        return jnp.array(False)

    def retimed(self, world: World, pacing: Pacing, jobs: Jobs) -> tuple[P, Float[Array, " jobs"]]:
        """Gives the profiles and the jobs' durations after the world's bandwidths have changed."""
        return world.profiles, jobs.duration
