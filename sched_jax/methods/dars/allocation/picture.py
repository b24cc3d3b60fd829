"""Tabulates and draws one decision, from the masked allocation to the revealed one."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array, lax
from jaxtyping import PRNGKeyArray
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from ....backend.compiler import guarded_jit
from ....backend.devices import on_cpu
from ....backend.lanes import select, serial
from ....cluster.cluster import RACK_LEVEL
from ....errors import InputError, check_count
from ....report.plots import TWO_COLUMNS, new_figure
from ....scenario.matching import build_for
from ....scenario.presets import Scenario
from ....sim.core import Episode, Sim
from .policy import AllocationDars
from .reverse import ReverseState

MAX_GPUS = 4096
_MOST_JOBS = 20  # present, for a decision that is still legible
_EVENTS = 200  # among which the decision is chosen
_PANELS = 5
_MASKED, _LOAD = "0.78", "firebrick"  # colours
_NEW: dict[str, Any] = {"ec": "black", "lw": 1.2, "fill": False, "zorder": 1.5}


def revealing_steps(scenario: Scenario, dars: AllocationDars, seed: int) -> pd.DataFrame:
    """Tabulates, by step and GPU, the early decision that changes the most.

    `job` is the turn of the GPU's holder, or -1. `is_new` marks a holder that the step has brought.
    """
    world, workload = build_for(scenario, {"dars": dars})
    cluster, key = world.cluster, jax.random.key(check_count("seed", seed, 0, 2**32 - 1))
    if cluster.num_gpus > MAX_GPUS:
        raise InputError(f"a picture takes at most {MAX_GPUS:,} GPUs, not {cluster.num_gpus:,}")
    sim = Sim(world, workload.source, min(workload.source.num_jobs, 128))
    with serial() if on_cpu() else nullcontext():
        steps, is_masked, turn, load = jax.device_get(
            guarded_jit(partial(_lay_out, sim))(dars, key)
        )
    steps, shown = np.unique(steps, return_index=True)
    is_masked, turn, load = is_masked[shown], turn[shown], load[shown]
    step, bay, node = np.indices(turn.shape).reshape(3, -1)
    is_new = (np.diff(turn, axis=0, prepend=turn[:1]) != 0) & (turn >= 0)
    rack, kind, exists = map(np.asarray, (cluster.rack, cluster.gpu_type, cluster.has_gpu))
    table = pd.DataFrame(
        {"step": steps[step], "masked": is_masked.sum(axis=1)[step], "rack": rack[node]}
    ).assign(
        node=node,
        bay=bay,
        gpu_type=np.array(cluster.gpu_types)[kind[node]],
        job=np.maximum(turn.ravel(), -1),
        is_masked=is_masked[step, turn.ravel()] & (turn.ravel() >= 0),
        is_new=is_new.ravel(),
        uplink_load=load[step, node].round(3),
    )
    return table[exists[node, bay]].reset_index(drop=True)


def _lay_out(sim: Sim, dars: AllocationDars, key: PRNGKeyArray) -> tuple[Array, ...]:
    Carry = tuple[Episode, Episode, Array]

    def step(_: Array, carry: Carry) -> Carry:
        before, best, most = carry
        after, slots = sim.step(dars, before), before.state.slots
        moved = jnp.sum(slots.present & (after.state.slots.account.starts > slots.account.starts))
        changed = jnp.mean(
            (after.state.gpu_job != before.state.gpu_job) & (after.state.gpu_job >= 0)
        )
        score = (jnp.minimum(moved, 6) + 4 * changed + slots.present.sum() / 8) * (
            slots.present.sum() <= _MOST_JOBS
        )
        return after, *select(score > most, (before, score), (best, most))

    first = sim.init(dars, key)
    _, episode, _ = lax.fori_loop(0, _EVENTS, step, (first, first, jnp.float32(0)))
    _, reverse, start = dars.mask(episode.state.memory, sim.observe(episode))

    def after(steps: Array) -> ReverseState:
        return reverse.run(start, None, records=False, steps=steps)[0]

    def show(done: Array, panel: Array) -> tuple[Array, ReverseState]:
        # The first turn finds how many steps there are, and its state is not shown.
        state = after(jnp.where(panel < 0, dars.steps, -(-panel * done // (_PANELS - 1))))
        return jnp.maximum(done, state.steps), state

    states = lax.scan(show, jnp.int32(0), jnp.arange(-1, _PANELS))[1]
    shown = (states.steps, states.is_masked, states.draft.turn, states.draft.load[:, RACK_LEVEL])
    return tuple(array[1:] for array in shown)


def draw_allocations(steps: pd.DataFrame) -> Figure:
    """Draws each step as a map of the cluster, with a row of nodes for each rack."""
    figure = new_figure(TWO_COLUMNS, 3.2)
    panels = figure.subplots(1, steps["step"].nunique(), sharey=True, squeeze=False)[0]
    for axes, (step, gpus) in zip(panels, steps.groupby("step"), strict=True):
        _draw_cluster(axes, gpus)
        masked = int(gpus["masked"].iloc[0])
        title = f"step {step}" if step else "as it runs"
        axes.set_title(f"{title}: {masked} masked" if masked else f"{title}: decided", fontsize=9)
    panels[0].set_ylabel("rack")
    keys: dict[str, Any] = {
        "free GPU": "white",
        "masked job": _MASKED,
        "revealed job": _colour(0),
        "uplink's load": _LOAD,
    }
    handles = [Patch(label=label, edgecolor="0.4", facecolor=keys[label]) for label in keys]
    handles.insert(3, Patch(label="just taken", **_NEW))
    figure.legend(
        handles=handles, loc="outside lower center", ncols=len(handles), fontsize=9, frameon=False
    )
    return figure


def _colour(job: int) -> tuple[float, ...]:
    colours = [*colormaps["tab20"].colors, *colormaps["tab20b"].colors]  # type: ignore[attr-defined]
    # Grey marks the masked jobs, and dark colours would hide the numbers.
    hues = [colour for colour in colours if np.ptp(colour) > 0.05 and colour[1] > 0.45]
    return tuple(hues[job % len(hues)])


def _draw_cluster(axes: Axes, gpus: pd.DataFrame) -> None:
    # Within a rack, the nodes of one type stand together.
    nodes = gpus.drop_duplicates("node").sort_values(["rack", "gpu_type", "node"])
    column = dict(zip(nodes["node"], nodes.groupby("rack").cumcount(), strict=True))
    bays, width = gpus["bay"].max() + 1, max(column.values()) + 1
    for (rack, node, job), cells in gpus.groupby(["rack", "node", "job"]):
        is_masked = cells["is_masked"].any()
        colour = "white" if job < 0 else _MASKED if is_masked else _colour(job)
        for bay in cells["bay"]:
            corner = (column[node] - 0.45 + 0.9 * bay / bays, rack - 0.42)
            axes.add_patch(Rectangle(corner, 0.9 / bays, 0.84, fc=colour, ec="0.6", lw=0.2))
        if len(new := cells["bay"][cells["is_new"]]):
            corner = (column[node] - 0.45 + 0.9 * new.min() / bays, rack - 0.42)
            axes.add_patch(Rectangle(corner, 0.9 * (np.ptp(new) + 1) / bays, 0.84, **_NEW))
        # Another job may lie between a job's GPUs, so its number goes on its longest stretch.
        held = np.sort(cells["bay"])
        stretch = max(np.split(held, np.flatnonzero(np.diff(held) > 1) + 1), key=len)
        if job >= 0 and len(stretch) * 2 >= bays:
            x = column[node] - 0.45 + 0.9 * (stretch.mean() + 0.5) / bays
            shade = "0.45" if is_masked else "black"
            axes.text(x, rack, job + 1, ha="center", va="center", fontsize=7, color=shade)
    loads = gpus.groupby("rack")["uplink_load"].first()
    axes.barh(loads.index, np.minimum(loads, 1.5), 0.4, left=width - 0.35, color=_LOAD)
    kinds = nodes[nodes["rack"] == 0].reset_index().reset_index().groupby("gpu_type")["level_0"]
    axes.set_xticks([*kinds.mean(), width + 0.3], [*kinds.groups, "uplink"])
    axes.set_yticks(loads.index[:: -(-len(loads) // 16)])
    axes.set(xlim=(-0.55, width + 1.2), ylim=(len(loads) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
