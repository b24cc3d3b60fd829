"""What one file says of a cluster."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd


@dataclass
class Description:
    path: Path | str  # or the key that gave it
    format: str
    keys: dict[str, Any] = field(default_factory=dict)  # `cluster.` keys that hold for all nodes
    # By node name: any `cluster.` keys that differ, and `switches`, from the top down to the rack.
    nodes: pd.DataFrame | None = None
    measured_gbps: pd.DataFrame | None = None  # with a RangeIndex if the nodes have no names
    notes: list[str] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)  # for `inspect`
