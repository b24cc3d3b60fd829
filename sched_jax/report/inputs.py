"""A picture of a trace and a cluster."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from .plots import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_inputs(jobs: pd.DataFrame, gbps: np.ndarray) -> "Figure":
    from matplotlib.colors import LogNorm

    figure = new_figure(10, 7)
    (sizes, durations), (arrivals, links) = figure.subplots(2, 2)
    power = np.ceil(np.log2(jobs["num_gpus"].clip(lower=1))).astype(int)
    counts = np.bincount(power)
    sizes.bar([f"{2**n}" if n < 2 else f"≤{2**n}" for n in range(len(counts))], counts)
    sizes.set(xlabel="GPUs of a job", ylabel="jobs")
    sizes.tick_params(axis="x", labelrotation=45 * (len(counts) > 8))
    if len(known := jobs["duration"].dropna()):
        durations.hist(known, np.geomspace(known.min() / 1.1, known.max() * 1.1, 40))
    durations.set(xscale="log", xlabel="duration (s)", ylabel="jobs")
    arrivals.hist(jobs["submit_time"] / 3600, 60)
    arrivals.set(xlabel="submission (h from the first)", ylabel="jobs")
    scale = LogNorm(gbps.min() / 1.05, gbps.max() * 1.05)
    picture = links.imshow(gbps, cmap="cividis", norm=scale, interpolation="nearest")
    bar = figure.colorbar(picture, label="narrowest link (Gb/s)")
    if len(values := np.unique(gbps)) <= 8:
        bar.set_ticks(values.tolist(), labels=[f"{value:.4g}" for value in values])
        bar.minorticks_off()
    links.set(xlabel="node", ylabel="node")
    links.locator_params(integer=True)
    return figure
