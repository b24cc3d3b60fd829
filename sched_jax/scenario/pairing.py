"""Chooses the measured speeds of pairs for a scenario's models and GPU types."""

import jax
import numpy as np

from ..sim.state import Pairing, World
from ..workload import catalog
from ..workload.profile import Profile
from ..workload.sources import Workload


def pairing_of(world: World, workload: Workload, table: str, later: str | None) -> Pairing | None:
    """Gives None if no two of the jobs can share a GPU.

    `table` names the measurements that stand for a V100's, and `later` those after a shift.
    """

    def speeds(for_v100: str) -> np.ndarray:
        kinds = [for_v100 if kind == "v100" else kind for kind in world.cluster.gpu_types]
        return np.stack([catalog.pair_speeds(world.models, kind) for kind in kinds])

    if world.excess is None or not isinstance(world.profiles, Profile):
        return None
    used, first = np.unique(workload.table.request.model), speeds(table)
    if not first[:, used][:, :, used].any():
        return None
    after = None if world.shift is None else speeds(later or table)
    return Pairing(*jax.device_put((first, after)))
