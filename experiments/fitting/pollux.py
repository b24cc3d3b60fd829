"""The six models measured with Pollux, and their speeds on Sia's GPU types."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sched_jax.cluster.spec import ClusterSpec
from sched_jax.errors import InputError
from sched_jax.io.table import Table, read_table

from .least_squares import fit_step_times, fit_steps

MODELS = ("bert", "cifar10", "deepspeech2", "imagenet", "ncf", "yolov3")
_SIA_FILES = {"rtx2080ti": "rtx", "v100": "azure", "a100": "dgx-ext"}
# Limits that the Pollux authors set, beyond the range that they measured.
_LIMITS: dict[str, dict[str, int]] = {"yolov3": {"max_local_batch": 8}, "ncf": {"max_gpus": 1}}


def read_columns(path: Path, *columns: str) -> Table:
    return read_table(path, {"measurement": columns})


def read_placements(path: Path) -> pd.DataFrame:
    table = read_columns(path, "placement", "local_bsz", "step_time")
    digits = table.text("placement")  # one a node: its number of GPUs
    table.reject(~digits.str.fullmatch("[1-9]+"), "placement", "must be digits from 1 to 9")
    gpus = digits.map(lambda placement: sum(map(int, placement)))
    return _step_times(table).assign(gpus=gpus, nodes=digits.str.len())


def _step_times(table: Table) -> pd.DataFrame:
    names = {"local_batch": "local_bsz", "step_time": "step_time"}
    return pd.DataFrame({key: table.numbers(column, low=1e-9) for key, column in names.items()})


def measured_step_times(folder: Path) -> pd.DataFrame:
    table = read_columns(
        folder / "scalability.csv", "num_nodes", "num_replicas", "local_bsz", "step_time"
    )
    large = _step_times(table).assign(
        gpus=table.numbers("num_replicas", low=1), nodes=table.numbers("num_nodes", low=1)
    )
    return pd.concat([read_placements(folder / "placements.csv"), large], ignore_index=True)


def _relative_speed(reference: pd.DataFrame, other: pd.DataFrame) -> float:
    """Gives the geometric mean ratio of one-GPU step times, at the batch sizes that both have."""
    ours, theirs = (
        rows[rows["gpus"] == 1].sort_values("local_batch") for rows in (reference, other)
    )
    ours = ours[ours["local_batch"] <= theirs["local_batch"].max()]
    times = np.interp(ours["local_batch"], theirs["local_batch"], theirs["step_time"])
    return float(np.exp(np.log(ours["step_time"] / times).mean()))


def fit_model(data: Path, name: str) -> tuple[dict[str, Any], dict[str, float]]:
    folder = data / "pollux" / "traces" / name
    measured = measured_step_times(folder)
    testbed: Any = ClusterSpec()
    timing, timing_error = fit_step_times(
        measured, inside_node_gbps=testbed.inside_node_gbps, nic_gbps=testbed.nic_gbps
    )
    runs = sorted((int(p.stem.split("-")[1]), p) for p in folder.glob("validation-[0-9]*.csv"))
    if len(runs) < 2:
        raise InputError(f"{folder}: needs validation-BATCH.csv for at least two batch sizes")
    batches = np.array([batch for batch, _ in runs])
    steps = np.array([read_columns(path, "iteration").numbers("iteration")[-1] for _, path in runs])
    work, work_error = fit_steps(batches, steps)
    speeds = {"t4": 1.0}
    for gpu_type, suffix in _SIA_FILES.items():
        other = read_placements(data / "sia" / "traces" / name / f"placements-{suffix}.csv")
        speeds[gpu_type] = round(_relative_speed(measured, other), 3)
    model = {
        **timing,
        **work,
        "min_local_batch": int(measured["local_batch"].min()),
        "max_local_batch": int(measured["local_batch"].max()),
        "min_batch": int(batches.min()),
        "max_batch": int(batches.max()),
        "max_gpus": int(measured["gpus"].max()),
        "gpu_speed": speeds,
    }
    errors = {"step_time": timing_error, "steps": work_error}
    return model | _LIMITS.get(name, {}), errors


def fit_mix(folder: Path) -> list[dict[str, Any]]:
    kinds = []
    for path in sorted(folder.glob("workload-*.csv")):
        table = read_columns(path, "application", "num_replicas", "batch_size")
        sizes = (
            table.numbers(key, whole=True).astype(int) for key in ("num_replicas", "batch_size")
        )
        kinds += list(zip(table.text("application"), *sizes, strict=True))
    if not kinds:
        raise InputError(f"{folder}: holds no workload-N.csv")
    jobs = pd.DataFrame(kinds, columns=["model", "gpus", "batch_size"])
    shares = jobs.value_counts(normalize=True).sort_index().round(4).rename("share")
    return list(shares.reset_index().to_dict("records"))
