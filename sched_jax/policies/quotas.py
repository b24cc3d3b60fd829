"""Tenants' quotas, which hold under any policy since they decide which jobs it is shown.

A job is guaranteed if it fits its tenant's quota, in the policy's own `order`. The others borrow
what is left over, and lose it when a guaranteed job needs it.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from ..ops.pytree import PyTreeNode
from ..ops.rows import gather, get_row, set_row
from ..ops.segments import segment_reduce
from ..sim.interface import IDLE, Observation, Policy
from .queue import Queue


class Admitted(PyTreeNode):
    queue: Queue
    shown: Bool[Array, " slots"]
    awaited: Bool[Array, " slots"]  # the guaranteed jobs, if others are held back until they start


class Quotas(PyTreeNode):
    gpus: Int[Array, " tenants"]
    borrow: bool

    def init(self, observation: Observation) -> Admitted:
        nobody = jnp.zeros(observation.num_slots, bool)
        return Admitted(Queue.empty(observation.num_slots), nobody, nobody)

    def admit(
        self, before: Admitted, policy: Policy, memory: object, observation: Observation
    ) -> tuple[Admitted, Observation]:
        """Gives the observation in which only the admitted jobs are present."""
        services, request, running = policy.services(), observation.request, observation.gpus > 0
        claim = request.min_gpus if services.resizes else request.gpus
        order = policy.order(memory, observation)
        order = jnp.where(running & ~jnp.asarray(services.preempts), -jnp.inf, order)
        queue = before.queue.sorted(observation.present, order, observation.arrival_rank)
        guaranteed = self._guaranteed(queue, claim, observation)

        spare = observation.cluster.num_gpus - jnp.where(guaranteed, claim, 0).sum()
        fits = queue.fill(jnp.where(guaranteed, 0, claim), spare) > 0
        # A policy that never preempts cannot harm the guaranteed jobs once they run. It then sees
        # all the others, and chooses among them by itself.
        must_wait = jnp.any(guaranteed & ~running) & ~jnp.asarray(services.preempts)
        borrows = jnp.where(services.preempts, fits, ~must_wait | (fits & running))
        shown = observation.present & (guaranteed | (borrows & self.borrow))
        most = self._allowances(shown, claim, observation) if services.resizes else claim
        holds_back = must_wait & self.borrow & jnp.any(observation.present & ~shown)
        admitted = Admitted(queue, shown, guaranteed & holds_back)
        return admitted, _showing(observation, shown, before.shown, most)

    def is_due_again(self, admitted: Admitted, gpus: Int[Array, " slots"]) -> Bool[Array, ""]:
        """Says whether the jobs that were held back may be shown, once jobs have these GPUs."""
        return admitted.awaited.any() & ~jnp.any(admitted.awaited & (gpus == 0))

    def _guaranteed(self, queue: Queue, claim: Array, observation: Observation) -> Array:
        tenants = observation.request.tenant
        assert tenants is not None

        def admit(position: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            left, guaranteed = carry
            slot = get_row(queue.order, position)
            tenant, gpus = get_row((tenants, claim), slot)
            room = get_row(left, tenant)
            left = set_row(left, tenant, jnp.where(gpus <= room, room - gpus, room))
            return left, set_row(guaranteed, slot, gpus <= room)

        start = (self.gpus, jnp.zeros(observation.num_slots, bool))
        guaranteed: Array = lax.fori_loop(0, queue.length, admit, start)[1]
        return guaranteed

    def _allowances(self, shown: Array, claim: Array, observation: Observation) -> Array:
        """Shares out each tenant's further GPUs among its jobs, by how far each could grow."""
        tenant = observation.request.tenant
        assert tenant is not None
        room = observation.request.max_gpus - claim
        claimed, wanted = (
            segment_reduce("add", jnp.where(shown, gpus, 0), tenant, len(self.gpus))
            for gpus in (claim, room)
        )
        own = jnp.clip(self.gpus - claimed, 0, wanted)
        spare = jnp.maximum(observation.cluster.num_gpus - (claimed + own).sum(), 0) * self.borrow
        further = own + _share(spare, wanted - own, (wanted - own).sum())
        return claim + _share(gather(further, tenant), room, gather(wanted, tenant))


def _share(total: Array, part: Array, whole: Array) -> Array:
    """Gives a part's share of the total, rounded down, but never more than the part."""
    exact = total.astype(jnp.float32) * part / jnp.maximum(whole, 1)
    return jnp.minimum((exact + 1e-3).astype(jnp.int32), part)


def _showing(seen: Observation, shown: Array, shown_before: Array, most: Array) -> Observation:
    """Hides the jobs that are not shown, and frees the GPUs of those that hold too many."""
    keeps, request = shown & (seen.gpus <= most), seen.request

    def kept(holder: Array) -> Array:
        return jnp.where(gather(keeps, holder), holder, IDLE)

    servers = seen.servers and seen.servers.replace(
        server_job=kept(seen.servers.server_job), count=seen.servers.count * keeps
    )
    return seen.replace(
        present=shown,
        is_new=shown & (seen.is_new | ~shown_before),  # the policy may have forgotten the job
        request=request.replace(gpus=jnp.minimum(request.gpus, most), max_gpus=most),
        gpu_job=kept(seen.gpu_job),
        gpus=seen.gpus * keeps,
        speed=seen.speed * keeps,
        servers=servers,
    )
