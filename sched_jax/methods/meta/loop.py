"""The closed loop: measure the real cluster, refit the ensemble, train inside it."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray, UInt32

from ...backend.pytree import PyTreeNode
from ...errors import InputError, TrainingError
from ...learn.episodes import training_sim
from ...learn.run import training_and_validation
from ...learn.task import Trainer, TrainState
from ...policies.base import Heuristic
from ...policies.weights import Params
from ...scenario.matching import build_for
from ...scenario.presets import Scenario
from ...scenario.simulator import build
from ...workload.generate import Generator
from ...workload.tasks import FIRST_TRAINING_TASK, task
from .clusters import Demand, Imagined, RealCluster, imagined
from .exploring import Explorer
from .placers import Network
from .recipe import Recipe
from .samples import Samples, draw_prior, ensemble_of, refit
from .slowdown import SlowdownModel

_ROUND = 8  # samples between refits, at first; later an eighth of those in hand
_LOAD_FACTORS = (0.8, 1.25)  # of the training tasks, where a scenario has no tasks of its own
MAX_RECORDED_GB = 2


class Findings(PyTreeNode):
    """The samples of one task and the ensemble fitted to them. Tasks share neither."""

    samples: Samples
    ensemble: Params
    key_data: UInt32[Array, " words"]


@dataclass
class Loop:
    """A scenario's real cluster and its learned model, and the steps that go between them."""

    recipe: Recipe
    allocator: Heuristic
    types: tuple[str, ...]
    real: RealCluster
    own_task: Imagined
    seed: int

    @staticmethod
    def of(scenario: Scenario, allocator: Heuristic, recipe: Recipe, seed: int) -> "Loop":
        world, workload = build_for(scenario, {"the placer": allocator})
        source = workload.source
        size = 8 * source.num_jobs * world.cluster.num_nodes * (len(world.models) + 1) / 1e9
        if size > MAX_RECORDED_GB:
            raise InputError(
                f"measuring {source.num_jobs:,} jobs on {world.cluster.num_nodes:,} nodes would "
                f"take {size:,.1f} GB, past the limit of {MAX_RECORDED_GB}; use fewer of either"
            )
        seed, _ = training_and_validation(seed)
        sim = training_sim(world, source, recipe.window)
        real = RealCluster(sim, scenario.estimator.speed_error, seed)
        shares = np.asarray(source.shares) if isinstance(source, Generator) else None
        tasks = Imagined(imagined(sim), allocator, [Demand(shares)], seed)
        return Loop(recipe, allocator, world.models, real, tasks, seed)

    def training_tasks(self, scenario: Scenario) -> Imagined:
        own, count = self.own_task.episodes.sim.source, self.recipe.tasks
        if scenario.trace is not None or scenario.workload.sizes != "interference":
            factors = np.geomspace(*_LOAD_FACTORS, 2 * count + 1)[1::2]
            return dataclasses.replace(self.own_task, demands=[Demand(None, x) for x in factors])
        demands = []
        for number in range(FIRST_TRAINING_TASK, FIRST_TRAINING_TASK + count):
            workload = dataclasses.replace(scenario.workload, task=number)
            other = dataclasses.replace(scenario, workload=workload, load=task(number).load)
            source = build(other)[1].source
            assert isinstance(source, Generator) and isinstance(own, Generator)
            demands.append(Demand(np.asarray(source.shares), own.mean_gap / source.mean_gap))
        return dataclasses.replace(self.own_task, demands=demands)

    def nothing_found(self, key: PRNGKeyArray) -> Findings:
        samples = Samples.empty(self.recipe.samples, self.types)
        return Findings(samples, draw_prior(key, self.types), jax.random.key_data(key))

    def model(self, findings: Findings) -> SlowdownModel:
        model: SlowdownModel = ensemble_of(findings.ensemble, self.types)
        return model

    def placer(self, params: Params, findings: Findings) -> Network:
        return Network(self.model(findings), params=params)

    def explore(self, params: Params, findings: Findings, demand: Demand, until: int) -> Findings:
        """Measures and refits in rounds, until the findings hold `until` samples."""
        key, recipe = jax.random.wrap_key_data(findings.key_data), self.recipe
        bonuses = (recipe.bonus, 0.0) if recipe.explore == "directed" else (0.0, recipe.bonus)
        while (count := findings.samples.count) < until:
            explorer = Explorer(
                self.allocator.replace(placer=self.placer(params, findings)), *bonuses
            )
            size = min(max(_ROUND, count // 8), until - count)
            new = self.real.measure(explorer, demand, size, jax.random.fold_in(key, 2 + count))
            samples = jax.tree.map(
                lambda old, new, at=count: np.concatenate([old[:at], new, old[at + len(new) :]]),
                jax.device_get(findings.samples),
                new,
            )
            ensemble = refit(findings.ensemble, samples, key, self.types)
            findings = findings.replace(samples=samples, ensemble=ensemble)
        return findings

    def tuned(self, start: Params, model: SlowdownModel, key: PRNGKeyArray) -> Params:
        """Takes the recipe's steps of adaptation in an ensemble that is fitted already."""
        tasks = dataclasses.replace(self.own_task, models=[jax.device_get(model)])
        trainer = self.recipe.adaptation(tasks)
        state = trainer.start(start, key)
        for step in range(self.recipe.steps):
            state = _finite(trainer.iterate(state, jax.random.fold_in(key, step), 0))
        return state.params

    def adapt(self, start: Params) -> Iterator[tuple[Params, Findings]]:
        """Adapts to the scenario's task, and yields the network and findings after each step."""
        trainer = ClosedLoop(self, self.own_task, self.recipe.adaptation(self.own_task))
        start_key, key = jax.random.split(jax.random.fold_in(jax.random.key(self.seed), 1))
        state, steps = trainer.start(trainer.blank(start, start_key), key), self.recipe.steps
        for step in range(steps):
            done = step / (steps - 1) if steps > 1 else 1
            state = _finite(trainer.iterate(state, jax.random.fold_in(key, step), done))
            yield state.params["network"], state.params["findings"][0]
        if not steps:
            yield start, trainer.measured(state.params, 1)["findings"][0]


def _finite(state: TrainState) -> TrainState:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
        raise TrainingError("adaptation reached NaN; try a lower train.step_rate")
    return state


@dataclass(frozen=True)
class ClosedLoop:
    """A trainer that takes its real samples between the iterations of another.

    Its parameters are the network and, by task, the findings, so that a run saves both.
    """

    loop: Loop
    tasks: Imagined
    inner: Trainer

    @property
    def episodes(self) -> int:
        return self.inner.episodes

    def blank(self, network: Params, key: PRNGKeyArray) -> Params:
        keys = jax.random.split(key, self.tasks.count)
        return {"network": network, "findings": [self.loop.nothing_found(key) for key in keys]}

    def start(self, params: Params, key: PRNGKeyArray) -> TrainState:
        return self.inner.start(params["network"], key).replace(params=params)

    def measured(self, params: Params, done: float) -> Params:
        """Takes the real samples that are due once the share `done` of the run lies behind.

        Half are due at the start, a quarter after an eighth of the run, the rest after a quarter.
        """
        until = math.ceil(self.loop.recipe.samples * min(2 + int(8 * done), 4) / 4)
        findings = [
            self.loop.explore(params["network"], found, demand, until)
            for found, demand in zip(params["findings"], self.tasks.demands, strict=True)
        ]
        self.believe(findings)
        return params | {"findings": findings}

    def believe(self, findings: Sequence[Findings]) -> None:
        self.tasks.models = jax.device_get([self.loop.model(found) for found in findings])

    def iterate(self, state: TrainState, key: PRNGKeyArray, done: float) -> TrainState:
        params = self.measured(state.params, done)
        inner = self.inner.iterate(state.replace(params=params["network"]), key, done)
        return inner.replace(params=params | {"network": inner.params})
