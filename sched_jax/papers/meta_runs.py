"""Runs the learned placers, their baselines and their controls on tasks that training never saw."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from ..methods.meta.checkpoints import allocator_of
from ..methods.meta.exploring import Explorer
from ..methods.meta.loop import Findings, Loop
from ..methods.meta.placers import Greedy, initial_params
from ..methods.meta.recipe import HARMONY, Recipe
from ..methods.meta.samples import fit_linear, predict
from ..methods.meta.training import adapted, read_start
from ..nets.weights import Params
from ..registry import make_policy
from ..scenario.building import make_scenario
from ..sim.interface import Policy
from .experiment import Setup
from .networks import SHIFTED, STEADY, Controls

BASELINES = ("load_balance", "bin_pack", "tetris")
BUDGETS = (16, 32, 64, 128, 256)  # of real samples
HELD_OUT = 256

PolicyFn = Callable[[int, int], Policy]  # from a task and a training seed, to the policy for them


def _changes(task: int, strength: float) -> dict[str, Any]:
    return {"workload": {"task": task}, "physics": {"interference": strength}}


def _loop(task: int, seed: int, strength: float = 1.0, **recipe: Any) -> Loop:
    scenario = make_scenario("interference", **_changes(task, strength))
    own_seed = seed + 1000 * (task + 1)  # so that no two tasks share workloads or a prior
    return Loop.of(scenario, allocator_of("harmony", scenario, {}), Recipe(**recipe), own_seed)


def _policy(loop: Loop, params: Params, findings: Findings) -> Policy:
    return loop.allocator.replace(placer=loop.placer(params, findings))


def pooled(by_seed: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Averages each replica's mean JCT over the training seeds."""
    means = pd.concat(by_seed).groupby("replica", as_index=False)[["mean_jct"]].mean()
    return means.assign(policy="it")


