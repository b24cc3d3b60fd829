"""A cheap, an elastic and a learned policy through every interface: cold, warm and at two sizes.

Each time is that of a new process, with importing. It is cold with an empty cache on disk, and
warm with the cache that the cold run left.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from sched_jax.envs.environment import make_env
from sched_jax.registry import make_policy
from sched_jax.report.table import grid
from sched_jax.run.comparison import compare
from sched_jax.run.training import make_trainer
from sched_jax.scenario.building import make_scenario
from sched_jax.scenario.presets import Scenario
from sched_jax.scenario.simulator import make_sim
from sched_jax.sim.core import replica_key
from sched_jax.sim.interface import Decision, Observation, Policy, Services

from .timing import SCRIPT, time_command, with_cache_in

POLICIES = ("srtf", "optimus", "dars")
SIZES = ((16, 160, 16), (32, 640, 64))  # nodes, jobs and replicas of `pollux`
_WINDOW = 256


class _Trainable(Policy):
    """Gives any policy a parameter, so that a trainer takes it."""

    inner: Policy
    params: Any

    def services(self) -> Services:
        return self.inner.services()

    def init(self, observation: Observation) -> Any:
        return self.inner.init(observation)

    def decide(self, memory: Any, seen: Observation, key: PRNGKeyArray) -> tuple[Any, Decision]:
        return self.inner.decide(
            memory, seen.replace(remaining=seen.remaining * jnp.exp(self.params)), key
        )


def _by_compare(scenario: Scenario, policy: Policy, replicas: int) -> Callable[[], Any]:
    return lambda: compare(scenario, {"it": policy}, replicas=replicas)


def _by_vmap(scenario: Scenario, policy: Policy, replicas: int) -> Callable[[], Any]:
    sim = make_sim(scenario, window=min(_WINDOW, scenario.workload.jobs))
    rollouts = jax.jit(jax.vmap(lambda key: sim.rollout(policy, key)))
    return lambda: rollouts(replica_key(0, jnp.arange(replicas)))


def _by_environment(scenario: Scenario, policy: Policy, replicas: int) -> Callable[[], Any]:
    jobs = scenario.workload.jobs
    env = make_env(scenario, window=min(_WINDOW, jobs), services=policy.services())

    def play(key: PRNGKeyArray) -> Any:
        def step(carry: tuple[Any, Observation, Any], _: Any) -> Any:
            episode, seen, memory = carry
            memory, decision = policy.decide(memory, seen, key)
            episode, seen, reward, *_ = env.step(episode, decision)
            return (episode, seen, memory), reward

        episode, seen = env.reset(key)
        return jax.lax.scan(step, (episode, seen, policy.init(seen)), length=2 * jobs)[1].sum()

    episodes = jax.jit(jax.vmap(env.by_replica(play)))
    return lambda: episodes(replica_key(0, jnp.arange(replicas)))


def _by_trainer(scenario: Scenario, policy: Policy, replicas: int) -> Callable[[], Any]:
    window = min(_WINDOW, scenario.workload.jobs)
    recipe = {"batch": replicas, "window": window, "loads": (1, 1)}
    trainable, key = _Trainable(policy, jnp.zeros(1)), jax.random.key(0)
    trainer = make_trainer(trainable, scenario, recipe)
    step, state = jax.jit(trainer.step), trainer.init(trainable.params, key)
    return lambda: step(state, key)


_INTERFACES = {
    "compare": _by_compare,
    "vmap": _by_vmap,
    "environment": _by_environment,
    "trainer": _by_trainer,
}


def measure_interfaces(policies: Sequence[str]) -> list[str]:
    rows = []
    for nodes, jobs, replicas in SIZES:
        for policy in policies:
            for interface in ("command", *_INTERFACES):
                cold, warm, again = _times(interface, policy, nodes, jobs, replicas)
                cells = [f"{cold:.1f}", f"{warm:.1f}", "" if again is None else f"{again:.3g}"]
                rows.append([interface, policy, f"{replicas} x {jobs}", *cells])
    return [
        grid(["through", "policy", "replicas x jobs", "cold (s)", "warm (s)", "again (s)"], rows)
    ]


def _times(
    interface: str, policy: str, nodes: int, jobs: int, replicas: int
) -> tuple[float, float, float | None]:
    """Gives the seconds when cold, when warm, and of a second call in one process."""
    with tempfile.TemporaryDirectory() as folder:
        python, noted = [sys.executable, "-P"], Path(folder, "again")
        words = [
            *python,
            "-m",
            __name__,
            json.dumps([interface, policy, nodes, jobs, replicas, str(noted)]),
        ]
        if interface == "command":
            keys = [f"cluster.nodes={nodes}", f"workload.jobs={jobs}", f"replicas={replicas}"]
            keys += [f"policy={policy}", f"out={folder}/out", "overwrite=true"]
            words = [*python, "-c", SCRIPT, "simulate", *keys]
        whole, again = [], []
        for _ in ("cold", "warm"):
            whole.append(time_command(words, with_cache_in(folder)))
            again.append(float(noted.read_text()) if noted.exists() else 0.0)
    return whole[0] - again[0], whole[1] - again[1], min(again) or None


def _run_twice(interface: str, name: str, nodes: int, jobs: int, replicas: int, noted: str) -> None:
    scenario = make_scenario(cluster={"nodes": nodes}, workload={"jobs": jobs})
    run = _INTERFACES[interface](scenario, make_policy(name, scenario), replicas)
    jax.block_until_ready(run())
    began = time.perf_counter()
    jax.block_until_ready(run())
    Path(noted).write_text(str(time.perf_counter() - began))


if __name__ == "__main__":
    _run_twice(*json.loads(sys.argv[1]))
