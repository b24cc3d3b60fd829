"""The energy that a cluster's GPUs draw."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from ...backend.rows import gather
from ...backend.split import Split
from ..interface import Observation
from .base import Effect

_KWH_PER_JOULE = 1 / 3.6e6  # a factor, since XLA rounds a division differently in a batch


class Energy(Effect):
    """Adds up the GPUs' power. Watts are whole numbers, so that no order of addition matters."""

    busy_watts: Int[Array, "models types"]
    idle_watts: Int[Array, " types"]

    def init(self, seen: Observation, key: PRNGKeyArray) -> Split:
        return Split.of(0.0)

    def accrue(self, memory: Split, seen: Observation, seconds: Float[Array, ""]) -> Split:
        kind, model = seen.cluster.gpu_type[:, None], gather(seen.request.model, seen.gpu_job)
        busy = gather(self.busy_watts.ravel(), model * len(self.idle_watts) + kind)
        if seen.pairs is not None:  # a shared GPU draws as much as its hungrier job would alone
            second = seen.pairs.gpu_partner
            cell = gather(seen.request.model, second) * len(self.idle_watts) + kind
            busy = jnp.maximum(busy, gather(self.busy_watts.ravel(), cell) * (second >= 0))
        idle = seen.cluster.has_gpu * gather(self.idle_watts, kind)
        watts = jnp.where(seen.gpu_job >= 0, busy, idle).sum()
        if seen.packing is not None:  # a share draws that share of what a whole GPU would add
            at = seen.packing.share_at
            own = gather(seen.cluster.gpu_type, at // seen.gpu_job.shape[1])
            more = gather(self.busy_watts.ravel(), seen.request.model * len(self.idle_watts) + own)
            more = seen.request.in_gpus(more - gather(self.idle_watts, own))
            watts += jnp.where(at >= 0, jnp.round(more).astype(jnp.int32), 0).sum()
        return memory.plus(watts * seconds)

    def metrics(self, memory: Split) -> dict[str, Array]:
        return {"energy_kwh": memory.high * _KWH_PER_JOULE}