class Placers:
    """Runs placers on the setup's replicas of each task. `strength` is that of interference."""

    def __init__(self, setup: Setup, controls: Controls) -> None:
        self.setup, self.controls = setup, controls
        self._adapted = functools.cache(self._adapt)

    def _run(
        self, make: PolicyFn, tasks: Sequence[int], seeds: Sequence[int], strength: float = 1.0
    ) -> list[pd.DataFrame]:
        """Gives a table for each training seed, which holds the replicas of all the tasks."""

        def of_task(task: int, seed: int) -> pd.DataFrame:
            own = replace(self.setup, seed=self.setup.seed + task)
            runs = own.run("interference", {"placer": make(task, seed)}, **_changes(task, strength))
            return runs["placer"][["mean_jct"]]

        tables = (pd.concat([of_task(t, seed) for t in tasks], ignore_index=True) for seed in seeds)
        return [table.assign(replica=table.index) for table in tables]

    def fixed(self, name: str, tasks: Sequence[int], strength: float = 1.0) -> pd.DataFrame:
        """Runs a policy that learns nothing."""

        def make(task: int, seed: int) -> Policy:
            return make_policy(name, make_scenario("interference", **_changes(task, strength)))

        return pooled(self._run(make, tasks, [0], strength))

    def _start(self, method: str, seed: int) -> Params:
        if method == "random":
            return initial_params(jax.random.key(seed))
        return read_start(self.controls.starts[method][seed], "meta")[0]

    def _adapt(
        self, method: str, task: int, seed: int, strength: float
    ) -> tuple[Loop, Params, Findings]:
        loop = _loop(task, seed, strength)
        return loop, *adapted(loop, self._start(method, seed))

    def from_start(self, method: str, tasks: Sequence[int], strength: float = 1.0) -> list[Any]:
        """Runs `meta`, adapted to each task from the start that `method` trained."""
        seeds = self.controls.seeds if method == "random" else sorted(self.controls.starts[method])
        return self._run(
            lambda *key: _policy(*self._adapted(method, *key, strength)), tasks, seeds, strength
        )

    def compared(self, *, shifted: bool) -> dict[str, list[pd.DataFrame]]:
        """Runs `meta` and then each other placer, and gives their replicas by training seed."""
        controls, seeds = self.controls, self.controls.seeds
        tasks = controls.shifted if shifted else controls.steady
        before = dict(zip(SHIFTED, STEADY, strict=True))

        def linear(task: int, seed: int) -> Policy:
            loop, _, findings = self._adapted(Recipe.method, task, seed, 1.0)
            return loop.allocator.replace(placer=Greedy(fit_linear(findings.samples, loop.types)))

        def harmony(task: int, seed: int) -> Policy:
            if not shifted:
                return make_policy("harmony", checkpoint=controls.harmony[task, seed])
            loop = _loop(task, seed, **HARMONY)
            start = read_start(controls.harmony[before[task], seed], "harmony")[0]
            return _policy(loop, *adapted(loop, start))

        def stale(task: int, seed: int) -> Policy:
            return _policy(*self._adapted(Recipe.method, before[task], seed, 1.0))

        learned = {"`least_interference`": linear, "`harmony`": harmony}
        learned |= {"`meta`, not adapted again": stale} if shifted else {}
        return {
            "`meta`": self.from_start(Recipe.method, tasks),
            **{f"`{name}`": [self.fixed(name, tasks)] * len(seeds) for name in BASELINES},
            **{label: self._run(make, tasks, seeds) for label, make in learned.items()},
            "`oracle_greedy`": [self.fixed("oracle_greedy", tasks)] * len(seeds),
        }

    def _by_stage(
        self, policies: Mapping[tuple[int, int], Sequence[Policy]], tasks: Sequence[int]
    ) -> list[pd.DataFrame]:
        """Runs the first policy of every task and seed, then the second, and so on."""

        def run(stage: int) -> pd.DataFrame:
            return pooled(self._run(lambda *key: policies[key][stage], tasks, self.controls.seeds))

        return [run(stage) for stage in range(min(map(len, policies.values())))]

    def steps_from(self, method: str) -> list[pd.DataFrame]:
        """Runs a start after a shift: unchanged on the first samples, and then after each step."""
        policies = {}
        for task, seed in itertools.product(self.controls.shifted, self.controls.seeds):
            loop, start = _loop(task, seed), self._start(method, seed)
            steps = list(loop.adapt(start))
            policies[task, seed] = [_policy(loop, *at) for at in [(start, steps[0][1]), *steps]]
        return self._by_stage(policies, self.controls.shifted)

    def explored(self) -> tuple[dict[Any, pd.DataFrame], dict[Any, pd.Series]]:
        """Gives the replicas and the models' errors, each by way of exploring and by budget."""
        runs, errors = {}, {}
        for mode, recipe in {"directed": {}, "random": HARMONY}.items():
            keys = itertools.product(STEADY, self.controls.seeds)
            found = {key: self._explore(*key, recipe) for key in keys}
            policies = {key: [policy for policy, _ in stages] for key, stages in found.items()}
            for at, rows in enumerate(self._by_stage(policies, STEADY)):
                runs[mode, BUDGETS[at]] = rows
                errors[mode, BUDGETS[at]] = pd.Series([stages[at][1] for stages in found.values()])
        return runs, errors

    def _explore(self, task: int, seed: int, recipe: dict[str, Any]) -> list[tuple[Policy, float]]:
        """Gives the policy and its model's error at each budget."""
        loop = _loop(task, seed, **recipe, samples=BUDGETS[-1])
        params, demand = self._start(Recipe.method, seed), loop.own_task.demands[0]
        learner_key, test_key = jax.random.split(jax.random.key(loop.seed))
        findings, stages = loop.nothing_found(learner_key), []
        # These come from the untrained placer, so they are the same for both ways of exploring.
        untrained = loop.allocator.replace(placer=loop.placer(params, findings))
        held_out = loop.real.measure(Explorer(untrained, 0.0, 1.0), demand, HELD_OUT, test_key)
        for budget in BUDGETS:
            findings = loop.explore(params, findings, demand, budget)
            predicted = predict(loop.model(findings), held_out).mean(axis=0)
            error = np.sqrt(np.mean((predicted - np.log(held_out.slowdown)) ** 2))
            stages.append((_policy(loop, params, findings), float(error)))
        return stages
