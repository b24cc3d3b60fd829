"""The picture of an allocation being denoised."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_ROWS = {
    "affinity": ("affinity in the sample", "RdBu_r"),
    "gpus": ("GPUs, once projected", "Blues"),
}


def draw_strip(steps: pd.DataFrame) -> Figure:
    last = int(steps["step"].max())
    figure = Figure(figsize=(2.9 * (last + 1) + 1, 4.6), layout="constrained")
    panels = figure.subplots(2, last + 1, sharex=True, sharey=True)
    borders = np.flatnonzero(np.diff(steps.groupby("node")["rack"].first())) + 0.5
    for row, (column, (label, colours)) in zip(panels, _ROWS.items(), strict=True):
        high = steps[column].abs().quantile(0.99 if column == "affinity" else 1)
        for step, axes in enumerate(row):
            cells = steps[steps["step"] == step].pivot(index="job", columns="node", values=column)
            low = -high if column == "affinity" else 0
            image = axes.imshow(cells, cmap=colours, vmin=low, vmax=high, aspect="auto")
            for border in borders:
                axes.axvline(border, color="0.2", linewidth=0.8)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=5))
        row[0].set_ylabel("job, least work first")
        figure.colorbar(image, ax=row, label=label, pad=0.01, ticks=MaxNLocator(5, integer=True))
    for step, (above, below) in enumerate(panels.T):
        above.set_title(
            "noise" if step == 0 else f"step {step}" + ": the decision" * (step == last)
        )
        below.set_xlabel("node; lines part the racks")
    return figure
