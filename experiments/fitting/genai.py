"""Language and image models on A100 and H100, from MosaicML's, ElasticFlow's and Sia's tables."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .least_squares import fit_step_times
from .pollux import read_columns, read_placements

Fit = tuple[dict[str, Any], dict[str, float]]

_NETWORK = {"inside_node_gbps": 2400.0, "nic_gbps": 1600.0}  # of the measured machines
_GPUS_PER_NODE = 8
_SEQUENCE = 2048
_MPT_SIZES = ("1b", "3b", "7b", "13b", "30b")

# Assumed from here on. Links this fast hide the size of the gradients, so it cannot be fitted.
_OVERLAP = 2.0
_SHARDED_BYTES_PER_PARAMETER = 3  # bfloat16, and half as much again to gather the weights
_STATE_BYTES_PER_PARAMETER = 16 * 1.2  # weights, gradients and Adam, with room for activations
_GPU_BYTES = 80e9
_H100_OVER_A100 = 1.5  # for the small models, which were measured on A100 only
# Gradient bytes, and the batch size at which twice the least number of steps is needed.
_SMALL = {
    "bert_base": (440e6, 512),
    "gpt2": (500e6, 1024),
    "resnet50": (102e6, 8192),
    "resnet18": (45e6, 4096),
}
_MPT_NOISE_SCALE = 512


def _model(timing: dict[str, float], rows: pd.DataFrame, noise_scale: int) -> dict[str, Any]:
    return {
        **timing,
        "least_steps": 1000,  # cancels out: these jobs come with durations
        "noise_scale": noise_scale,
        "min_local_batch": 1,
        "max_local_batch": int(rows["local_batch"].max()),
        "min_batch": noise_scale // 16,
        "max_batch": noise_scale * 4,
        "max_gpus": 64,
    }


def _fit_small(rows: pd.DataFrame, name: str) -> Fit:
    gradient_bytes, noise_scale = _SMALL[name]
    fixed = {"gradient_bytes": gradient_bytes, "overlap": _OVERLAP}
    timing, error = fit_step_times(rows, **_NETWORK, fixed=fixed)
    speeds = {"gpu_speed": {"a100": 1.0, "h100": _H100_OVER_A100}}
    return _model(timing, rows, noise_scale) | speeds, {"step_time": error}


def _elasticflow(path: Path) -> pd.DataFrame:
    table = read_columns(path, "global_batch_size")
    batch = table.numbers("global_batch_size", low=1)
    parts = [
        pd.DataFrame(
            {"gpus": int(gpus), "batch": batch, "rate": table.numbers(gpus, optional=True)}
        )
        for gpus in table.columns
        if gpus.isdigit()
    ]
    rows = pd.concat(parts).query("rate > 0")
    return rows[["gpus"]].assign(
        nodes=np.ceil(rows["gpus"] / _GPUS_PER_NODE),
        local_batch=rows["batch"] / rows["gpus"],
        step_time=1 / rows["rate"],
    )


def _fit_mpt(path: Path) -> dict[str, Fit]:
    columns = {
        "gpus": "gpus",
        "local_batch": "micro_batch_size",
        "micro_batches": "grad_accum",
        "tokens": "global_batch_size_t",
        "rate": "throughput_t_s",
        "sequence": "seq_len_t",
        "parameters": "num_params",
    }
    table = read_columns(path, "model", "gpu", "precision", *columns.values())
    rows = pd.DataFrame({key: table.numbers(column, low=1) for key, column in columns.items()})
    rows = rows.assign(
        nodes=np.ceil(rows["gpus"] / _GPUS_PER_NODE), step_time=rows["tokens"] / rows["rate"]
    )
    comparable = (rows["sequence"] == _SEQUENCE) & table.text("precision").str.endswith("bf16")
    fits = {}
    for size in _MPT_SIZES:
        h100, a100 = (
            rows[comparable & (table.text("model") == size) & (table.text("gpu") == gpu)]
            for gpu in ("h100_80gb", "a100_80gb")
        )
        parameters = h100["parameters"].max()
        fixed = {
            "gradient_bytes": _SHARDED_BYTES_PER_PARAMETER * parameters,
            "overlap": _OVERLAP,
            "compute_fixed": 0,
            "latency_per_node": 0,
        }
        timing, error = fit_step_times(h100, **_NETWORK, fixed=fixed)
        slow, fast = (
            (part["rate"] / part["gpus"])[part["gpus"] <= 64].mean() for part in (a100, h100)
        )
        fits[f"mpt_{size}"] = (
            _model(timing, h100, _MPT_NOISE_SCALE)
            | {
                "min_gpus": math.ceil(parameters * _STATE_BYTES_PER_PARAMETER / _GPU_BYTES),
                "gpu_speed": {"a100": round(float(slow / fast), 3), "h100": 1.0},
            },
            {"step_time": error},
        )
    return fits


def fit_models(data: Path) -> dict[str, Fit]:
    folder = data / "elasticflow" / "throughputs_A100"
    tables = {
        "bert_base": _elasticflow(folder / "bert.csv"),
        "gpt2": _elasticflow(folder / "gpt2.csv"),
        "resnet50": _elasticflow(folder / "resnet50.csv"),
        "resnet18": read_placements(data / "sia/traces/cifar10/placements-dgx-ext.csv"),
    }
    small = {name: _fit_small(rows, name) for name, rows in tables.items()}
    return small | _fit_mpt(data / "llm_throughput" / "mpt_training_benchmarks.csv")
