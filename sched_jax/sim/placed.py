"""What the network and a job model tell each other about the jobs that are placed."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from jax import Array
from jaxtyping import Float, Int

from .rings import Rings


class Placement(NamedTuple):
    """Where the jobs' tasks are."""

    gpu_job: Int[Array, "nodes bays"]
    server_job: Int[Array, "nodes seats"] | None
    gpu_stage: Int[Array, "nodes bays"] | None
    balanced: bool  # whether a job's parameters are spread evenly over its servers
    rings: Rings
    nodes: Int[Array, " slots"]  # that each job spans, or 0 if it has only one


class StepTime(Protocol):
    @property
    def edge_bytes(self) -> Float[Array, " slots"]: ...

    def seconds(self, bandwidth: Float[Array, " slots"]) -> Float[Array, " slots"]: ...


class PlacedSteps(NamedTuple):
    """What a job model tells the network about each placed job."""

    step: StepTime
    num_steps: Float[Array, " slots"] | float = 1.0  # in the job's ideal run time
    slowness: Float[Array, " slots"] | float = 1.0  # as in `Rates`
    node_bytes: Float[Array, " slots"] | None = None  # in a step; None: the same over each NIC
    on_fixed_shares: Callable[[], Float[Array, " slots"]] | None = None  # the step's seconds
