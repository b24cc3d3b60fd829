"""Each node's place in the network, as read from a cluster's files."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float, Int


class Layout:
    """The switches above each node, and the bandwidths measured between nodes.

    The first row of `switches` numbers each node's rack, and each further row the next level up.
    """

    def __init__(
        self,
        switches: Int[np.ndarray, "levels nodes"] | None,
        measured_gbps: Float[np.ndarray, "nodes nodes"] | None,
        notes: Sequence[str],
        slurm_knobs: Mapping[str, object] | None = None,  # that `slurm.conf` sets
    ) -> None:
        self.slurm_knobs = dict(slurm_knobs or {})
        self.switches, self.measured_gbps, self.notes = switches, measured_gbps, tuple(notes)

    def __str__(self) -> str:
        arrays = (array for array in (self.switches, self.measured_gbps) if array is not None)
        return f"sha256:{hashlib.sha256(b''.join(a.tobytes() for a in arrays)).hexdigest()[:16]}"
