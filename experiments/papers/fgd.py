"""FGD's experiment on Alibaba's nodes (Weng et al., ATC 2023), beside its authors' results.

Pods are placed one by one, none ever leaves, and one that fits nowhere is dropped. That is what
`fifo_skip` does in one decision if all of them are waiting.
"""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array, lax
from jaxtyping import Float, Int

from sched_jax.backend.compiler import Compiler
from sched_jax.backend.split import Split
from sched_jax.errors import InputError
from sched_jax.io.text import read_text
from sched_jax.placement.scoring import SCORING_PLACERS
from sched_jax.registry import make_policy
from sched_jax.report.charts import Chart, Panel
from sched_jax.scenario.building import make_scenario
from sched_jax.scenario.simulator import make_sim
from sched_jax.sim import shares
from sched_jax.sim.core import Episode, Sim, start
from sched_jax.sim.interface import IDLE, Policy
from sched_jax.sim.occupancy import Occupancy
from sched_jax.sim.state import State, World
from sched_jax.workload.jobs import Jobs
from sched_jax.workload.resources import MIB_PER_GB, MILLI
from sched_jax.workload.sources import gpus_of, table_of

from .claims import Claim, Judge, Paper, decided
from .experiment import Outside, Setup, figure
from .points import Point, exact, mean, samples

WORKLOADS = ("default", "gpuspec33")
THEIR_NAMES = {
    "random": "01-Random",
    "dot_product": "02-DotProd",
    "gpu_clustering": "03-GpuClustering",
    "gpu_packing": "04-GpuPacking",
    "best_fit": "05-BestFit",
    "fgd": "06-FGD",
}
PERCENTS = np.arange(5, 131, 5)  # of the cluster's GPUs, that the pods so far have asked for
MARGIN = 0.5  # points, within which a placer agrees
_SEEDS = 10  # as the authors have
_SPARE_PODS = 1.07  # so that arrays of one length hold 130% with every seed
KINDS = ("allocation", "fragmentation")
_ENDS = "at 130%"


def _table(path: Path, columns: Sequence[str]) -> pd.DataFrame:
    try:
        return pd.read_csv(io.StringIO(read_text(path)), usecols=list(columns))
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def pods_on_nodes(data: Path, workload: str) -> Sim:
    """Makes a simulator of all the pods, also those that never ran and that a trace leaves out."""
    folder = data / "alibaba_gpu_2023"
    columns = ["name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli", "gpu_spec"]
    pods = _table(folder / f"openb_pod_list_{workload}.csv", columns)
    jobs = {
        "job_id": pods["name"],
        "num_gpus": pods["num_gpu"] * pods["gpu_milli"] / MILLI,
        "cpus": pods["cpu_milli"] / MILLI,
        "memory_gb": pods["memory_mib"] / MIB_PER_GB,
        "gpu_type": pods["gpu_spec"].astype("string").fillna("").astype(str),
    }
    scenario = make_scenario(
        trace=pd.DataFrame(jobs | {"submit_time": 0, "duration": 3600, "num_nodes": 1}),
        read={"cpu_only": True},
        cluster={"file": folder / "openb_node_list_gpu_node.csv"},
    )
    return make_sim(scenario, window=1)


