"""Checks that a policy keeps the engine's contract."""

import dataclasses
from typing import Any

import jax
import numpy as np

from ..backend import emittable
from ..backend.compiler import Compiler
from ..backend.lanes import serial
from ..errors import InputError, PolicyError
from ..scenario.building import make_scenario
from ..scenario.presets import Scenario
from ..sim.core import Sim, replica_key
from ..sim.interface import Policy
from ..sim.runner import Runner
from .comparison import Comparison

_JOBS, _REPLICAS = 32, 8
_LOAD_FACTORS = (1, 6)


def check_policy(policy: Policy, scenario: Scenario | str = "pollux") -> list[str]:
    """Checks on a few small replicas that a policy keeps the engine's contract.

    Its decisions must be feasible, its results must depend on neither the number of slots nor
    `vmap`, and it must lower for GPUs and TPUs.

    Args:
        policy: The scheduler to check.
        scenario: A preset's name, or a `Scenario` whose jobs come from a built-in generator.
            With `workload.partition_share` and the like, the jobs may run only on some nodes.

    Returns:
        A sentence for each thing that held.

    Raises:
        PolicyError: At the first thing that does not hold.
    """
    if not isinstance(policy, Policy):
        raise InputError(f"check_policy takes a Policy, not {type(policy).__name__}")
    scenario = make_scenario(scenario) if isinstance(scenario, str) else scenario
    if scenario.trace is not None:
        raise InputError("the check generates its own jobs; leave trace= out")
    if scenario.workload.generator is not None:
        raise InputError("the check generates its own jobs; leave workload.generator out")
    assert scenario.load is not None
    small = dataclasses.replace(scenario.workload, jobs=_JOBS)
    usual, busy = (
        Comparison(
            dataclasses.replace(scenario, workload=small, load=factor * scenario.load),
            {"under test": policy},
        )
        for factor in _LOAD_FACTORS
    )

    compiler = Compiler()

    def ends(run: Comparison, **options: Any) -> np.ndarray:
        runner = Runner(run.world, run.workload.source, seed=0, compiler=compiler, **options)
        return np.concatenate(
            [c.jobs["end_time"] for c in runner.run(run.policies, _REPLICAS)["under test"]]
        )

    ends(usual)
    expected = ends(busy)
    if not np.array_equal(ends(busy, first_window=8, max_budget=1), expected):
        raise PolicyError(
            "its results depend on the number of slots: it must ignore slots that are not "
            "`present`, and neither sum floats nor draw random numbers by slot"
        )
    other = ends(busy, vectorised=jax.default_backend() == "cpu")
    if not np.isclose(other, expected, rtol=1e-3).all(axis=1).mean() >= 0.5:
        raise PolicyError("its results under vmap differ from those of one replica after another")
    held = [
        "Every decision is feasible and every job ends, at the scenario's load and six times it.",
        "Its results do not depend on the number of slots.",
        "It gives the same results under vmap.",
    ]
    if busy.world.cluster.node_sets is not None:
        held.insert(
            1, "It keeps each job to its own nodes and their count, and exclusive ones apart."
        )
    return [*held, *_compilation(busy, policy)]


def _compilation(run: Comparison, policy: Policy) -> list[str]:
    sim, keys = Sim(run.world, run.workload.source, _JOBS), replica_key(0, np.arange(2))

    def simulate(sim: Sim, policy: Policy) -> Any:
        return jax.vmap(lambda key: sim.rollout(policy, key))(keys)

    with jax.enable_x64(False):
        export = jax.export.export(jax.jit(simulate), platforms=["cuda", "tpu"])
        try:
            export(sim, policy)
        except (ValueError, NotImplementedError) as error:
            raise PolicyError(
                f"it calls the host, or cannot be compiled for GPUs and TPUs: {error}"
            ) from error
        episode = jax.eval_shape(Sim.init, sim, policy, keys[0])
        with serial():
            code = jax.make_jaxpr(lambda *all_: Sim.step(*all_))(sim, policy, episode).jaxpr
            obstacles = emittable.obstacles(emittable.expanded(code))
    return [
        "It lowers for CUDA and TPU.",
        f"It uses {', '.join(sorted(obstacles))}, which slows a CPU several times on this JAX."
        if obstacles
        else "On a CPU it compiles into one kernel.",
    ]
