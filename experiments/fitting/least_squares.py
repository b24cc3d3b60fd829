"""Fits profiles to measured step times and step counts."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.typing import ArrayLike
from scipy.optimize import least_squares

from sched_jax.backend.compiler import guarded_jit
from sched_jax.cluster.spec import BYTES_PER_GIGABIT
from sched_jax.workload.profile import Profile

_RANGES = {
    "compute_fixed": (1e-9, 1e4),
    "compute_per_sample": (1e-9, 1e4),
    "gradient_bytes": (1e-9, 1e13),
    "latency_per_gpu": (1e-9, 1e2),
    "latency_per_node": (1e-9, 1e2),
    "overlap": (1.0, 10.0),
    "solo_factor": (0.2, 2.0),
}
_UNUSED = ("min_local_batch", "min_batch", "max_batch", "least_steps", "noise_scale", "gpu_speed")


def held_out_error(rows: int, errors_fn: Callable[[np.ndarray], np.ndarray]) -> float:
    """Gives the mean relative error on rows that a fit has not seen.

    `errors_fn` fits the given rows and returns the errors on all. A random 30% is held out or,
    from a small table, each row in turn.
    """
    order = np.random.default_rng(0).permutation(rows)
    folds = [order[: round(0.3 * rows)]] if rows >= 30 else np.split(order, rows)
    errors = [errors_fn(np.setdiff1d(order, fold))[fold] for fold in folds]
    return round(float(np.abs(np.concatenate(errors)).mean()), 4)


def rounded(values: Mapping[str, float]) -> dict[str, float]:
    return {key: float(f"{value:.4g}") for key, value in values.items()}


def _log_errors(log_values: ArrayLike, rows: dict[str, Array]) -> Array:
    """Gives the log errors of step times, by the engine's own formula so that the two agree."""
    one = jnp.float32(1)
    values = dict(zip(_RANGES, jnp.exp(log_values), strict=True)) | dict.fromkeys(_UNUSED, one)
    profile = Profile(**values, max_local_batch=rows["local_batch"])
    batch = rows["local_batch"] * rows["micro_batches"] * rows["gpus"]
    step = profile.step(batch, rows["gpus"], rows["nodes"], one)
    return jnp.log(step.seconds(rows["bandwidth"]) / rows["step_time"])


_errors, _jacobian = guarded_jit(_log_errors), guarded_jit(jax.jacfwd(_log_errors))


def fit_step_times(
    measured: pd.DataFrame,
    *,
    inside_node_gbps: float,
    nic_gbps: float,
    fixed: Mapping[str, float] | None = None,
) -> tuple[dict[str, float], float]:
    """Fits rows of `gpus`, `nodes`, `local_batch`, `step_time` and, if any, `micro_batches`.

    Returns the parameters from all rows, and the held-out error.
    """
    gbps = np.where(measured["nodes"] > 1, min(nic_gbps, inside_node_gbps), inside_node_gbps)
    measured = measured.assign(
        bandwidth=gbps * BYTES_PER_GIGABIT, micro_batches=measured.get("micro_batches", 1)
    )
    rows = {key: measured[key].to_numpy(np.float32) for key in measured}
    fastest = measured["step_time"].min()
    per_sample = (measured["step_time"] / measured["local_batch"] / measured["micro_batches"]).min()
    guess = [
        fastest / 2,
        per_sample / 2,
        fastest * gbps.min() * 5e7,
        fastest / 50,
        fastest / 50,
        2,
        1,
    ]
    bounds = np.log(list(_RANGES.values())).T
    start = dict(zip(_RANGES, guess, strict=True)) | dict(fixed or {})
    log_start = np.clip(np.log(np.maximum(list(start.values()), 1e-9)), *bounds)
    held = {*(fixed or {}), *([] if (measured["gpus"] == 1).any() else ["solo_factor"])}
    free = np.array([key not in held for key in _RANGES])

    def whole(x: np.ndarray) -> np.ndarray:
        values = log_start.astype(np.float32)
        values[free] = x
        return values

    def fit(use: np.ndarray) -> np.ndarray:
        best = least_squares(
            lambda x: np.asarray(_errors(whole(x), rows), np.float64)[use],
            log_start[free],
            lambda x: np.asarray(_jacobian(whole(x), rows), np.float64)[use][:, free],
            bounds=tuple(bounds[:, free]),
            loss="soft_l1",  # a few measurements are far off
            f_scale=0.1,
        )
        return whole(best.x)

    error = held_out_error(len(measured), lambda use: np.expm1(_errors(fit(use), rows)))
    values = np.exp(fit(np.arange(len(measured)))).tolist()
    return rounded(dict(zip(_RANGES, values, strict=True))), error


def fit_steps(batch: np.ndarray, steps: np.ndarray) -> tuple[dict[str, float], float]:
    """Fits `steps = least_steps * (1 + noise_scale / batch)`; also gives the worst error."""

    def log_errors(log_values: np.ndarray) -> Any:
        return log_values[0] + np.log1p(np.exp(log_values[1]) / batch) - np.log(steps)

    best = least_squares(log_errors, np.log([steps.min(), batch.max()]), bounds=(0, 25)).x
    values = dict(zip(["least_steps", "noise_scale"], np.exp(best).tolist(), strict=True))
    return rounded(values), round(float(np.abs(np.expm1(log_errors(best))).max()), 4)
