"""Jobs from a file, before they meet a cluster."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ..errors import InputError


@dataclass(frozen=True, eq=False)
class Trace:
    """`jobs` has a row for each job, in order of submission; what the file omits is NaN or ''."""

    path: Path
    format: str
    jobs: pd.DataFrame
    skipped: dict[str, int]  # rows, by reason
    ignored_columns: tuple[str, ...]

    def reject(self, bad: np.ndarray, reason: str) -> None:
        """`reason` may name the job's columns in braces."""
        if bad.any():
            job = self.jobs[bad].sort_values("line").iloc[0]
            more = f" ({bad.sum() - 1:,} more jobs too)" if bad.sum() > 1 else ""
            raise InputError(
                f"{self.path}, line {job['line']}: job {job['job_id']!r} "
                f"{reason.format(**job)}{more}"
            )
