"""Step times and memory of language models by parallel layout, from three sets of measurements."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from sched_jax.workload import layouts
from sched_jax.workload.layouts import Transformer
from sched_jax.workload.mapping import with_best_seconds

from .least_squares import rounded
from .pollux import read_columns

_LAYOUT = ("dp", "tp", "pp", "micro_batch", "global_batch")
# Depths and widths are from Sailor's profiling scripts. The vocabularies are the models' own.
_SAILOR = {
    "OPT-350": Transformer(24, 1024, 8 * 1024, 50_272, 1),
    "GPT-NEO": Transformer(32, 2560, 8 * 2560, 50_257, 1),
}
_MEGATRON_VOCABULARY = 51_200


def _read(path: Path, *numbers: str, texts: tuple[str, ...] = ("model",)) -> pd.DataFrame:
    table = read_columns(path, *texts, *_LAYOUT, *numbers)
    columns = {key: table.numbers(key, low=1) for key in _LAYOUT}
    columns |= {key: table.numbers(key, low=0, optional=True) for key in numbers}
    return pd.DataFrame(columns | {key: table.text(key) for key in texts}).dropna()


def read_runs(folder: Path) -> dict[str, pd.DataFrame]:
    """Reads the runs on each GPU type. Of Ultra-Scale's, it keeps each size's fastest layout."""
    h100 = _read(
        folder / "ultrascale/h100_layouts.csv", "nodes", "zero", "tokens_per_s", "memory_gb"
    )
    h100 = h100.loc[h100.groupby(["model", "nodes"])["tokens_per_s"].idxmax()]
    h100 = layouts.with_shapes(h100, layouts.LLAMAS).assign(**layouts.LLAMA_RUN)
    gh200 = layouts.with_shapes(_read(folder / "sailor/gh200_layouts.csv", "step_seconds"), _SAILOR)
    shape = ("hidden", "layers", "sequence", "interleave", "step_seconds")
    a100 = _read(folder / "calculon/a100_megatron.csv", *shape, texts=("model", "recompute"))
    return {
        "h100": h100.assign(step_seconds=h100.global_batch * h100.sequence / h100.tokens_per_s),
        "gh200": gh200.assign(sequence=2048, interleave=1, recomputes=False),
        "a100": a100.assign(
            feed_forward=8 * a100.hidden,
            vocabulary=_MEGATRON_VOCABULARY,
            embeddings=1,
            recomputes=a100.recompute == "full",
        ),
    }


def sending_seconds(runs: pd.DataFrame, testbed: layouts.Testbed) -> np.ndarray:
    """Times the runs' traffic by the engine's own formula and mapper, so that the two agree."""
    nodes = -(-int((runs.dp * runs.tp * runs.pp).max()) // testbed.gpus_per_node)
    idle = layouts.to_hybrids(runs, np.zeros(len(runs)), num_stages=int(runs.pp.max()))
    wiring = testbed.wiring(np.full(nodes, testbed.gpus_per_node))
    return np.asarray(with_best_seconds(idle, wiring).best_seconds, np.float64)


def fit_costs(
    terms: pd.DataFrame, measured: pd.Series, known: np.ndarray | float = 0.0
) -> tuple[dict[str, float], np.ndarray]:
    """Fits `measured = known + terms @ costs`, with no cost below 0.

    Returns the costs from all rows, and each row's relative error under a fit to the others.
    """
    shares = terms.to_numpy(float) / measured.to_numpy()[:, None]
    rest, unit = 1 - known / measured.to_numpy(), np.maximum(shares.max(axis=0), 1e-30)
    shares = shares / unit
    is_used = shares.any(axis=0)

    def fit(use: np.ndarray) -> np.ndarray:
        best = least_squares(
            lambda costs: shares[use] @ costs - rest[use],
            np.full(len(unit), 0.1),
            lambda _: shares[use],
            bounds=(0, np.inf),
            loss="soft_l1",  # a few measurements are far off
            f_scale=0.1,
        )
        return np.where(is_used & (best.x > 1e-4), best.x, 0)

    rows = np.arange(len(shares))
    errors = np.array([shares[row] @ fit(rows != row) - rest[row] for row in rows])
    return rounded(dict(zip(terms, fit(rows >= 0) / unit, strict=True))), errors


def fit_language_models(folder: Path) -> tuple[dict[str, Any], dict[str, dict[str, float]]]:
    """Gives the costs of compute on each GPU type and of memory, and their held-out errors."""

    def mean(errors: np.ndarray) -> float:
        return round(float(np.abs(errors).mean()), 4)

    measured, seconds, errors = read_runs(folder), {}, {}
    for kind, runs in measured.items():
        sending = sending_seconds(runs, layouts.TESTBEDS[kind])
        seconds[kind], missed = fit_costs(layouts.compute_terms(runs), runs.step_seconds, sending)
        errors[f"llm_{kind}"] = {"step_time": mean(missed)}
    runs = measured["h100"]
    memory, missed = fit_costs(layouts.memory_terms(runs), 1e9 * runs.memory_gb)
    errors["llm_h100"]["memory"] = mean(missed)
    return {"seconds": seconds, "bytes": memory}, errors
