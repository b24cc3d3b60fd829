"""The lower bound of each replica of a run."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from ..backend import hosts
from ..backend.compiler import Compiler
from ..sim import programs
from ..sim.core import Sim
from ..sim.interface import Policy
from ..sim.runner import Runner
from ..sim.state import World
from ..sim.varying import KNOB
from ..workload.jobs import Jobs
from ..workload.pacing import exact
from .dual import dual_value, least_costs
from .prices import find_prices
from .relaxation import Relaxation, Relaxed, relax

MAX_PRICED_JOBS = 5000  # a replica with more gets only the floor
PROGRESS_LABEL = "(lower bound)"
_JOBS_IN_CHUNK = 16384


def size_note(num_jobs: int, trim: float) -> list[str]:
    """Says so if replicas of this size get only the floor."""
    if num_jobs - 2 * int(trim * num_jobs) <= MAX_PRICED_JOBS:
        return []
    return [
        f"With more than {MAX_PRICED_JOBS:,} jobs, the lower bound is only the floor: the mean "
        "JCT if each job ran alone at its top speed."
    ]


def _solve(problems: Relaxation) -> tuple[Array, Array]:
    prices = jax.vmap(find_prices)(problems)
    return prices, jax.vmap(least_costs)(problems, prices)


def bounds_of(batch: Sequence[Relaxed], compiler: Compiler) -> list[float]:
    """Solves relaxations of one shape side by side."""
    if len(batch[0].problem.release) > MAX_PRICED_JOBS:
        return [each.floor for each in batch]
    problems = jax.tree.map(lambda *arrays: np.stack(arrays), *(each.problem for each in batch))
    prices, costs = map(np.asarray, compiler.call(_solve, problems))
    duals = [
        dual_value(*own) for own in zip((e.problem for e in batch), prices, costs, strict=True)
    ]
    # Prices that overflowed prove nothing.
    return [
        max(each.floor, each.delay + dual) if np.isfinite(dual) else each.floor
        for each, dual in zip(batch, duals, strict=True)
    ]


def _drawn(runner: Runner, replicas: Int[np.ndarray, " chunk"]) -> Iterator[tuple[World, Jobs]]:
    """Gives the world and the jobs that each replica's policies meet."""
    settings: Mapping[str, object] = {
        key: exact(values[replicas])
        for key, values in runner.settings.items()
        if not key.startswith(KNOB)
    }
    seed, changes = np.uint32(runner.seed), None
    if runner.settings:
        sim = Sim(runner.world, runner.source, 0)
        jobs, changes = runner.compiler.call(
            programs.draw_varied, sim, seed, replicas, settings, devices=1
        )
    else:
        jobs = runner.compiler.call(programs.draw, runner.source, seed, replicas, devices=1)
    leaves, structure = jax.tree.flatten(jax.device_get((jobs, changes)))
    no_policy = Policy()  # type: ignore[no-untyped-call]
    for row in np.flatnonzero(replicas >= 0):
        own_jobs, own = jax.tree.unflatten(structure, [leaf[row] for leaf in leaves])
        yield runner.world if own is None else own.applied(runner.world, no_policy)[0], own_jobs


def lower_bounds(runner: Runner, replicas: int) -> Float[np.ndarray, " replicas"]:
    """Gives, for each replica, a mean JCT that no policy can beat."""
    num_jobs, compiler = runner.source.num_jobs, runner.compiler
    # The jobs that `trim` leaves out could wait until all others have ended.
    kept = slice(int(runner.trim * num_jobs), num_jobs - int(runner.trim * num_jobs))
    size = min(max(_JOBS_IN_CHUNK // num_jobs, 1), 32)
    padded = np.arange(-(-replicas // size) * size, dtype=np.int32)
    chunks = list(np.where(padded < replicas, padded, -1).reshape(-1, size))

    def of_chunk(chunk: np.ndarray) -> list[float]:
        batch = [
            relax(world, jax.tree.map(lambda column: column[kept], jobs), compiler)
            for world, jobs in _drawn(runner, chunk)
        ]
        if runner.vectorised:
            full = batch + batch[:1] * (min(size, replicas) - len(batch))
            found = bounds_of(full, compiler)[: len(batch)]
        else:
            pool = ThreadPoolExecutor(runner.cores)
            try:
                found = list(pool.map(lambda each: bounds_of([each], compiler)[0], batch))
            finally:
                pool.shutdown(cancel_futures=True)
        runner.on_progress(PROGRESS_LABEL, len(batch) * num_jobs)
        return found

    return np.concatenate(hosts.shared(lambda own: list(map(of_chunk, own)), chunks))
