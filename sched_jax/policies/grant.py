"""How many GPUs each job gets, before a placer says which."""

import math

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ..backend.pytree import PyTreeNode
from ..placement.admission import PINNED, Plan, admit, admit_and_fill
from ..placement.kueue import placer_named
from ..placement.packing import pack_in_order
from ..placement.place import place_admitted
from ..placement.placers import ModelPlacer, NamedPlacer
from ..placement.seating import Seating
from ..sim.interface import Observation
from .queue import Queue


class Grant(PyTreeNode):
    """A policy's counts of GPUs. The last two fields matter only if jobs have `request.nodes`."""

    gpus: Int[Array, " slots"]
    gpu_type: Int[Array, " slots"] | None = None
    wake_after: Float[Array, ""] | float = math.inf
    queue: Queue | None = None  # the order in which jobs are fitted; None: by arrival
    plan: Plan | None = None  # if the counts are known to fit the jobs' nodes

    @staticmethod
    def in_order(
        observation: Observation,
        queue: Queue,
        free: Int[Array, ""] | int,
        *,
        kept: Int[Array, " slots"] | None = None,
        blocking: bool = False,
        placer: str | NamedPlacer | ModelPlacer = "topology",
        preempts: bool = True,
    ) -> "Grant":
        """Gives each job of a queue, in turn, its whole request or nothing.

        Jobs outside the queue have `kept` their GPUs, and `free` counts all the others. A job that
        does not fit is passed over or, if `blocking`, holds up those that want the same nodes.
        Where the observation has `packing`, what fits depends on the `placer`. If no job of the
        queue runs, `preempts=False` spares some compiling.
        """
        wanted = observation.request.gpus
        if observation.packing is not None:
            seating = pack_in_order(
                observation,
                Seating.of(observation),
                queue.positions(),  # which are `PINNED` outside the queue
                wanted * queue.members,
                placer_named(placer) if isinstance(placer, str) else placer,
                blocking=blocking,
                displaces=preempts,
            )
            plan = Plan(seating.gpus, seating.gpu_job, share_at=seating.share_at)
            return Grant(plan.gpus, plan=plan)
        if observation.request.nodes is None:
            gpus = queue.fill(wanted, free, blocking=blocking)
            return Grant(gpus if kept is None else kept + gpus)
        wanted = jnp.where(queue.members, wanted, 0 if kept is None else kept)
        rank = jnp.where(queue.members, queue.positions(), PINNED)
        plan = admit(observation, rank, wanted, wanted, blocking=blocking)
        return Grant(plan.gpus, plan=plan)

    def admitted(self, observation: Observation, smallest: Int[Array, " slots"]) -> "Grant":
        """Fits the counts to the jobs' nodes, and fills the GPUs that this leaves idle."""
        if self.plan is not None:
            return self
        rank = observation.arrival_rank if self.queue is None else self.queue.positions()
        plan = admit_and_fill(observation, self.gpus, self.gpu_type, rank, smallest)
        return Grant(plan.gpus, plan.gpu_type, self.wake_after, plan=plan.replace(gpu_type=None))

    def placed(
        self,
        observation: Observation,
        placer: str | NamedPlacer | ModelPlacer,
        migrations: int = 0,
        migration_cost: float = 0.0,
    ) -> Int[Array, "nodes bays"]:
        gpus = jnp.where(observation.present, self.gpus, 0).astype(jnp.int32)
        return place_admitted(
            observation, gpus, placer, self.gpu_type, self.plan, migrations, migration_cost
        )
