"""The table of jobs that the engine reads in order of submission."""

from types import ModuleType
from typing import Any

from jax import Array
from jaxtyping import Bool, Float, Int

from ..backend.pytree import PyTreeNode
from ..backend.split import Split
from .curves import Curve
from .resources import MILLI, Resources
from .servers import ServerRequest

MAX_JOBS = 5_000_000
MAX_SECONDS = 1e9  # of a duration, and from the first submission to the last: 31 years
MIN_SECONDS = 1e-3  # of a duration
TARGET_PER_DURATION = 2.0
UNSET = -1  # the preferred level of a job that names no level


class LevelRequest(PyTreeNode):
    """How close together a job's GPUs must be. The nodes are level 0, and the racks level 1."""

    required: Int[Array, "*jobs"]  # one domain of this level must hold the whole job
    preferred: Int[Array, "*jobs"]  # which only the placer `kueue` heeds
    pod_gpus: Int[Array, "*jobs"]  # it has a multiple of this on each node
    slice_level: Int[Array, "*jobs"]
    slice_gpus: Int[Array, "*jobs"]  # and a multiple of this in each domain of `slice_level`

    @staticmethod
    def of(
        xp: ModuleType, gpus: Any, has_pods: Any, levels: tuple[Any, Any, Any], pod: Any, size: Any
    ) -> "LevelRequest":
        """Keeps the pods, and the slices of `size` pods, into which each job divides evenly.

        `levels` are the required, the preferred and the slices'. `xp` is NumPy or JAX's own.
        """
        required, preferred, slice_level = levels

        def piece(wanted: Any, otherwise: Any) -> Any:
            wanted = xp.clip(wanted, 1, xp.maximum(gpus, 1))
            return xp.where(has_pods & (gpus % wanted == 0), wanted, otherwise)

        pod = piece(pod, 1)
        sliced = piece(pod * size, pod)
        slice_level = xp.minimum(slice_level, required) * (sliced > pod)
        columns = (required, preferred, pod, slice_level, sliced)
        return LevelRequest(*(xp.asarray(column, xp.int32) for column in columns))


class NodeRequest(PyTreeNode):
    """On which nodes a job may run, and on how many. The engine refuses a decision that breaks it.

    Most jobs have one choice of nodes. A job that lists several partitions has a choice for each,
    and all its nodes must be in the same one. A shorter list of choices repeats its last.
    """

    sets: Int[Array, "*jobs choices"]  # rows of `Cluster.node_sets`; row 0 has every node
    count: Int[Array, "*jobs"]  # it runs on just so many nodes; 0: on any number
    # The most that placers give it on one node: its GPUs over its count, if the nodes allow that.
    gpus_per_node: Int[Array, "*jobs"]
    exclusive: Bool[Array, "*jobs"]  # no other job may be on its nodes, even if GPUs are left
    levels: LevelRequest | None = None


class Request(PyTreeNode):
    """What a job's owner tells the scheduler."""

    gpus: Int[Array, "*jobs"]
    min_gpus: Int[Array, "*jobs"]
    max_gpus: Int[Array, "*jobs"]  # equal to `min_gpus` for a rigid job
    model: Int[Array, "*jobs"]  # index into the scenario's models
    batch_size: Float[Array, "*jobs"]
    adaptive: Bool[Array, "*jobs"]  # whether it can tune its own batch size
    priority: Float[Array, "*jobs"]
    target: Float[Array, "*jobs"]  # the JCT at which half of the utility is lost
    user: Int[Array, "*jobs"]
    group: Int[Array, "*jobs"]  # recurring jobs share one
    servers: ServerRequest | None = None  # None: the workers form a ring
    # Each is None in a scenario that lacks it. A job without a limit or deadline has infinity.
    time_limit: Float[Array, "*jobs"] | None = None  # seconds for which it may hold GPUs
    deadline: Float[Array, "*jobs"] | None = None  # seconds from its submission
    tenant: Int[Array, "*jobs"] | None = None
    nodes: NodeRequest | None = None  # None: every job may run on any nodes
    # These three and `user` are indices into the lists of `Workload.names`. The partitions are in
    # the order of `nodes.sets`, with -1 for an unknown one. They are None unless there are several.
    partition: Int[Array, "*jobs choices"] | None = None
    account: Int[Array, "*jobs"] | None = None
    qos: Int[Array, "*jobs"] | None = None
    resources: Resources | None = None  # None: whole GPUs are all that any job needs

    def in_gpus(self, counts: Any) -> Any:
        """Scales a count of GPUs for each job, so that a share of one counts as a fraction."""
        return counts if self.resources is None else counts * (self.resources.gpu_milli / MILLI)

    def sizes(self, resizes: bool) -> tuple[Int[Array, "*jobs"], Int[Array, "*jobs"]]:
        """Gives the fewest and the most GPUs of each job, under a policy that resizes or not."""
        return (self.min_gpus, self.max_gpus) if resizes else (self.gpus, self.gpus)


class Jobs(PyTreeNode):
    """One replica's jobs, in order of submission."""

    submit: Split  # seconds from the first submission
    duration: Float[Array, "*jobs"]  # seconds on the requested GPUs, ideally placed
    request: Request
    origin: Int[Array, "*jobs"]  # the row of the trace, or of the job mix, that it was drawn from
    has_target: Bool[Array, "*jobs"]  # if not, the request's target follows from the duration
    curve: Curve | None = None
    epoch: Float[Array, "*jobs"] | None = None  # seconds of `duration` in one epoch of the curve
    predicted: Float[Array, "*jobs"] | None = None  # its duration, by the run's predictor
