"""Builds a file of profiles: the one that ships, or one for a user's own model."""

from pathlib import Path
from typing import Any

import pandas as pd

from sched_jax.errors import InputError, check_number
from sched_jax.io.table import read_table
from sched_jax.workload.catalog import FORMAT_VERSION

from . import gavel, genai, pollux, servers
from .language_models import fit_language_models
from .least_squares import fit_step_times
from .losses import convergence_errors
from .power import fit_power

_CREDIT = "Fitted to public measurements; see NOTICE."
_OWN_COLUMNS = ("gpus", "nodes", "local_batch", "step_time")
_OWN_MIN_ROWS = 8  # one more than the parameters


def fit_catalog(data: Path) -> dict[str, Any]:
    """Fits the shipped profiles to the measurements in a folder.

    It holds `pollux`, `sia`, `elasticflow`, `llm_throughput`, `llm_layouts`, `gavel`, `dl2`,
    `loss_curves` and, for the GPUs' power, `power_zeus`.
    """
    rings = {name: pollux.fit_model(data, name) for name in pollux.MODELS} | genai.fit_models(data)
    types, slowdowns = gavel.fit_types(data / "gavel" / "simulation_throughputs.json")
    rings |= types
    with_servers = servers.fit_models(data)
    logs = sorted((data / "loss_curves").glob("*.log*"))
    costs, layout_errors = fit_language_models(data / "llm_layouts")
    errors = {name: own for name, (_, own) in (rings | with_servers).items()}
    return {
        "format_version": FORMAT_VERSION,
        "credit": _CREDIT,
        "models": {name: model for name, (model, _) in rings.items()},
        "server_models": {name: model for name, (model, _) in with_servers.items()},
        "errors": errors | layout_errors,
        "convergence_errors": {log.name.split(".")[0]: convergence_errors(log) for log in logs},
        "mix": pollux.fit_mix(data / "pollux" / "workloads"),
        **slowdowns,
        "language_models": costs,
        "power": fit_power(data / "power_zeus"),
    }


def fit_own_model(
    path: Path, *, name: str, gpu_type: str, inside_node_gbps: float, nic_gbps: float
) -> dict[str, Any]:
    """Fits a profile to step times measured on one GPU type, over links of the given speeds."""
    table = read_table(path, {"step-time": _OWN_COLUMNS})
    counts = {key: table.numbers(key, low=1, high=1e6, whole=True) for key in _OWN_COLUMNS[:3]}
    rows = pd.DataFrame(counts | {"step_time": table.numbers("step_time", low=1e-6, high=1e4)})
    table.reject(rows["nodes"] > rows["gpus"], "nodes", "must not exceed gpus")
    if len(rows.drop_duplicates(list(counts))) < _OWN_MIN_ROWS:
        raise InputError(f"{path}: the fit needs at least {_OWN_MIN_ROWS} different configurations")
    if not (rows["nodes"] > 1).any():
        raise InputError(f"{path}: the fit needs some rows on more than one node")
    timing, error = fit_step_times(
        rows,
        inside_node_gbps=check_number("inside_node_gbps", inside_node_gbps, 1e-3),
        nic_gbps=check_number("nic_gbps", nic_gbps, 1e-3),
    )
    batches = rows["local_batch"] * rows["gpus"]
    model = timing | {
        # Step times say nothing of convergence, so work is taken to be a number of samples.
        "least_steps": 1e-3,
        "noise_scale": 1e9,
        "has_length": False,
        "min_local_batch": rows["local_batch"].min(),
        "max_local_batch": rows["local_batch"].max(),
        "min_batch": batches.min(),
        "max_batch": batches.max(),
        "max_gpus": int(rows["gpus"].max()),
        "gpu_speed": {gpu_type.lower(): 1.0},
    }
    return {
        "format_version": FORMAT_VERSION,
        "models": {name: model},
        "errors": {name: {"step_time": error}},
    }