def _arrivals(sim: Sim, seed: Sequence[int]) -> Jobs:
    """Shuffles the pods, and appends more that are drawn with replacement."""
    pods, rng = jax.device_get(table_of(sim.source)), np.random.default_rng(seed)
    gpus = gpus_of(pods)
    count = int(_SPARE_PODS * len(gpus) * PERCENTS[-1] / 100 * sim.cluster.num_gpus / gpus.sum())
    rows = np.r_[rng.permutation(len(gpus)), rng.integers(len(gpus), size=count)][:count]
    jobs: Jobs = jax.tree.map(lambda column: column[rows], pods)
    # The last comes a second later, which stops the clock while the others run.
    return jobs.replace(submit=Split.from_float64(np.arange(count) // (count - 1)))


def _placed(sim: Sim, policy: Policy, jobs: Jobs) -> State:
    def two_steps(sim: Sim, policy: Policy, episode: Episode) -> State:
        ended: Episode = lax.fori_loop(0, 2, lambda _, now: sim.step(policy, now), episode)
        return ended.state

    return sim.by_replica(two_steps)(sim, policy, start(sim, policy, jobs, jax.random.key(0)))


def _fragments(world: World, state: State, counts: Int[Array, " points"]) -> Array:
    """Gives the fragments, in thousandths of a GPU, after so many pods have had their turn."""
    assert state.ledger is not None
    share_at, slots = state.ledger.share_at, jnp.arange(len(state.slots.gpus))

    def after(count: Array) -> Array:
        gpu_job = jnp.where(state.gpu_job < count, state.gpu_job, IDLE)
        at = jnp.where(slots < count, share_at, IDLE)
        sums = Occupancy.of(shares.resources_of(state.slots), gpu_job, at)
        spare, nodes = sums.spare(world.cluster, gpu_job), jnp.arange(len(gpu_job))
        by_node = jax.vmap(shares.fragments, (None, 0, 0, 0))
        return by_node(world, spare.gpu_milli, spare.cpu_milli, nodes).sum()

    found: Array = lax.map(after, counts)
    return found


def curves(
    sim: Sim, placer: str, seed: Sequence[int], compiler: Compiler
) -> Float[np.ndarray, "2 points"]:
    """Gives the per cent of the GPUs that are allocated, and fragmented, at each of `PERCENTS`."""
    jobs, tie_seed = _arrivals(sim, seed), int(np.random.default_rng(seed).integers(2**31))
    policy = make_policy("fifo_skip", placer=SCORING_PLACERS[placer](tie_seed))
    state = compiler.call(_placed, sim.replace(window=len(jobs.duration)), policy, jobs)
    assert not state.fault
    asked = 100 * gpus_of(jobs) / sim.cluster.num_gpus
    counts = np.searchsorted(asked.cumsum(), PERCENTS, side="right").astype(np.int32)
    allocated = np.cumsum(asked * np.asarray(state.slots.gpus > 0))[counts - 1]
    fragments = np.asarray(compiler.call(_fragments, sim.world, state, counts))
    return np.array([allocated, 100 * fragments / MILLI / sim.cluster.num_gpus])


def published(data: Path, kind: str, workload: str, placer: str) -> np.ndarray:
    """Gives the authors' curve for each of their seeds."""
    path, columns = data / f"fgd_openb/{kind}_curves.csv", list(map(str, PERCENTS))
    table = _table(path, ["workload", "sc_policy", *columns])
    is_own = table["workload"] == f"openb_pod_list_{workload}"
    if (rows := table[is_own & (table["sc_policy"] == THEIR_NAMES[placer])]).empty:
        raise InputError(f"{path}: has no rows for {THEIR_NAMES[placer]} on {workload}")
    return np.asarray(rows[columns], float)


_CURVES = {
    f"{workload}: {name}{whose}": Panel("GPUs asked for (%)", f"GPUs {name} (%)")
    for workload in WORKLOADS
    for name in ("unallocated", "fragmented")
    for whose in (", ours", ", published")
}


@figure(
    "Against the FGD authors' published simulations",
    Chart(
        _CURVES | {f"{own} {_ENDS}": Panel("", "GPUs allocated (%)", "dots") for own in WORKLOADS}
    ),
    "Their results are from Weng et al., ATC 2023. Bars are 95% intervals over ten seeds.",
    Outside(
        "fgd_openb/*_curves.csv",
        "the curves in experiments/analysis/expected_results, and as alibaba_gpu_2023/ the lists "
        "of pods and nodes, from github.com/hkust-adsl/kubernetes-scheduler-simulator",
        ("alibaba_gpu_2023/openb_*.csv",),
    ),
)
def fgd_published(setup: Setup) -> Iterator[Point]:
    data, compiler, ends = setup.in_data(""), Compiler(), []
    for workload in WORKLOADS:
        sim, seeds = pods_on_nodes(data, workload), range(min(_SEEDS, setup.replicas))
        for placer in THEIR_NAMES:
            theirs = np.stack([published(data, kind, workload, placer) for kind in KINDS], axis=1)
            ours = np.array([curves(sim, placer, (setup.seed, n), compiler) for n in seeds])
            for whose, found in (("published", theirs), ("ours", ours)):
                allocated, fragmented = np.nanmean(found, axis=0)
                panel = f"{workload}: {{}}, {whose}".format
                for x, left, lost in zip(PERCENTS, 100 - allocated, fragmented, strict=True):
                    yield exact((panel("fragmented"), placer, x), lost)
                    if x >= 80:  # before that, nearly every pod finds a place
                        yield exact((panel("unallocated"), placer, x), left)
                at = (f"{workload} {_ENDS}", whose, placer)
                ends.append(mean(at, samples(found[:, 0, -1]).dropna(), "value"))
    yield from ends


def _agrees(workload: str) -> Judge:
    def judge(table: pd.DataFrame) -> tuple[str, str]:
        means = table.set_index(["panel", "series", "x"])["y"].sort_index()
        ours, theirs = (means[f"{workload} {_ENDS}", whose] for whose in ("ours", "published"))
        worst = (ours - theirs).abs().max()
        return f"at most {worst:.2f} points apart", decided(worst <= MARGIN, worst > MARGIN)

    return judge


PAPER = Paper(
    "FGD",
    "the six placers follow the rules in its authors' code, which we did not run.",
    [
        Claim(
            f"All six placers allocate what theirs do on `{workload}` (our margin: 0.5 points)",
            fgd_published,
            _agrees(workload),
        )
        for workload in WORKLOADS
    ],
)
