"""Tabulates and draws the reverse process of one DARS decision, step by step."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import PRNGKeyArray
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ....backend.compiler import guarded_jit
from ....backend.devices import on_cpu
from ....backend.lanes import serial
from ....backend.rows import gather
from ....errors import check_count
from ....learn.nets import diffusion
from ....report.plots import TWO_COLUMNS, new_figure
from ....scenario.matching import build_for
from ....scenario.presets import Scenario
from ....sim.core import Episode, Sim
from . import network
from .policy import Dars
from .projection import NUM_TERMS

_JOBS = 7  # present, for a decision that is busy and still legible
_ROWS = {
    "affinity": ("affinity in the sample", "RdBu_r"),
    "gpus": ("GPUs, once projected", "Blues"),
}


def denoising_steps(scenario: Scenario, dars: Dars, seed: int) -> pd.DataFrame:
    """Tabulates one decision by step, job and node: the affinity, and the GPUs it would give."""
    world, workload = build_for(scenario, {"dars": dars})
    key = jax.random.key(check_count("seed", seed, 0, 2**32 - 1))
    lay_out = guarded_jit(partial(_lay_out, Sim(world, workload.source, workload.source.num_jobs)))
    with serial() if on_cpu() else nullcontext():
        count, affinity, gpus = jax.device_get(lay_out(dars, key))
    affinity, gpus = affinity[:, :count], gpus[:, :count]
    step, job, node = np.indices(gpus.shape).reshape(3, -1)
    rack = np.asarray(world.cluster.rack)[node]
    labels = {"step": step, "job": job, "node": node, "rack": rack}
    return pd.DataFrame(labels | {"affinity": affinity.ravel(), "gpus": gpus.ravel()})


def _lay_out(sim: Sim, dars: Dars, key: PRNGKeyArray) -> tuple[Array, ...]:
    num_jobs = sim.source.num_jobs

    def is_quiet(episode: Episode) -> Array:
        arrived, ended = episode.state.arrived, episode.state.ended
        return (arrived - ended < _JOBS) & (arrived < num_jobs) & ~episode.done

    episode = jax.lax.while_loop(is_quiet, partial(sim.step, dars), sim.init(dars, key))
    seen = sim.observe(episode)
    memory, view, standing = dars.look(episode.state.memory, seen, key)
    noise, denoise = dars.noise_of(memory, view), network.denoiser(dars.layers, view)

    def step_on(noisy: Array, step: Array) -> tuple[Array, Array]:
        cleaner = diffusion.reverse_step(denoise, noisy, noise, step, dars.steps)
        return cleaner, cleaner

    def allocation(sample: Array) -> Array:
        gpu_job = dars.carry_out(memory, seen, standing, sample).gpu_job
        held = (gpu_job == jnp.arange(num_jobs)[:, None, None]).sum(axis=2)
        return gather(held, memory.queue.order)

    later = jax.lax.scan(step_on, noise[0], jnp.arange(dars.steps))[1]
    samples = jnp.concatenate([noise[:1], later])
    return view.members.count, samples[:, :, NUM_TERMS:], jax.lax.map(allocation, samples)


def draw_strip(steps: pd.DataFrame) -> Figure:
    last = int(steps["step"].max())
    figure = new_figure(TWO_COLUMNS, 3.8)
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
        row[0].yaxis.set_major_locator(MaxNLocator(integer=True, nbins=5))
        row[0].set_ylabel("job, least work first")
        figure.colorbar(image, ax=row, label=label, pad=0.01, ticks=MaxNLocator(5, integer=True))
    for step, (above, below) in enumerate(panels.T):
        above.set_title(
            "noise" if step == 0 else f"step {step}" + ": the decision" * (step == last),
            fontsize="medium",
        )
        below.set_xlabel("node, by rack")
    return figure
