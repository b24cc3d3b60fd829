"""Optimus's speed model, fitted to the parameter-server measurements published with DL2."""

import ast
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from sched_jax.errors import InputError
from sched_jax.io.text import read_text
from sched_jax.workload.blocks import imbalances
from sched_jax.workload.servers import MAX_SERVERS, speed_terms

from .least_squares import held_out_error

# As DL2's simulator lists them.
_MEGABYTES = {
    "cnn-text-classification": 24,
    "dssm": 6,
    "inception-bn": 42.1,
    "resnet-50": 102.2,
    "resnext-110": 6.92,
    "seq2seq": 36.5,
    "vgg-16": 553.4,
    "wlm": 19.2,
}


def _read(path: Path) -> pd.DataFrame:
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            model, _, batch, servers, workers, speeds, server_cpus, worker_cpus = ast.literal_eval(
                line
            )
            if sum(speeds) > 0:  # a few runs failed
                cpus = (np.mean(used or [0]) for used in (worker_cpus, server_cpus))
                rows.append((model, workers, servers, batch / sum(speeds), *cpus))
        except (SyntaxError, ValueError, TypeError) as error:
            raise InputError(f"{path}, line {number}: not one of DL2's measurements") from error
    columns = ["model", "workers", "servers", "step_time", "worker_cpus", "server_cpus"]
    return pd.DataFrame(rows, columns=columns)


def _fit_model(rows: pd.DataFrame, megabytes: float) -> tuple[dict[str, Any], dict[str, float]]:
    workers, servers = (rows[key].to_numpy(np.int32) for key in ("workers", "servers"))
    terms = np.stack(speed_terms(workers, servers, np.True_), axis=1)  # type: ignore[arg-type]
    relative = terms / rows["step_time"].to_numpy()[:, None]

    def fit(use: np.ndarray) -> np.ndarray:
        return np.asarray(nnls(relative[use], np.ones(len(use)))[0])

    model = {
        "costs": [float(f"{cost:.4g}") for cost in fit(np.arange(len(rows)))],
        "worker_cpus": math.ceil(rows["worker_cpus"].mean()),
        "server_cpus": math.ceil(rows["server_cpus"].mean()),
        **imbalances(megabytes * 1e6 / 4, MAX_SERVERS),
    }
    return model, {"step_time": held_out_error(len(rows), lambda use: relative @ fit(use) - 1)}


def fit_models(data: Path) -> dict[str, tuple[dict[str, Any], dict[str, float]]]:
    rows = _read(data / "dl2" / "config_speed.txt")
    return {
        name: _fit_model(rows[rows["model"] == name], size) for name, size in _MEGABYTES.items()
    }
