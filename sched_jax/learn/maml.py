"""MAML (Finn et al., 2017) and Reptile (Nichol et al., 2018) over evolution strategies.

Episodes cannot be differentiated. Weighting each by how likely its perturbed parameters are under
other central ones gives a smooth loss whose gradient is that of `evolve`, and which has a Hessian.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, Int, PRNGKeyArray

from ..backend.compiler import guarded_jit
from ..backend.pytree import PyTreeNode
from ..policies.weights import Params
from .evolve import normalize_fitness
from .task import TrainState, decayed

METHODS = ("maml", "fomaml", "reptile")
Flat = Float[Array, "*tasks size"]


class Tasks(Protocol):
    @property
    def count(self) -> int: ...

    def losses(
        self, params: Params, tasks: Int[np.ndarray, " tasks"], key: PRNGKeyArray
    ) -> Float[Array, "tasks groups arms"]:
        """Runs one episode for each of the stacked parameters, and gives their losses.

        All arms of a group get the same jobs and noise (common random numbers).
        """


class Probe(PyTreeNode):
    """Pairs of episodes at `centre ± sigma * noise`."""

    centre: Flat
    sigma: Float[Array, "*tasks"]
    noise: Float[Array, "*tasks pairs size"]
    excess: Float[Array, "*tasks pairs 2"]  # of their losses, in units of a typical difference

    def loss(self, flat: Flat) -> Float[Array, ""]:
        """Estimates one task's loss at parameters near the centre, by importance weights."""
        shift = (flat - self.centre) / self.sigma
        along = jnp.sum(self.noise * shift, axis=1, keepdims=True) * jnp.array([[1, -1]])
        return self.sigma * jnp.mean(self.excess * jnp.exp(along - jnp.sum(shift**2) / 2))

    def step(self, flat: Flat, rate: float, *, second_order: bool = False) -> Flat:
        gradient: Array = jax.grad(self.loss)(flat)
        return flat - rate * (gradient if second_order else lax.stop_gradient(gradient))


def adapted_loss(
    flat: Flat, steps: Sequence[Probe], query: Probe, rate: float, *, second_order: bool
) -> Float[Array, ""]:
    """Gives MAML's objective for one task: the query's loss after the inner steps."""
    for probe in steps:
        flat = probe.step(flat, rate, second_order=second_order)
    return query.loss(flat)


@partial(guarded_jit, static_argnames="second_order")
def meta_gradient(
    flat: Flat, steps: Sequence[Probe], query: Probe, rate: float, *, second_order: bool
) -> Flat:
    by_task = jax.grad(partial(adapted_loss, second_order=second_order))
    gradients: Array = jax.vmap(by_task, (None, 0, 0, None))(flat, steps, query, rate)
    return gradients.mean(axis=0)


@partial(guarded_jit, static_argnames=("pairs", "arms"))
def _perturb(
    like: Params, centres: Flat, key: PRNGKeyArray, sigma: float, pairs: int, arms: int
) -> tuple[Array, Params]:
    noise = jax.random.normal(key, (len(centres), pairs, centres.shape[1]), centres.dtype)
    signs = jnp.array([1, -1, 0][:arms])[None, None, :, None]
    flat = centres[:, None, None] + sigma * signs * noise[:, :, None]
    return noise, jax.vmap(jax.vmap(jax.vmap(ravel_pytree(like)[1])))(flat)


@guarded_jit
@jax.vmap
def _excess(losses: Float[Array, "pairs arms"]) -> Float[Array, "pairs 2"]:
    """Normalises each pair's losses. A third arm, at the centre, adds the curvature."""
    gaps = losses[:, 0] - losses[:, 1]
    bend = losses[:, 0] + losses[:, 1] - 2 * losses[:, 2] if losses.shape[1] > 2 else 0 * gaps
    odd, even = normalize_fitness(gaps, gaps), normalize_fitness(bend, gaps)
    return jnp.stack([even + odd, even - odd], axis=1)


_step_each = guarded_jit(jax.vmap(lambda probe, rate: probe.step(probe.centre, rate), (0, None)))


@dataclass(frozen=True)
class Adaptation:
    """A trainer of plain gradient steps on one task, and the inner loop of meta-learning."""

    tasks: Tasks
    rate: float
    sigma: float
    episodes: int  # of a step, in one task

    def probe(
        self, like: Params, centres: Flat, tasks: np.ndarray, key: PRNGKeyArray, arms: int = 2
    ) -> Probe:
        noise_key, episode_key = jax.random.split(key)
        noise, params = _perturb(like, centres, noise_key, self.sigma, self.episodes // 2, arms)
        losses = self.tasks.losses(params, tasks, episode_key)
        chex.assert_shape(losses, (len(tasks), self.episodes // 2, arms))
        return Probe(centres, jnp.full(len(centres), self.sigma), noise, _excess(losses))

    def start(self, params: Params, key: PRNGKeyArray) -> TrainState:
        return TrainState(params, ())

    def iterate(self, state: TrainState, key: PRNGKeyArray, done: float) -> TrainState:
        flat, unravel = ravel_pytree(state.params)
        probe = self.probe(state.params, flat[None], np.zeros(1, int), key)
        return state.replace(params=unravel(_step_each(probe, self.rate)[0]))


@dataclass(frozen=True)
class MetaLearning:
    """A trainer of the parameters from which adaptation starts, by one of `METHODS`."""

    inner: Adaptation
    method: str
    rate: float
    steps: int
    batch: int  # tasks in an iteration

    @property
    def episodes(self) -> int:
        steps = {"maml": 1.5 * self.steps + 1, "fomaml": self.steps + 1, "reptile": self.steps}
        return int(self.batch * self.inner.episodes * steps[self.method])

    def start(self, params: Params, key: PRNGKeyArray) -> TrainState:
        return TrainState.of(params)

    def iterate(self, state: TrainState, key: PRNGKeyArray, done: float) -> TrainState:
        task_key, query_key, *step_keys = jax.random.split(key, self.steps + 2)
        tasks = np.asarray(jax.random.permutation(task_key, self.inner.tasks.count))[: self.batch]
        flat, unravel = ravel_pytree(state.params)
        centres, steps = jnp.tile(flat, (len(tasks), 1)), []
        second_order = self.method == "maml"
        for step_key in step_keys:
            steps.append(self.inner.probe(state.params, centres, tasks, step_key, 2 + second_order))
            centres = _step_each(steps[-1], self.inner.rate)
        if self.method == "reptile":
            gradient = flat - centres.mean(axis=0)
        else:
            query = self.inner.probe(state.params, centres, tasks, query_key)
            gradient = meta_gradient(flat, steps, query, self.inner.rate, second_order=second_order)
        return state.descend(unravel(gradient), decayed(self.rate, done))
