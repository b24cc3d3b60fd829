"""Builds one observation by hand, and asks a policy for its decision."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array, lax
from jaxtyping import Int, PRNGKeyArray

from ..backend.compiler import Compiler
from ..cluster.cluster import Cluster
from ..errors import InputError, PolicyError, as_tuple, check_choice, check_count, check_number
from ..io.formats.records import NODE_LIMITS
from ..io.traces import read_trace
from ..registry import make_policy
from ..scenario.building import make_scenario
from ..scenario.presets import Scenario
from ..scenario.simulator import build
from ..sim.core import Sim
from ..sim.interface import IDLE, Decision, Observation, Policy
from ..sim.state import Fault
from ..workload.jobs import MAX_SECONDS, MIN_SECONDS, Request

MAX_JOBS = 4096
_AS_IN_TRACES = (
    "model",
    "min_gpus",
    "max_gpus",
    "batch_size",
    "priority",
    "target",
    "user",
    "group",
    *NODE_LIMITS,
)
_SO_FAR = ("progress", "run_time", "gpu_time", "age", "pause_left", "restarts")
_KEYS = ("num_gpus", "remaining", "nodes", "scaling", *_SO_FAR, *_AS_IN_TRACES)

Job = dict[str, Any]


def make_observation(
    jobs: Sequence[Mapping[str, Any]] | pd.DataFrame, scenario: Scenario | str = "pollux"
) -> Observation:
    """Builds what a policy would be shown if just these jobs were in a cluster.

    Args:
        jobs: A dict for each job, or a data frame. Job number `i` is in slot `i`. Each needs
            `num_gpus`, its request, and `remaining`, its seconds of work left. A running job has
            `nodes`, which lists the node of each GPU that it holds. A job may also have the
            trace columns `model`, `min_gpus`, `max_gpus`, `batch_size`, `priority`, `target`,
            `user`, `group`, `partition`, `gpu_type`, `constraint`, `num_nodes`, `exclusive` and
            those of levels and pods, and the observation's `progress`, `run_time`, `gpu_time`,
            `age`, `pause_left`, `restarts` and `scaling`.
        scenario: Gives the cluster, the physics and the models. Its own jobs are not used.

    Returns:
        An `Observation` with true values, in which speeds and link loads follow from the
        placement. The older job counts as the earlier arrival; at equal ages, the first listed.
    """
    scenario = make_scenario(scenario) if isinstance(scenario, str) else scenario
    rows = _checked(jobs, scenario.cluster.build().num_gpus)
    world, workload = build(_with_jobs(scenario, rows))
    for number, job in enumerate(rows):
        if "model" in job:
            check_choice(f"model of job {number}", job["model"], world.models)
    request = jax.device_get(workload.table.request)
    holding = _Holding(_allocation(rows, world.cluster, request))
    scalings = {at: _scaling(at, job, request) for at, job in enumerate(rows) if "scaling" in job}
    sim = Sim(world, workload.source, len(rows))
    seen, fault, culprit = cast(
        tuple[Observation, int, int], Compiler().call(_observe, sim, holding)
    )
    if int(fault) in (Fault.WRONG_NODE, Fault.NODE_COUNT, Fault.SHARED_NODE):
        raise InputError(
            f"job {culprit}'s nodes break its partition, gpu_type, constraint, num_nodes or "
            "required_level, or an "
            "exclusive job shares one of them"
        )

    scaling = np.array(seen.scaling)
    for at, speeds in scalings.items():
        scaling[at] = np.pad(speeds, (0, scaling.shape[1] - len(speeds)), mode="edge")
    given = {
        key: np.array([job[key] for job in rows], getattr(seen, key).dtype)
        for key in ("remaining", *_SO_FAR)
    }
    rank = np.argsort(np.argsort(-given["age"], kind="stable")).astype(np.int32)
    others = {"now": given["age"].max(), "arrival_rank": rank, "scaling": scaling}
    return seen.replace(is_new=seen.present, **jax.device_put(given | others))


def decide(
    policy: Policy | str, observation: Observation, key: PRNGKeyArray | None = None
) -> Decision:
    """Asks a policy for one decision, as if it saw each of the jobs for the first time.

    Args:
        policy: A `Policy`, or the name of a built-in one, which then has its default knobs.
        observation: From `make_observation`, `Sim.observe` or an environment.
        key: A random key, for a policy that draws random numbers.

    Returns:
        The `Decision`, whose `gpu_job` has the slot that gets each GPU, or -1, by node. It is not
        checked for feasibility; `check_policy` does that.
    """
    policy = make_policy(policy) if isinstance(policy, str) else policy
    if not isinstance(policy, Policy):
        raise InputError(f"decide takes a Policy or its name, not {type(policy).__name__}")
    if not isinstance(observation, Observation) or observation.present.ndim != 1:
        raise InputError("decide takes one Observation, such as make_observation gives")
    if observation.servers is not None and not policy.services().places_servers:
        raise InputError("these jobs need parameter servers, which this policy does not place")
    arguments = (policy, observation, jax.random.key(0) if key is None else key)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
        return _first_decision(*arguments)
    decision: Decision = Compiler().call(_first_decision, *arguments)
    return decision


def _first_decision(policy: Policy, observation: Observation, key: PRNGKeyArray) -> Decision:
    # A policy sets up its memory of a job when that job is new.
    observation = observation.replace(is_new=observation.present)
    answer: Any = policy.decide(policy.init(observation), observation, key)
    if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], Decision)):
        raise PolicyError("a policy's decide must return its memory and a Decision")
    return answer[1]


class _Holding(Policy):
    """Starts the running jobs, and stops the clock an instant later."""

    gpu_job: Int[np.ndarray, "nodes bays"]

    def decide(
        self, memory: Any, observation: Observation, key: PRNGKeyArray
    ) -> tuple[Any, Decision]:
        return memory, Decision(jnp.asarray(self.gpu_job), wake_after=0.0)


def _observe(sim: Sim, holding: _Holding) -> tuple[Observation, Array, Array]:
    """Lets the engine fill in all that follows: one step admits the jobs, and one places them."""
    begun = sim.init(holding, jax.random.key(0))
    placed = lax.fori_loop(0, 2, lambda _, state: sim.step(holding, state), begun)
    return sim.observe(placed), placed.state.fault, placed.state.culprit


def _checked(jobs: object, num_gpus: int) -> list[Job]:
    """Gives each job as a dict, with the defaults of what has happened to it so far."""
    listed = jobs.to_dict("records") if isinstance(jobs, pd.DataFrame) else jobs
    if not isinstance(listed, Sequence) or not all(isinstance(job, Mapping) for job in listed):
        raise InputError("jobs must be a list of dicts, such as {'num_gpus': 2, 'remaining': 60}")
    check_count("the number of jobs", len(listed), 1, MAX_JOBS)
    rows = []
    for number, given in enumerate(listed):
        for key in given:
            check_choice(f"key of job {number}", key, _KEYS)
        job = {key: own for key, own in given.items() if np.ndim(own) or not pd.isna(own)}
        if missing := [key for key in ("num_gpus", "remaining") if key not in job]:
            raise InputError(f"job {number} needs {' and '.join(missing)}")
        its = f"job {number}'s"
        for key in job.keys() & {"num_gpus", "restarts"}:
            is_whole = isinstance(job[key], float) and job[key].is_integer()  # as a frame has it
            limits = (1, num_gpus) if key == "num_gpus" else (0, 10**9)
            job[key] = check_count(f"{its} {key}", int(job[key]) if is_whole else job[key], *limits)
        for key in job.keys() & {"remaining", *_SO_FAR}:
            low = MIN_SECONDS if key == "remaining" else 0
            high = MAX_SECONDS * (num_gpus if key == "gpu_time" else 1)
            job[key] = check_number(f"{its} {key}", job[key], low, high)
        run_time = job.setdefault("run_time", job.setdefault("progress", 0))
        defaults = {"gpu_time": run_time * job["num_gpus"], "age": run_time}
        rows.append(defaults | {"pause_left": 0, "restarts": 0} | job)
    return rows


def _with_jobs(scenario: Scenario, rows: list[Job]) -> Scenario:
    """Gives the scenario whose trace is these jobs, all submitted at once."""
    table = pd.DataFrame(rows)
    # No job may end in the instant for which the engine runs.
    duration = (table["remaining"] + table["progress"]).clip(lower=1)
    trace = table.filter(["num_gpus", *_AS_IN_TRACES]).assign(
        job_id=table.index, submit_time=0, duration=duration
    )
    try:
        read = read_trace(trace)
    except InputError as error:
        raise InputError(str(error).replace("<data frame>", "jobs")) from None
    return dataclasses.replace(
        scenario,
        trace=read,
        load=None,
        resample=False,
        effects={},
        knowledge="oracle",
        physics=scenario.physics.replace(round=None),
        workload=dataclasses.replace(scenario.workload, history=None),
    )


def _allocation(rows: list[Job], cluster: Cluster, request: Request) -> np.ndarray:
    has_gpu = np.asarray(cluster.has_gpu)
    gpu_job = np.full(has_gpu.shape, IDLE, np.int32)
    for number, job in enumerate(rows):
        nodes = as_tuple(job.get("nodes", ()))
        fewest, most = int(request.min_gpus[number]), int(request.max_gpus[number])
        if nodes and not fewest <= len(nodes) <= most:
            counts = f"{fewest} to {most}" if fewest < most else str(most)
            raise InputError(
                f"job {number}'s nodes must list the node of each of its {counts} GPUs, "
                f"but lists {len(nodes)}"
            )
        for given in nodes:
            node = check_count(f"each of job {number}'s nodes", given, 0, cluster.num_nodes - 1)
            free = np.flatnonzero(has_gpu[node] & (gpu_job[node] == IDLE))
            if not len(free):
                raise InputError(
                    f"job {number} asks for more of node {node} than its {has_gpu[node].sum()} GPUs"
                )
            gpu_job[node, free[0]] = number
    return gpu_job


def _scaling(number: int, job: Job, request: Request) -> list[float]:
    speeds = [check_number(f"job {number}'s scaling", x, 1e-9) for x in as_tuple(job["scaling"])]
    fewest, most = int(request.min_gpus[number]), int(request.max_gpus[number])
    if len(speeds) != most - fewest + 1:
        raise InputError(
            f"job {number}'s scaling must list a speed for each count from its min_gpus, {fewest}, "
            f"to its max_gpus, {most}, but lists {len(speeds)}"
        )
    return speeds
